"""Cutting a model where its scores become decisions.

A decision is an operator whose result jumps when its operand barely moves: an argmax, a
comparison, a rounding, a cast to integers. The tail of a model is its last decisions, those with
no convolution or matrix product after them, and all that follows from them.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch

from ..ir import (
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    toposort,
)
from ..ops import Attention, Cast, ConvBase, Linear, MatMul, OnnxOp, Pointwise, Quantize
from ..signature import structure
from ..signature.model import Signature
from .unrolling import items_of, unrolled

_ROUNDINGS = frozenset({"ceil", "floor", "floordivide", "hardmax", "round", "sign", "trunc"})
_SUMS = ("sum", "mean", "count", "hist")


@attrs.frozen
class Cut:
    """`head` takes the model's inputs, and returns its outputs and then the operands of `tail`.

    `tail` returns the outputs that only decisions make, whose places are `decided`. Those in
    `labels` name a choice, such as a class, so that a value between two others means nothing.
    `scores` are the places of the operands that are computed floats, and so carry rounding.
    """

    head: FuncGraph
    tail: FuncGraph
    decided: list[int]
    labels: set[int]
    scores: list[int]


def cut_at_scores(source: FuncGraph) -> Cut:
    hidden = any(_decides(node) for step in source.graphs()[:-1] for node in step.cnodes())
    graph = unrolled(source) if hidden else source
    outputs = items_of(graph.output)
    tail, decided, labels = _tail_of(outputs)
    places = [i for i, output in enumerate(outputs) if output in decided]
    read = dict.fromkeys(arg for node in tail if places for arg in node.args if arg not in tail)
    operands = [arg for arg in read if isinstance(arg, CNode) or arg in graph.parameters]
    parameters = [Parameter(f"tail_operand_{i}", arg.abstract) for i, arg in enumerate(operands)]
    new: dict[AnfNode, AnfNode] = dict(zip(operands, parameters, strict=True))
    for node in tail:
        new[node] = node.like(node.callee, [new.get(arg, arg) for arg in node.args], node.abstract)
    results = CNode(MakeTuple(), [new[outputs[i]] for i in places])
    unsigned = {key: value for key, value in graph.attrs.items() if key != "signature"}
    return Cut(
        _returning(graph, [*outputs, *operands]),
        FuncGraph(graph.name, parameters, results, unsigned),
        places,
        {i for i in places if outputs[i] in labels},
        [i for i, arg in enumerate(operands) if isinstance(arg, CNode) and _is_float(arg)],
    )


def _tail_of(outputs: Sequence[AnfNode]) -> tuple[dict[CNode, None], set[AnfNode], set[AnfNode]]:
    """The tail in order, the nodes of it that take only separate values, and the labels."""
    order, late = toposort(outputs), set(outputs)
    for node in reversed(order):
        if isinstance(node.callee, ConvBase | Linear | MatMul | Attention):
            late.discard(node)
        elif node in late:
            late.update(node.args)
    tail: dict[CNode, None] = {}
    decided: set[AnfNode] = set()
    labels: set[AnfNode] = set()
    for node in order:
        starts = _decides(node) and (node in outputs or not _makes_steps(node))
        if node not in late or not (starts or any(arg in tail for arg in node.args)):
            continue
        tail[node] = None
        scores = [arg for arg in node.args if isinstance(arg, CNode) and not _has_integers(arg)]
        if _decides(node) or _has_integers(node) or (_is_float(node) and decided >= set(scores)):
            decided.add(node)
        if isinstance(node.callee, TupleGetItem) and _is_float(node):
            decided.discard(node)  # the values that `topk` returns beside its indices
        inherits = not labels.isdisjoint(node.args) and not any(s in _word(node) for s in _SUMS)
        if inherits or _chooses(node):
            labels.add(node)
    return tail, decided, labels


def _dtypes(node: AnfNode) -> list[torch.dtype]:
    items = node.abstract.items if isinstance(node.abstract, AbstractTuple) else [node.abstract]
    return [item.dtype for item in items if isinstance(item, AbstractTensor)]


def _is_float(node: AnfNode) -> bool:
    return isinstance(node.abstract, AbstractTensor) and node.abstract.dtype.is_floating_point


def _has_integers(node: AnfNode) -> bool:
    return any(not (dtype.is_floating_point or dtype.is_complex) for dtype in _dtypes(node))


def _word(node: CNode) -> str:
    """An operator's name, spelt alike for a primitive, torch's and ONNX's."""
    return node.type_name.rpartition(".")[2].replace("_", "").lower()


def _decides(node: CNode) -> bool:
    divides = isinstance(op := node.callee, Pointwise) and dict(op.options).get("rounding_mode")
    jumps = _has_integers(node) or bool(divides) or _word(node) in _ROUNDINGS
    return jumps and any(map(_is_float, node.args))


def _makes_steps(node: CNode) -> bool:
    """Whether its integers stand for floats. Their rounding is part of the source's spread."""
    if isinstance(op := node.callee, OnnxOp):
        return op.op_type.startswith("Q") or op.op_type == "DynamicQuantizeLinear"
    return isinstance(op, Quantize)


def _chooses(node: CNode) -> bool:
    """Whether it turns scores into indices."""
    elementwise = isinstance(node.callee, Pointwise | Cast) or _word(node) == "bucketize"
    return _decides(node) and torch.int64 in _dtypes(node) and not elementwise


def _returning(graph: FuncGraph, nodes: Sequence[AnfNode]) -> FuncGraph:
    nesting = structure.tuple_of([None] * len(nodes))
    signature = attrs.evolve(Signature.of(graph), outputs=nesting, names=[])
    stored = graph.attrs | {"signature": signature.to_json()}
    return FuncGraph(graph.name, graph.parameters, CNode(MakeTuple(), nodes), stored)
