"""The ONNX operators that no primitive stands for, as torch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ... import ops
from ...errors import ModelError
from ...ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    FuncGraph,
    FuncGraphManager,
    ShapeError,
    ValueNode,
    compatible,
    verify,
)
from ...ops import Foreign, OnnxOp
from ...support.suggest import shape_flags
from .decode import OWN
from .inference import OPEN_ENDS
from .rules import Call, Found, Rule, reduced_axes, rule
from .rules_geometry import depth_blocks
from .simplify import simplify
from .values import ABSENT, FLOATS, ORDINARY, items_of

_RULES: dict[str, Rule] = {}


def for_torch(source: FuncGraph) -> FuncGraph:
    """A copy with no ONNX operator. An input that has a default takes it."""
    graph = source.clone()
    manager = FuncGraphManager(graph)
    for node in graph.cnodes():
        if isinstance(op := node.callee, OnnxOp) and (op.domain, op.op_type) == (OWN, "Default"):
            manager.set_edge(node, 0, ValueNode(OnnxOp("", "Identity", 13, (), op.result)))
    graph = simplify(graph, math.inf, unroll=True)
    manager = FuncGraphManager(graph)
    extents: dict[Dim, tuple[AnfNode, int]] = {}
    values: list[AnfNode] = [*graph.parameters, *graph.cnodes()]
    for value in values:
        live = value in manager.node_users
        if isinstance(value, CNode) and live and (made := _converted(value, extents)):
            manager.replace(value, made)
            value = made
        if not isinstance(getattr(value, "callee", None), OnnxOp):
            for axis, dim in enumerate(getattr(value.abstract, "shape", None) or ()):
                extents.setdefault(dim, (value, axis))
    _require_converted(graph)
    verify(graph)
    return graph


def _require_converted(root: FuncGraph) -> None:
    left = sorted({n.type_name for n in root.all_cnodes() if isinstance(n.callee, OnnxOp)})
    tensors = [p for p in root.parameters if isinstance(p.abstract, AbstractTensor)]
    if left:
        flags = shape_flags(p.name for p in tensors if not p.tensor.is_static)
        advice = f"; fixed shapes may help: pass {flags}" if flags else ""
        raise ModelError(f"these operators cannot be converted to torch: {', '.join(left)}{advice}")
    for parameter in root.parameters:
        if parameter not in tensors and "{" in getattr(parameter.abstract, "name", ""):
            raise ModelError(f"torch has no type for input {parameter.name!r}")


@attrs.frozen
class _Call(Call):
    """`extents` says which axis of which earlier value has each symbolic extent."""

    extents: dict[Dim, tuple[AnfNode, int]]

    def aten(self, name: str, *args: Any, result: Abstract | None = None) -> AnfNode:
        op, operands = Foreign.of("aten", name, args, {}, result or self.result, AnfNode)
        return self.emit(op, *operands)

    def size(self, dim: Dim) -> int | AnfNode:
        if isinstance(dim, int):
            return dim
        if dim is None or dim not in self.extents:
            raise ShapeError("an extent is computed at run time")
        return self.aten("sym_size.int", *self.extents[dim], result=AbstractScalar("int", dim))

    def regrouped(self, x: AnfNode, dims: Sequence[Dim]) -> AnfNode:
        free = [n for n in dims if not isinstance(n, int)]
        unknown = [n for n in free if n not in self.extents] or free
        sizes = [-1 if [n] == unknown else self.size(n) for n in dims]
        result = AbstractTensor(x.tensor.dtype, tuple(dims))
        return self.aten("reshape.default", x, sizes, result=result)


def _converted(node: CNode, extents: dict[Dim, tuple[AnfNode, int]]) -> AnfNode | None:
    op = node.callee
    if not isinstance(op, OnnxOp) or op.domain or op.version < 11 or op.op_type not in _RULES:
        return None
    kinds = [t for t in (*(arg.abstract for arg in node.args), *items_of(op.result)) if t != ABSENT]
    if not all(getattr(kind, "dtype", None) in ORDINARY for kind in kinds):
        return None
    call = _Call(op, list(node.args), [], lambda op, *args: node.like(op, args), extents)
    try:
        made = _RULES[op.op_type](call)
    except (ShapeError, LookupError, TypeError):
        return None
    if not isinstance(made, AnfNode) or not compatible(made.abstract, node.abstract):
        return None
    if made not in node.args:
        made.abstract = node.abstract
    return made


@rule("Reshape Flatten Squeeze Unsqueeze", _RULES)
def _reshape(call: _Call) -> Found:
    return call.regrouped(call.x, call.result.dims)


@rule("Shape", _RULES)
def _shape(call: _Call) -> Found:
    rank = call.x.tensor.rank
    start, stop, _ = slice(call.get("start"), call.get("end")).indices(rank)
    sizes = call.aten(
        "_shape_as_tensor.default", call.x, result=AbstractTensor(torch.int64, (rank,))
    )
    return call.emit(ops.Slice(0, start, stop), sizes) if start < stop else None


@rule("Expand", _RULES)
def _expand(call: _Call) -> Found:
    sizes = [call.size(n) for n in call.result.dims]
    return call.aten("expand.default", call.x, sizes)


@rule("Tile", _RULES)
def _tile(call: _Call) -> Found:
    return call.aten("repeat.default", call.x, call.numbers(1))


@rule("Gather", _RULES)
def _gather(call: _Call) -> Found:
    skipped = [None] * call.axis(call.get("axis", 0))
    return call.aten("index.Tensor", call.x, [*skipped, call.args[1]])


@rule("Slice", _RULES)
def _slice(call: _Call) -> Found:
    starts, stops = call.numbers(1), call.numbers(2)
    axes, steps = call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(starts))
    x: AnfNode = call.x
    for axis, start, stop, step in zip(map(call.axis, axes), starts, stops, steps, strict=False):
        if step < 0:  # as `sliced` reads it
            x = call.emit(ops.Flip(axis), x)
            start, stop, step = -1 - start, None if stop in OPEN_ENDS else -1 - stop, -step
            start = _at_most_last(call, axis, start) if start > 0 else start
        result = x.tensor.resized(axis, call.result.dims[axis])
        x = call.aten("slice.Tensor", x, axis, start, stop, step, result=result)
    return x


def _at_most_last(call: _Call, axis: int, row: int) -> int | AnfNode:
    if isinstance(size := call.x.tensor.dims[axis], int):
        return min(row, size - 1)
    number = AbstractScalar("int")
    found = call.aten("sym_size.int", call.x, axis, result=number)
    for domain, name, other in (("operator", "sub", 1), ("torch", "sym_min", row)):
        op, operands = Foreign.of(domain, name, (found, other), {}, number, AnfNode)
        found = call.emit(op, *operands)
    return found


@rule("DepthToSpace SpaceToDepth", _RULES)
def _blocks(call: _Call) -> Found:
    f, (n, c, h, w) = call.get("blocksize"), call.x.tensor.dims
    if not (isinstance(c, int) and isinstance(h, int) and isinstance(w, int)):
        return None
    blocks, order = depth_blocks((n, c, h, w), f, call.op.op_type == "DepthToSpace")
    moved = call.emit(ops.Permute(order), call.regrouped(call.x, blocks))
    return call.regrouped(moved, call.result.dims)


@rule("ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2 ReduceSumSquare", _RULES)
def _reduce(call: _Call) -> Found:
    axes, kept = list(reduced_axes(call)), bool(call.get("keepdims", 1))
    if not axes or 0 in call.x.tensor.dims or call.x.tensor.dtype not in FLOATS:
        return None
    if call.op.op_type == "ReduceL2":
        return call.aten("linalg_vector_norm.default", call.x, 2, axes, kept)
    if call.op.op_type == "ReduceSumSquare":
        return call.aten("sum.dim_IntList", call.pointwise("mul", call.x, call.x), axes, kept)
    names = {
        "Mean": "mean.dim",
        "Sum": "sum.dim_IntList",
        "Max": "amax.default",
        "Min": "amin.default",
    }
    return call.aten(names[call.op.op_type.removeprefix("Reduce")], call.x, axes, kept)


@rule("ArgMax ArgMin", _RULES)
def _arg_reduce(call: _Call) -> Found:
    if call.get("select_last_index"):
        return None
    how = call.get("axis", 0), bool(call.get("keepdims", 1))
    return call.aten(f"{call.op.op_type.lower()}.default", call.x, *how)


@rule("MatMul", _RULES)
def _matmul(call: _Call) -> Found:
    return call.aten("matmul.default", *call.args)


@rule("Gemm", _RULES)
def _gemm(call: _Call) -> Found:
    pairs = zip(call.args, ("transA", "transB"), strict=False)
    a, b = (call.emit(ops.Permute((1, 0)), x) if call.get(key) else x for x, key in pairs)
    y = call.pointwise("mul", call.emit(ops.MatMul(), a, b), call.get("alpha", 1))
    return call.pointwise("add", y, call.args[2], alpha=call.get("beta", 1)) if call.has(2) else y


@rule("Max Min Sum Mean", _RULES)
def _variadic(call: _Call) -> Found:
    fn = {"Max": "maximum", "Min": "minimum"}.get(call.op.op_type, "add")
    y = functools.reduce(functools.partial(call.pointwise, fn), call.args)
    return call.pointwise("div", y, len(call.args)) if call.op.op_type == "Mean" else y


@rule("HardSigmoid", _RULES)
def _hard_sigmoid(call: _Call) -> Found:
    scaled = call.pointwise("mul", call.x, call.get("alpha", 0.2))
    return call.pointwise(
        "hardtanh", call.pointwise("add", scaled, call.get("beta", 0.5)), 0.0, 1.0
    )


@rule("IsInf", _RULES)
def _is_infinite(call: _Call) -> Found:
    both = call.get("detect_negative", 1) and call.get("detect_positive", 1)
    return call.pointwise("isinf", call.x) if both else None


@rule("Shrink", _RULES)
def _shrink(call: _Call) -> Found:
    threshold = call.get("lambd", 0.5)
    name = {0: "hardshrink", threshold: "softshrink"}.get(call.get("bias", 0))
    return call.pointwise(name, call.x, threshold) if name else None


@rule("Softsign", _RULES)
def _softsign(call: _Call) -> Found:
    return call.pointwise("div", call.x, call.pointwise("add", call.pointwise("abs", call.x), 1))
