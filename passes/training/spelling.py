"""Spells a graph so that any part of it can be computed again, in strips where possible."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anfopt.errors import ModelError
from anfopt.ir import (
    AbstractState,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    Shares,
    TupleGetItem,
    ValueNode,
    callee_of,
)
from anfopt.ir.abstract import items_of
from anfopt.ops import Cast, Expand, Foreign, Normalize, NormTerms, Op, Pointwise, Reduction
from anfopt.ops.foreign import SNAPSHOT, Literal
from anfopt.ops.statistics import Moments
from anfopt.ops.training import Alias, Draw, DropoutMask, HashedMask, Root
from anfopt.passbase import PassContext

from ..cleanup import ApplyDeclarations
from ..regions.emit import Made
from ..regions.respell import copied, respelt

_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_TABLE_LIMIT = 2**62


class Speller:
    """Makes a graph whose last parameter and last output are the state of the random generator.

    Dropout has torch's own masks, which are drawn whole.
    """

    def __init__(self) -> None:
        self._first = Parameter("generator", AbstractState())
        self._state: AnfNode = self._first

    def graph(self, source: FuncGraph) -> FuncGraph:
        made: Made = {}
        for node in source.cnodes():
            made[node] = self._spelt(copied(node, made))
        outputs = [made.get(output, output) for output in source.outputs]
        parameters = (*source.parameters, self._first)
        graph = FuncGraph(source.name, parameters, CNode(MakeTuple(), [*outputs, self._state]))
        ApplyDeclarations().run(FuncGraphManager(graph), PassContext())
        return _finished(respelt(graph, dict.fromkeys(graph.cnodes()), lambda _: False)[0])

    def mask(self, node: CNode, op: DropoutMask) -> AnfNode:
        return self.drawn(node, op, [])

    def drawn(self, node: CNode, op: Op, args: Sequence[AnfNode]) -> AnfNode:
        draw = node.like(Draw(op), [self._state, *args])
        count = len(items_of(draw.abstract))
        *items, self._state = (node.like(TupleGetItem(i), [draw]) for i in range(count))
        return (
            node.like(MakeTuple(), items) if isinstance(node.abstract, AbstractTuple) else items[0]
        )

    def _spelt(self, node: CNode) -> AnfNode:
        op, first = node.callee, next(iter(node.args), None)
        if isinstance(op, TupleGetItem) and isinstance(first, CNode):
            return first.args[op.index] if first.callee == MakeTuple() else node
        if op == Pointwise("sqrt") and first and _is_spread(first):
            return node.like(Root(), node.args)
        if not isinstance(op, Foreign):
            return node
        if op.name == SNAPSHOT:  # nothing here writes
            return node.args[0]
        if op.domain == "anfopt":
            return self._marked(node, op.base_name, op.named(node.args))
        if op.domain == "aten" and op.base_name in _UNFILLED:  # it would make its operand whole
            return _zeros(node, node.tensor.sizes)
        if op.domain == "aten" and op.base_name == "feature_dropout":
            return self._without_channels(node, op.named(node.args)["p"])
        return self.drawn(node, op, node.args) if op.is_random else node

    def _marked(self, node: CNode, name: str, given: dict[str, Any]) -> AnfNode:
        """One of the operators in which a capture writes norms and dropout."""
        if name == "moments":
            return node.like(Moments(tuple(given["axes"])), node.args)
        if name == "normalize":
            x, *operands = node.args
            terms = node.like(NormTerms(x.tensor.sizes[1], given["eps"]), operands)
            return node.like(Normalize(), [x, terms])
        if name == "noise":
            op = DropoutMask(given["p"], node.tensor, tuple(given["strides"]), given["in_place"])
            kept = node.like(Cast(node.tensor.dtype), [self.mask(node, op)])
            return node.like(Pointwise("div"), [kept, ValueNode(1 - op.p)])
        if name == "function" and isinstance(node.callee, Op):  # which may draw random numbers
            return self.drawn(node, node.callee, node.args)
        return node

    def _without_channels(self, node: CNode, p: float) -> AnfNode:
        (x,) = node.args
        noise = _zeros(node, (*x.tensor.sizes[:2], *[1] * (x.tensor.rank - 2)))
        if p < 1:
            op, args = Foreign.of(
                "aten", "bernoulli.p", [noise, 1 - p], {}, noise.abstract, AnfNode
            )
            noise = node.like(Pointwise("div"), [self.drawn(node, op, args), ValueNode(1 - p)])
        return node.like(Pointwise("mul"), [x, noise])


class HashingSpeller(Speller):
    """Dropout has masks that can be made in strips."""

    def mask(self, node: CNode, op: DropoutMask) -> AnfNode:
        sizes, tables = op.like.sizes, []
        for axis in range(max(len(sizes), 1)):
            shape = tuple(n if i == axis else 1 for i, n in enumerate(sizes))
            like, place = (
                AbstractTensor(torch.int64, shape),
                (("device", Literal("device", "cpu")),),
            )
            table = Foreign("aten", "randint.default", (_TABLE_LIMIT, shape), place, like)
            tables.append(self.drawn(node, table, []))
        return node.like(HashedMask(op.p), tables)


def _zeros(node: CNode, sizes: Sequence[int]) -> AnfNode:
    zero = torch.zeros((), dtype=node.tensor.dtype, device="cpu")
    return node.like(Expand(tuple(sizes)), [Parameter.weight("zero", zero)])


def _is_spread(node: AnfNode) -> bool:
    """Whether it is a sum of squares or a variance, as torch's norms and deviations are read."""
    while isinstance(node, CNode) and not isinstance(node.callee, Reduction):
        if (isinstance(node.callee, Pointwise) and node.callee.fn != "div") or not node.args:
            return False
        node = node.args[0]
    return isinstance(node, CNode)


def _finished(source: FuncGraph) -> FuncGraph:
    """With an Alias before each reduction, and outputs that nothing else reads or shares memory
    with: the caller may change those."""
    made: Made = {}
    for node in source.cnodes()[:-1]:
        if isinstance(node.callee, Reduction):
            alias = node.like(Alias(), [made.get(node.args[0], node.args[0])])
            made[node] = node.like(node.callee, [alias])
        else:
            made[node] = copied(node, made)
        _require_plain(node)
    read = {arg for node in source.cnodes()[:-1] for arg in node.args}
    outputs = []
    for output in source.outputs:
        op, new = callee_of(output), made.get(output, output)
        is_own = isinstance(op, Op) and op.shares is Shares.NONE and output not in read
        if isinstance(output.abstract, AbstractTensor) and not is_own:
            one = ValueNode(True)  # which changes no type
            new = CNode(Pointwise("mul"), [new, one], name=output.name)
        outputs.append(new)
        read.add(output)
    return FuncGraph(source.name, source.parameters, CNode(MakeTuple(), outputs))


def _require_plain(node: CNode) -> None:
    items = items_of(node.abstract)
    if not all(item.is_static for item in items if isinstance(item, AbstractTensor)):
        raise ModelError(f"the size of {node.type_name} {node.name!r} depends on the data")
    reads_tuple = any(isinstance(x.abstract, AbstractTuple) and x.abstract.items for x in node.args)
    is_nested = isinstance(node.callee, Foreign) and node.callee.domain == "higher_order"
    if is_nested or (reads_tuple and not isinstance(node.callee, TupleGetItem | Depend)):
        raise ModelError(f"anfopt cannot plan the gradient of {node.type_name} {node.name!r}")
