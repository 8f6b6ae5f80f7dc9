"""The spellings of several nodes that ONNX exporters use for norms, activations and attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir import (
    AnfNode,
    CNode,
    Dim,
    FuncGraph,
    FuncGraphManager,
    Parameter,
    ShapeError,
    ValueNode,
    compatible,
    toposort,
    weight_of,
)
from .attention import Attention
from .base import Op, fixed, require
from .foreign_onnx import OnnxOp
from .lanes import LayerNorm, Softmax
from .matrix import MatMul
from .norm import GroupNorm, filled
from .pointwise import Pointwise
from .reshape import Permute, Reshape
from .statistics import Reduce


def _need(condition: object) -> None:
    require(condition, "it is not this spelling")


def _number(node: AnfNode) -> float:
    """The value of a constant of one element; NaN for anything else."""
    if isinstance(node, ValueNode):
        return node.value if isinstance(node.value, int | float) else math.nan
    weight = weight_of(node)
    return float(weight.load().item()) if weight and weight.abstract.numel == 1 else math.nan


def _is(node: AnfNode, value: float) -> bool:
    """Whether a constant is `value`, as nearly as float32 or its own coarser type can say."""
    dtype = getattr(node.abstract, "dtype", torch.float32)
    step = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    return math.isclose(_number(node), value, rel_tol=max(step, 2e-7))


def _all(node: AnfNode, value: float) -> bool:
    weight = weight_of(node)
    return weight is not None and bool((weight.load() == value).all())


def _fn(node: AnfNode) -> str:
    op = node.callee if isinstance(node, CNode) else None
    return op.fn if isinstance(op, Pointwise) and not op.options else ""


class _Match:
    """Walks up from one node, noting the nodes that a replacement would stand for."""

    def __init__(self, users: Callable[[AnfNode], list[CNode]]) -> None:
        self.users = users
        self.nodes: list[CNode] = []

    def op(self, node: AnfNode, kind: type) -> tuple[Any, tuple[AnfNode, ...]]:
        if not (isinstance(node, CNode) and isinstance(node.callee, kind)):
            raise ShapeError("it is not this spelling")
        self.nodes.append(node)
        return node.callee, node.args

    def fn(self, node: AnfNode, name: str) -> tuple[AnfNode, ...]:
        _need(_fn(node) == name)
        return self.op(node, Pointwise)[1]

    def other(
        self, node: AnfNode, name: str, test: Callable[[AnfNode], object]
    ) -> Sequence[AnfNode]:
        """The operands of a commutative function, with the one that passes `test` last."""
        a, b = self.fn(node, name)[:2]
        _need(test(a) or test(b))
        return (a, b) if test(b) else (b, a)

    def factors(self, node: AnfNode, depth: int = 3) -> tuple[float, list[AnfNode]]:
        """A product, as a constant and its other factors."""
        own = not self.nodes or len(self.users(node)) == 1
        if not math.isnan(_number(node)):
            return _number(node), []
        if depth and own and _fn(node) == "mul":
            (a, left), (b, right) = (self.factors(x, depth - 1) for x in self.fn(node, "mul"))
            return a * b, left + right
        if depth and own and _fn(node) == "div" and abs(_number(getattr(node, "args")[1])) > 0:  # noqa: B009
            x, divisor = self.fn(node, "div")
            scale, rest = self.factors(x, depth - 1)
            return scale / _number(divisor), rest
        return 1.0, [node]

    def scaled(self, node: AnfNode) -> tuple[float, AnfNode]:
        """A value times a constant."""
        mark = len(self.nodes)
        scale, rest = self.factors(node)
        if len(rest) == 1 and rest[0].abstract == node.abstract:
            return scale, rest[0]
        del self.nodes[mark:]
        return 1.0, node

    def reshaped(self, node: AnfNode) -> AnfNode:
        op, args = self.op(node, Op)
        _need(isinstance(op, Reshape) or (isinstance(op, OnnxOp) and op.type_name == _RESHAPE))
        return args[0]


_RESHAPE = "onnx.Reshape"
_Found = tuple[Op, Sequence[AnfNode]]


def _near(value: float, wanted: float, node: AnfNode) -> bool:
    return math.isclose(value, wanted, rel_tol=max(torch.finfo(node.tensor.dtype).eps, 3e-7))


def _gated(match: _Match, node: CNode) -> _Found:
    """SiLU and HardSwish: x times a function of x."""
    gates = {"sigmoid": "silu", "hardsigmoid": "hardswish"}
    x, gate = match.other(node, "mul", lambda n: _fn(n) in gates)
    _need(match.fn(gate, _fn(gate)) == (x,))
    return Pointwise(gates[_fn(gate)]), [x]


def _mish(match: _Match, node: CNode) -> _Found:
    x, gate = match.other(node, "mul", lambda n: _fn(n) == "tanh")
    _need(match.fn(match.fn(gate, "tanh")[0], "softplus") == (x,))
    return Pointwise("mish"), [x]


def _gelu(match: _Match, node: CNode) -> _Found:
    _need(_fn(node) == "mul" and node.tensor.dtype.is_floating_point)
    half, factors = match.factors(node)
    _need(half == 0.5 and len(factors) == 2)
    for x, gate in (factors, factors[::-1]):
        if _fn(gate) == "add" and any(_is(arg, 1) for arg in getattr(gate, "args")):  # noqa: B009
            curve = match.other(gate, "add", lambda n: _is(n, 1))[0]
            _need(_fn(curve) in ("erf", "tanh"))
            scale, inner = match.scaled(match.fn(curve, _fn(curve))[0])
            if _fn(curve) == "erf":
                _need(inner is x and _near(scale, math.sqrt(0.5), x))
                return Pointwise("gelu"), [x]
            _need(_near(scale, math.sqrt(2 / math.pi), x))
            weight, cube = match.factors(match.other(inner, "add", _same(x))[0])
            if len(cube) == 1:
                base, power = match.fn(cube[0], "pow")
                cube = [base] * 3 if _is(power, 3) else []
            _need(cube == [x] * 3 and _near(weight, 0.044715, x))
            return Pointwise("gelu", (("approximate", "tanh"),)), [x]
    raise ShapeError("it is not this spelling")


def _same(x: AnfNode) -> Callable[[AnfNode], bool]:
    return lambda node: node is x


def _layer_norm(match: _Match, node: CNode) -> _Found:
    centred, deviation = match.fn(node, "div")
    x, mean = match.fn(centred, "sub")
    first, (source,) = match.op(mean, Reduce)
    padded = match.fn(deviation, "sqrt")[0]
    variance, eps = match.other(padded, "add", lambda n: _number(n) >= 0)
    second, (squares,) = match.op(variance, Reduce)
    base, power = match.fn(squares, "mul" if _fn(squares) == "mul" else "pow")
    _need(source is x and base is centred and first == second and first.kind == "mean")
    _need(power is centred if _fn(squares) == "mul" else _is(power, 2))
    count, t = len(first.axes), x.tensor
    _need(first.axes == tuple(range(t.rank - count, t.rank)))
    return LayerNorm(count, _number(eps)), [x, *_plain_terms(x, t.dims[-count:])]


def _plain_terms(x: AnfNode, shape: Sequence[Dim]) -> list[AnfNode]:
    """A weight and a bias that change nothing."""
    sizes, dtype = [fixed(n) for n in shape], x.tensor.dtype
    return [filled("ones", sizes, 1, dtype), filled("zeros", sizes, 0, dtype)]


def _group_norm(match: _Match, node: CNode) -> _Found:
    norm, (grouped, weight, bias) = match.op(match.reshaped(node), GroupNorm)
    x = match.reshaped(grouped)
    _need(x.abstract == node.abstract and x.tensor.rank > 1 and _all(weight, 1) and _all(bias, 0))
    batch, channels = x.tensor.dims[:2]
    _need(grouped.tensor.dims[0] == batch)
    return norm, [x, *_plain_terms(x, [channels])]


def _affine(match: _Match, node: CNode) -> _Found:
    """A norm without weight or bias, and the product or sum that follows it."""
    name = _fn(node)
    _need(name in ("mul", "add"))
    normed, term = match.other(node, name, weight_of)
    norm, (x, weight, bias) = _norm(match, normed)
    stored, rank = weight_of(term), x.tensor.rank
    dims = (1,) * (rank - term.tensor.rank) + term.tensor.sizes
    start = 1 if isinstance(norm, GroupNorm) else rank - norm.count
    wanted = (1,) * start + weight.tensor.sizes + (1,) * (rank - start - weight.tensor.rank)
    _need(dims == wanted and _all(bias, 0) and (name == "add" or _all(weight, 1)))
    assert stored is not None
    if term.abstract != weight.abstract:
        term = Parameter.weight(term.name, stored.load().reshape(weight.tensor.sizes))
    return norm, [x, weight, term] if name == "add" else [x, term, bias]


def _norm(match: _Match, node: AnfNode) -> tuple[Any, tuple[AnfNode, ...]]:
    op, args = match.op(node, Op)
    _need(isinstance(op, GroupNorm | LayerNorm))
    return op, args


def _attention(match: _Match, node: CNode) -> _Found:
    """With a mask, only the spelling that gives zeros where a query sees no key, as torch does."""
    weights, v = match.op(node, MatMul)[1]
    guarded = _fn(weights) == "where"
    if guarded:
        test, zero, weights = match.fn(weights, "where")
        _need(match.fn(test, "isnan") == (weights,) and _is(zero, 0))
    softmax, (scores,) = match.op(weights, Softmax)
    _need(softmax == Softmax(weights.tensor.rank - 1))
    masks: list[AnfNode] = []
    if guarded and _fn(scores) == "add":
        scores, *masks = match.fn(scores, "add")
    outer, product = match.scaled(scores)
    (left, q), (right, keys) = map(match.scaled, match.op(product, MatMul)[1])
    order = list(range(keys.tensor.rank))
    if isinstance(keys, CNode) and isinstance(keys.callee, Permute):
        order, keys = list(keys.callee.order), keys.args[0]
    order[-2:] = order[-1], order[-2]
    k = keys if order == sorted(order) else node.like(Permute(tuple(order)), [keys])
    return Attention(outer * left * right), [q, k, v, *masks]


_PATTERNS: dict[str, Sequence[Callable[[_Match, CNode], _Found]]] = {
    "Mul": (_gated, _mish, _gelu, _affine),
    "Add": (_affine,),
    "Div": (_layer_norm,),
    "MatMul": (_attention,),
    "Reshape": (_group_norm,),
    _RESHAPE: (_group_norm,),
}
_NAMESAKES = (GroupNorm, LayerNorm, Softmax)


def fuse(root: FuncGraph) -> None:
    """Replace each spelling by its primitive, unless a value inside it is read elsewhere."""
    manager = FuncGraphManager(root)
    for node in [node for graph in root.graphs() for node in toposort([graph.output])]:
        for pattern in _PATTERNS.get(node.type_name, ()):
            match = _Match(manager.users)
            try:
                op, args = pattern(match, node)
                made = node.like(op, args)
            except ShapeError:
                continue
            inside = set(match.nodes)
            private = all(inside.issuperset(manager.users(n)) for n in inside - {node})
            if private and compatible(made.abstract, node.abstract):
                ranked = sorted(match.nodes, key=lambda n: not isinstance(n.callee, _NAMESAKES))
                made.origins = tuple(dict.fromkeys(name for n in ranked for name in n.origins))
                made.name, made.abstract = ranked[0].name, node.abstract
                manager.replace(node, made)
                break
