"""Models older than opset 11, moved to it where every operator can keep its meaning."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx

from ...support.names import Names
from .header import OLDEST_OPSET, graphs_in, opsets_of, own_domain

_EXTENDED = """
    ArgMax ArgMin AveragePool BatchNormalization Cast Compress Concat Constant Conv ConvTranspose
    DepthToSpace Dropout Equal Flatten Gather Gemm Greater Hardmax If Less LogSoftmax Loop LpPool
    MatMul Max MaxPool MaxUnpool Mean Min NonMaxSuppression OneHot PRelu ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Softmax Split Squeeze Sum Unsqueeze
""".split()  # noqa: SIM905
"""From opset 7 to 11, these only gained types, options or negative axes."""

_MOVED = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "TopK": ("k",),
}
"""The attributes that became inputs."""

_RENAMED = {"Scatter": "ScatterElements", "Upsample": "Resize"}


def upgrade(model: onnx.ModelProto) -> str | None:
    """Edit `model`, or leave it as it is and say why: then none of its operators are recognized."""
    version = opsets_of(model).get("", OLDEST_OPSET)
    if version >= OLDEST_OPSET:
        return None
    if version < 7:
        return f"opset {version} is too old to be read"
    upgrader = _Upgrader(model)
    for _, node in upgrader.nodes:
        if not upgrader.can_move(node, version):
            return f"{node.op_type} {node.name or node.output[0]!r} keeps it at opset {version}"
    for graph, node in upgrader.nodes:
        upgrader.move(graph, node)
    for entry in model.opset_import:
        if not own_domain(entry.domain):
            entry.version = OLDEST_OPSET
    del model.functions[:]  # they were inlined, and are in the old opset
    return None


class _Upgrader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.graphs = model, graphs_in(model.graph)
        every = [(graph, node) for graph in self.graphs for node in graph.node]
        self.functions = {(f.domain, f.name) for f in model.functions}
        self.nodes = [
            (graph, node)
            for graph, node in every
            if not own_domain(node.domain) or (node.domain, node.op_type) in self.functions
        ]
        used = [name for _, node in every for name in (*node.input, *node.output)]
        used += [info.name for graph in self.graphs for info in graph.input]
        used += [tensor.name for graph in self.graphs for tensor in graph.initializer]
        self.names = Names(used)

    @functools.cached_property
    def _floats(self) -> dict[str, int] | None:
        """The type of each value, unless all floats are float32: inferring copies the model."""
        kinds = {t.data_type for graph in self.graphs for t in graph.initializer}
        kinds |= {info.type.tensor_type.elem_type for info in self.model.graph.input}
        kinds |= {a.i for _, node in self.nodes for a in node.attribute if a.name == "to"}
        if not kinds & {onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}:
            return None
        try:
            graphs = graphs_in(onnx.shape_inference.infer_shapes(self.model).graph)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        infos = (info for graph in graphs for info in (*graph.value_info, *graph.output))
        return {info.name: info.type.tensor_type.elem_type for info in infos}

    def _type_of(self, node: onnx.NodeProto) -> int | None:
        return onnx.TensorProto.FLOAT if self._floats is None else self._floats.get(node.output[0])

    def can_move(self, node: onnx.NodeProto, version: int) -> bool:
        name, given = node.op_type, {a.name: a for a in node.attribute}
        if (node.domain, name) in self.functions or not onnx.defs.has(name, version):
            return False
        if name in ("Clip", "Pad"):  # their bounds and values now have the operand's type
            kind = self._type_of(node)
            return bool(kind) and (name, kind) != ("Clip", onnx.TensorProto.DOUBLE)
        if name == "BatchNormalization" and "spatial" in given:
            return bool(given["spatial"].i)
        since = onnx.defs.get_schema(name, OLDEST_OPSET).since_version
        return since <= version or name in (*_EXTENDED, *_MOVED, *_RENAMED, "Resize")

    def move(self, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        moved = _MOVED.get(node.op_type, ()) if len(node.input) == 1 else ()
        for key in moved:
            value = [given[key]] if key == "k" else given.get(key)
            kind = self._type_of(node) if isinstance(value, float) else onnx.TensorProto.INT64
            node.input.append("" if value is None else self._constant(graph, value, kind))
        for attribute in [a for a in node.attribute if a.name in (*moved, "spatial")]:
            node.attribute.remove(attribute)
        if node.op_type in ("Upsample", "Resize"):
            self._resize(graph, node, given)
        node.op_type = _RENAMED.get(node.op_type, node.op_type)

    def _resize(self, graph: onnx.GraphProto, node: onnx.NodeProto, given: dict[str, Any]) -> None:
        x, mode = node.input[0], given.get("mode", b"nearest")
        scales = node.input[1] if len(node.input) > 1 else self._constant(graph, given["scales"])
        unused = self._constant(graph, [])
        how = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}

        def before(op_type: str, *inputs: str, **attributes: Any) -> str:
            made = self.names.new(f"{node.output[0]}_{op_type.lower()}")
            place = next(i for i, each in enumerate(graph.node) if each.output == node.output)
            graph.node.insert(place, onnx.helper.make_node(op_type, inputs, [made], **attributes))
            return made

        if node.op_type == "Resize" and mode == b"nearest":
            # It rounded up along an axis that shrank. A step whose scales are all 1 is dropped.
            one = self._constant(graph, 1)
            x = before("Resize", x, unused, before("Min", scales, one), nearest_mode="ceil", **how)
            scales = before("Max", scales, one)
        node.input[:] = x, unused, scales
        del node.attribute[:]
        settings = how | {"nearest_mode": "floor"}
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in settings.items())

    def _constant(self, graph: onnx.GraphProto, value: Any, kind: int | None = None) -> str:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind or onnx.TensorProto.FLOAT)
        with np.errstate(over="ignore"):  # the largest float32, as a bound of float16
            array = np.asarray(value).astype(dtype)
        graph.initializer.append(onnx.numpy_helper.from_array(array, self.names.new("constant")))
        return str(graph.initializer[-1].name)
