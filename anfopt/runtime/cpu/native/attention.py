"""Attention, as one operator or as two products around a softmax."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....ir import AnfNode, CNode, ValueNode
from ....ops import Attention, MatMul, Permute, Pointwise, Reshape, Softmax
from ...weights import Weights
from ..chains import Chains
from ..views import View, dense_strides
from .abi import Kind
from .geometry import Geometry
from .launch import Launch, Result, Source
from .layers import is_single
from .library import Library

_FEWEST_QUERIES = 16
"""Queries lie along the lanes."""

_MOST_FEATURES = 768
"""Of queries and of values, so that a task's fit the smallest scratch."""


class Spread(NamedTuple):
    """A tensor of matrices that is broadcast over a `batch` of this shape."""

    node: AnfNode
    batch: tuple[int, ...]


class Attended(NamedTuple):
    """What the nodes of `chain` make of queries, keys and values, the three `operands`.

    Scores are multiplied by `scale` and the `factors`, and then the `terms` are added. The keys'
    matrices have the keys along the axis `keys_along`, counted from the end. A total of shares is
    taken to be at least `floor`.
    """

    chain: Sequence[CNode]
    operands: Sequence[Spread]
    keys_along: int
    scale: float = 1
    factors: Sequence[Spread] = ()
    terms: Sequence[Spread] = ()
    floor: float = 0

    @property
    def tensors(self) -> list[Spread]:
        return [*self.operands, *self.factors, *self.terms]

    @property
    def cuts(self) -> list[int]:
        """The batch is cut wherever one of its shapes is: after so many of its outer elements."""
        shapes = (each.batch for each in self.tensors)
        return sorted({1}.union(*(itertools.accumulate(shape, operator.mul) for shape in shapes)))

    def suits(self) -> bool:
        """The result is made while all operands are held, in the memory of the scores."""
        if len(self.cuts) > 4 or any(b % a for a, b in itertools.pairwise(self.cuts)):
            return False
        (*_, queries, depth), _, (*_, keys, features) = (x.tensor.sizes for x, _ in self.operands)
        fits = isinstance(self.chain[-1].callee, Attention) or features <= keys
        return fits and queries >= _FEWEST_QUERIES and max(depth, features) <= _MOST_FEATURES

    def launch(self, library: Library, weights: Weights, users: Sequence[CNode]) -> Launch:
        cuts = [1] * (4 - len(self.cuts)) + self.cuts
        batch, samples, heads = (b // a for a, b in itertools.pairwise(cuts))
        last, (q, _, v) = self.chain[-1], self.operands
        *shape, queries, features = last.tensor.sizes
        depth, keys = q.node.tensor.sizes[-1], v.node.tensor.sizes[-2]
        size, window = (samples, heads, queries), (1, 1, keys)
        geometry = Geometry(Kind.ATTENTION, batch, size, depth, features, window, depth=depth)
        sources = [
            _source(each, cuts, self.keys_along if place == 1 else -2)
            for place, each in enumerate([*self.operands, *self.factors])
        ]
        sources += (_term_source(term, cuts, weights) for term in self.terms)
        strides = dense_strides(last.tensor.sizes, _memory_order(last, users))
        written = _source(Spread(last, tuple(shape)), cuts, -2).within(View(last, 0, strides))
        return Launch(
            library,
            geometry,
            Result(last.tensor.sizes, strides, written.steps),
            others=sources,
            term_count=len(self.terms),
            scale=self.scale,
            floor=self.floor,
        )


def _memory_order(result: CNode, users: Sequence[CNode]) -> Sequence[int]:
    """Heads are mostly moved beside their features next, and then that needs no copy."""
    op, rank = users[0].callee, result.tensor.rank
    if len(users) == 1 and isinstance(op, Permute) and op.order[-1] == rank - 1:
        return op.order
    return range(rank)


def _term_source(term: Spread, cuts: Sequence[int], weights: Weights) -> Source:
    """A constant is turned once, so that its queries lie side by side, as those of scores do."""
    rank = term.node.tensor.rank
    if rank < 2 or not weights.is_constant(term.node):
        return _source(term, cuts, -2)
    turned = CNode(Permute((*range(rank - 2), rank - 1, rank - 2)), [term.node])
    weights.add([turned])
    return _source(term._replace(node=turned), cuts, -1)


def _source(tensor: Spread, cuts: Sequence[int], rows_along: int) -> Source:
    """Each of N, D and H is all or part of an axis of the tensor's batch."""
    sizes, batch = tensor.node.tensor.sizes, (1, *tensor.batch)
    ends = list(itertools.accumulate(batch, operator.mul))
    axes = [bisect.bisect_left(ends, cut) for cut in cuts[1:]]
    # Dimensions are counted from the end here, as broadcasting counts them.
    places = [(a - len(batch) - 2, ends[a] // cut) for a, cut in zip(axes, cuts[1:], strict=True)]
    places += [(rows_along, 1), (-3 - rows_along, 1)]
    moving = [
        (dim + len(sizes), step) if dim >= -len(sizes) and sizes[dim] > 1 else (-1, 0)
        for dim, step in places
    ]
    return Source(tensor.node, *zip(*moving, strict=True))


def starting(node: CNode, chains: Chains) -> Attended | None:
    """The attention whose scores this node makes, if the kernel can compute it."""
    op = node.callee
    if not isinstance(op, Attention | MatMul) or not all(map(is_single, node.args)):
        return None
    if isinstance(op, MatMul):
        found = _spelled(chains.of(node))
        found = found and _without_scaling(found, chains)
    elif op.causal is None:
        q, k, v, *masks = (Spread(arg, node.tensor.sizes[:-2]) for arg in node.args)
        scale = q.node.tensor.sizes[-1] ** -0.5 if op.scale is None else op.scale
        floor = torch.finfo(torch.float32).tiny  # a query that sees no key gives zeros
        found = Attended([node], [q, k, v], -2, scale, terms=masks, floor=floor)
    else:
        return None
    return found if found and found.suits() else None


def _spelled(chain: Sequence[CNode]) -> Attended | None:
    first = chain[0]
    found = Attended(chain, [Spread(arg, first.tensor.sizes[:-2]) for arg in first.args], -1)
    for length, (scores, node) in enumerate(itertools.pairwise(chain), 2):
        if not is_single(node) or node.tensor.numel != scores.tensor.numel:
            return None
        if node.callee == Softmax(node.tensor.rank - 1):
            return _mixed(found, chain[: length + 1], node)
        others = [arg for arg in node.args if arg is not scores]
        tensors = [Spread(arg, node.tensor.sizes[:-2]) for arg in others if is_single(arg)]
        if isinstance(node.callee, Reshape):
            if node.tensor.sizes[-2:] != first.tensor.sizes[-2:]:
                return None
        elif node.callee == Pointwise("add") and tensors:
            found = found._replace(terms=[*found.terms, *tensors])
        elif found.terms:
            return None
        elif (scaled := _scaled(node)) is not None:
            found = found._replace(scale=found.scale * scaled[1])
        elif node.callee == Pointwise("mul") and tensors and others[0].tensor.sizes[-1:] <= (1,):
            found = found._replace(factors=[*found.factors, *tensors])
        else:
            return None
    return None


def _mixed(found: Attended, chain: Sequence[CNode], shares: CNode) -> Attended | None:
    """With the values, if the chain ends in their product with the shares."""
    last, batch = chain[-1], shares.tensor.sizes[:-2]
    if not isinstance(last.callee, MatMul) or last.args[0] is not shares or not is_single(last):
        return None
    if math.prod(last.tensor.sizes[:-2]) != math.prod(batch):
        return None
    values = Spread(last.args[1], last.tensor.sizes[:-2])
    return found._replace(chain=chain, operands=[*found.operands, values])


def _scaled(node: AnfNode) -> tuple[AnfNode, float] | None:
    """A tensor and a number, if the value is their product."""
    if not isinstance(node, CNode) or node.callee not in (Pointwise("mul"), Pointwise("div")):
        return None
    x, other = node.args
    number = other.value if isinstance(other, ValueNode) else None
    if not isinstance(number, int | float) or not number or x.abstract != node.abstract:
        return None
    return x, number if node.callee == Pointwise("mul") else 1 / number


def _without_scaling(found: Attended, chains: Chains) -> Attended:
    """Takes in the nodes that only scale the queries or the keys."""
    for place, (node, batch) in enumerate(found.operands[:2]):
        scaled = _scaled(node) if [x for x, _ in found.tensors].count(node) == 1 else None
        if scaled and isinstance(node, CNode) and (chain := chains.joined([node, *found.chain])):
            operands = list(found.operands)
            operands[place] = Spread(scaled[0], batch)
            found = found._replace(chain=chain, operands=operands, scale=found.scale * scaled[1])
    return found
