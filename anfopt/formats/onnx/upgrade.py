"""Models older than opset 11, moved to it where every operator can keep its meaning."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from ...support.names import Names
from .header import OLDEST_OPSET, graphs_in, opsets_of, own_domain

_EXTENDED = """
    ArgMax ArgMin AveragePool BatchNormalization Cast Compress Concat Constant Conv ConvTranspose
    DepthToSpace Dropout Equal Flatten Gather Gemm Greater Hardmax If Less LogSoftmax Loop LpPool
    MatMul Max MaxPool Mean Min PRelu ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Softmax Split Squeeze Sum Unsqueeze
""".split()  # noqa: SIM905
"""From opset 7 to 11, these only gained types, options or negative axes."""

_MOVED = {"Clip": ("min", "max"), "Pad": ("pads", "value"), "Slice": ("starts", "ends", "axes")}
"""The attributes that became inputs."""


def upgrade(model: onnx.ModelProto) -> None:
    """Edit `model`, or leave it as it is: then none of its operators are recognized."""
    version = opsets_of(model).get("", OLDEST_OPSET)
    if not 7 <= version < OLDEST_OPSET or model.functions:
        return
    graphs = graphs_in(model.graph)
    nodes = [(graph, n) for graph in graphs for n in graph.node if not own_domain(n.domain)]
    kinds = {t.data_type for graph in graphs for t in graph.initializer}
    kinds |= {info.type.tensor_type.elem_type for info in model.graph.input}
    kinds |= {a.i for _, node in nodes for a in node.attribute if a.name == "to"}
    single = not kinds & {onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}
    if not all(_can_move(node, version, single) for _, node in nodes):
        return
    used = [name for _, node in nodes for name in (*node.input, *node.output)]
    used += [info.name for graph in graphs for info in graph.input]
    names = Names([*used, *(tensor.name for graph in graphs for tensor in graph.initializer)])
    for graph, node in nodes:

        def constant(value: Any, graph: onnx.GraphProto = graph) -> str:
            array = np.asarray(value)
            array = array.astype(np.float32) if array.dtype.kind == "f" else array
            graph.initializer.append(onnx.numpy_helper.from_array(array, names.new("constant")))
            return str(graph.initializer[-1].name)

        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        moved = _MOVED.get(node.op_type, ()) if len(node.input) == 1 else ()
        node.input.extend(constant(given[key]) if key in given else "" for key in moved)
        if node.op_type in ("Upsample", "Resize"):
            scales = node.input[1] if len(node.input) > 1 else constant(given["scales"])
            node.op_type, node.input[1:], moved = "Resize", [constant([]), scales], ("scales",)
            settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            node.attribute.extend(onnx.helper.make_attribute(*item) for item in settings.items())
        for attribute in [a for a in node.attribute if a.name in (*moved, "spatial")]:
            node.attribute.remove(attribute)
    for entry in model.opset_import:
        if not own_domain(entry.domain):
            entry.version = OLDEST_OPSET


def _can_move(node: onnx.NodeProto, version: int, single: bool) -> bool:
    """`single` says that all floats are float32, as the bounds that become inputs will be."""
    name, given = node.op_type, {a.name: a for a in node.attribute}
    if not onnx.defs.has(name, version):
        return False
    if name in ("Clip", "Pad"):
        return single
    if name == "Resize":  # when it shrank, "nearest" rounded up
        return "mode" in given and given["mode"].s == b"linear"
    if name == "BatchNormalization" and "spatial" in given:
        return bool(given["spatial"].i)
    if name == "ConvTranspose" and "auto_pad" in given:  # the halves of its padding changed places
        return not given["auto_pad"].s.startswith(b"SAME")
    since = onnx.defs.get_schema(name, OLDEST_OPSET).since_version
    return since <= version or name in (*_EXTENDED, "Slice", "Upsample")
