"""ONNX Runtime as the kernel of each operator that stays foreign, while torch runs the rest.

A node becomes a model of its own, subgraphs included. All its operands are inputs, so no weight is
copied and equal nodes share a session.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
import onnxruntime
import torch

from ...errors import ModelError
from ...ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    ValueNode,
    items_of,
    with_extents,
)
from ...ops import OnnxOp
from ...ops.folding import elements_in
from ...ops.foreign_onnx import Attribute
from ...ops.onnx_local import OnnxLanes, OnnxWindow
from ...ops.tracers import is_traced
from . import session
from .decode import OWN
from .header import KEY, bare_model, header_of
from .model import model_of
from .values import ABSENT, UNKNOWN, abstract_of, code_of, to_bytes, type_of, unpacked

_FUNCTIONS = "anfopt.functions"
"""An attribute: the header of the model whose functions the node or its subgraphs may call."""

_FEW_FOR_THREADS = 1 << 16
"""Elements. A session has threads of its own, so one for smaller tensors gets none."""

_sessions: weakref.WeakValueDictionary[tuple[bytes, int], Callable[[Sequence[Any]], list[Any]]]
_sessions = weakref.WeakValueDictionary()


def kernel(node: CNode, place: torch.device | None) -> Callable[..., Any]:
    """The engine of OnnxOp."""
    op = node.callee
    assert isinstance(op, OnnxOp)
    if (op.domain, op.op_type) == (OWN, "Packed"):
        return lambda data: _packed(data, op.result)
    if op.domain == OWN and op.get("tensor"):
        strings = onnx.numpy_helper.to_array(unpacked(onnx.TensorProto, op.get("tensor")))
        return strings.copy
    return _Kernel(node, op, place)


def with_functions(op: OnnxOp, header: dict[str, Any]) -> OnnxOp:
    """The operator, able to call the functions of the model that has this header."""
    if op.get(_FUNCTIONS):
        return op
    carried = Attribute(_FUNCTIONS, "string", header["model"])
    return attrs.evolve(op, attributes=(*op.attributes, carried))


class _Kernel:
    """It starts its session at once, unless only a call can tell the type of an operand."""

    def __init__(self, node: CNode, op: OnnxOp, place: torch.device | None) -> None:
        self._node, self._op, self._place = node, op, place
        self._types = [arg.abstract for arg in node.args if not isinstance(arg, ValueNode)]
        self._run = None if UNKNOWN in self._types else self._started()

    def __call__(self, *operands: Any) -> Any:
        if is_traced():
            raise ModelError(f"{self._subject} runs in ONNX Runtime, which torch cannot trace")
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands):
            raise ModelError(f"{self._subject} runs in ONNX Runtime, so no gradient flows through")
        if self._run is None:
            pairs = zip(self._types, operands, strict=True)
            self._types = [_type_of(x) if known == UNKNOWN else known for known, x in pairs]
            self._run = self._started()
        try:
            made = iter(self._run(list(map(_typed, operands, self._types))))
        except ModelError as error:
            raise ModelError(f"{self._subject}: {error}") from error
        devices = (x.device for x in operands if isinstance(x, torch.Tensor))
        place = self._place or next(devices, torch.get_default_device())
        values = (None if item == ABSENT else next(made) for item in items_of(self._op.result))
        results = [x.to(place) if isinstance(x, torch.Tensor) else x for x in values]
        return tuple(results) if isinstance(self._op.result, AbstractTuple) else results[0]

    @property
    def _subject(self) -> str:
        return f"{self._op.type_name} {self._node.name!r}"

    def _started(self) -> Callable[[Sequence[Any]], list[Any]]:
        tensors = (*self._types, *items_of(self._node.abstract))
        is_small = not self._op.subgraphs and sum(map(elements_in, tensors)) < _FEW_FOR_THREADS
        threads = 1 if is_small else torch.get_num_threads()
        try:
            model = _model(self._node, self._op, self._types).SerializeToString()
            key = hashlib.sha256(model).digest(), threads
            if (run := _sessions.get(key)) is None:
                run = session.start(model, "it", session.lean_options(threads))
        except ModelError as error:
            raise ModelError(f"{self._subject}: {error}") from error
        if self._op.is_pure or self._op.domain:  # a random one has a state
            _sessions[key] = run
        return run


def _model(node: CNode, op: OnnxOp, types: Sequence[Abstract]) -> onnx.ModelProto:
    """The node alone, without names. Fixed extents stay, since some kernels are picked by them,
    unless it is a piece: those of one node differ in their rows."""
    types = [with_extents(each, lambda symbol: None) for each in types]
    if isinstance(op, OnnxLanes | OnnxWindow):
        types = list(map(_open, types))
    inputs = [Parameter(f"in{i}", each) for i, each in enumerate(types)]
    given = iter(inputs)
    args = [arg if isinstance(arg, ValueNode) else next(given) for arg in node.args]
    own = tuple(each for each in op.attributes if each.name != _FUNCTIONS)
    results = list(map(_open, items_of(node.abstract)))
    result = AbstractTuple(tuple(results)) if isinstance(op.result, AbstractTuple) else results[0]
    bare = OnnxOp(op.domain, op.op_type, op.version, own, result, overload=op.overload)
    output: AnfNode = CNode(bare, args, name="node")
    if isinstance(result, AbstractTuple):
        wanted = (i for i, item in enumerate(results) if item != ABSENT)
        output = CNode(MakeTuple(), [CNode(TupleGetItem(i), [output]) for i in wanted])
    graph = FuncGraph("node", inputs, output)
    graph.attrs[KEY] = _header(graph, op)
    model, placed = model_of(graph)
    for tensor, value in placed:
        if value.load:
            tensor.raw_data = value.load().tobytes()
    return model


def _header(graph: FuncGraph, op: OnnxOp) -> dict[str, Any]:
    model = onnx.ModelProto(ir_version=10)
    if carried := op.get(_FUNCTIONS):
        graph.attrs[KEY] = header_of(model) | {"model": carried}
        source = bare_model(graph)
        model.MergeFrom(onnx.ModelProto(opset_import=source.opset_import))
        model.functions.extend(source.functions)
    else:
        used = (each.callee for each in graph.all_cnodes())
        opsets = {each.domain: each.version for each in used if isinstance(each, OnnxOp)}
        opsets.pop(OWN, None)
        model.opset_import.extend(map(onnx.helper.make_opsetid, opsets, opsets.values()))
    return header_of(model)


def _open(abstract: Abstract) -> Abstract:
    if not isinstance(abstract, AbstractTensor) or abstract.shape is None:
        return abstract
    return AbstractTensor(abstract.dtype, (None,) * abstract.rank)


def _typed(value: Any, abstract: Abstract) -> Any:
    """A check computes with wider floats than the session takes."""
    is_tensor = isinstance(value, torch.Tensor) and isinstance(abstract, AbstractTensor)
    return value.to(getattr(abstract, "dtype", None)) if is_tensor else value


def _type_of(value: Any) -> Abstract:
    """For the result of an operator that has no rule for its type."""
    if isinstance(value, list) and value:
        return abstract_of(onnx.helper.make_sequence_type_proto(type_of(_type_of(value[0]))))
    if isinstance(value, torch.Tensor):
        code = code_of(value.dtype)
    elif isinstance(value, np.ndarray):
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    elif isinstance(value, onnxruntime.OrtValue) and value.is_tensor():
        code = value.element_type()
    else:
        return UNKNOWN
    return abstract_of(onnx.helper.make_tensor_type_proto(code, None))


def _packed(data: torch.Tensor, result: Abstract) -> Any:
    """A weight of a type that torch lacks, from its bytes."""
    kind = type_of(result).tensor_type
    shape = [size.dim_value for size in kind.shape.dim]
    return session.value_of(to_bytes(data).tobytes(), shape, kind.elem_type)
