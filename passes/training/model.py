"""What is to be trained, and its division into sweeps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Set
from typing import NamedTuple

import attrs

from anfopt.analysis.training import Masks
from anfopt.ir import AbstractTensor, AbstractTuple, AnfNode, CNode, FuncGraph, TupleGetItem
from anfopt.ir.abstract import items_of
from anfopt.ops import ConvBase, Reduce, Reduction
from anfopt.ops.base import Refusal
from anfopt.ops.statistics import accumulator
from anfopt.ops.training import Alias, Detach
from anfopt.strategy.model import RegionStrategy

from ..regions.axes import SPATIAL, Flows, all_flows, probe
from ..regions.entries import required_axes
from ..regions.partition import Partition
from ..regions.sweep import Output, Sweep


class Model(NamedTuple):
    """A graph whose weights are parameters, and the places of some of those.

    Gradients are wanted for those in `trained`, and do not count towards a budget for `weights`.
    Those in `away` lie on another device. If the outputs `are_known`, only gradients are computed.
    `masks` is set if the step must repeat the dropout of another.
    """

    graph: FuncGraph
    trained: frozenset[int]
    weights: frozenset[int] = frozenset()
    away: frozenset[int] = frozenset()
    are_known: bool = False
    masks: Masks | None = None


@attrs.frozen(slots=False)
class Division:
    """The sweeps of `graph`, which is the model's as a Speller made it. An operator that runs
    whole is a sweep too, with no axis to be cut along."""

    model: Model
    graph: FuncGraph

    def parameters(self, places: Set[int]) -> set[AnfNode]:
        return {self.graph.parameters[place] for place in places}

    @functools.cached_property
    def partition(self) -> Partition:
        order = self.graph.cnodes()
        flows = all_flows(order)
        for each in flows.values():
            _add_aliases(order, each)
        needed = {node: required_axes(node, RegionStrategy(), flows) for node in order}
        home = {n: (0, axes) for n, axes in needed.items() if all(n in flows[a] for a in axes)}
        partition = Partition(self.graph, flows, home)
        for node in list(partition.gathers):
            # Which element was the largest, a strip that is rounded anew cannot tell.
            is_extreme = isinstance(op := node.callee, Reduce) and op.kind in ("max", "min")
            if (is_extreme and node in self.gradients) or not _can_gather(node, flows):
                partition.whole.add(partition.gathers.pop(node))
        return partition

    @functools.cached_property
    def gradients(self) -> dict[AnfNode, AbstractTensor]:
        """The tensors that lie between a trained parameter and an output, with the type of their
        gradients. That of a tensor which every strip adds to is kept in float32 or better."""
        order = self.graph.cnodes()
        reached = self.parameters(self.model.trained)
        for node in order:
            if _may_vary(node) and not reached.isdisjoint(node.args):
                reached.add(node)
        found = reached.intersection(self.graph.outputs)
        summed: set[AnfNode] = set()
        for node in reversed(order):
            if node in found:
                found |= reached.intersection(node.args)
                summed.update(x for x in node.args if _is_broadcast(x, node))
        return {
            node: AbstractTensor(accumulator(like.dtype), like.shape) if node in summed else like
            for node in found
            if isinstance(like := node.abstract, AbstractTensor)
        }

    def sweeps(self, kept: Set[CNode]) -> list[Sweep]:
        tasks = self.partition.tasks(kept)
        return [
            task if isinstance(task, Sweep) else self._whole[task]
            for task in tasks
            if isinstance(task, Sweep) or task in self._whole
        ]

    @functools.cached_property
    def _whole(self) -> dict[CNode, Sweep]:
        """An operator with several results goes together with the nodes that pick them."""
        found = {}
        for node in self.partition.order[:-1]:
            if not isinstance(node.callee, TupleGetItem):
                is_tuple = isinstance(node.abstract, AbstractTuple) and node.abstract.items
                items = self.partition.users[node] if is_tuple else []
                found[node] = Sweep((node, *items), tuple(map(Output, items or [node])), {})
        return found


def _can_gather(reduction: CNode, flows: Mapping[str, Flows]) -> bool:
    """Whether it reduces or passes on each axis that strips and bands of its operand may have."""
    op, (x,) = reduction.callee, reduction.args
    assert isinstance(op, Reduction) and isinstance(x, CNode)
    axes = {flows[label][x].axis for label in ("N", *SPATIAL) if x in flows[label]}
    try:
        for axis in axes.difference(op.axes):
            probe(reduction, axis)
    except Refusal:
        return False
    return True


def _may_vary(node: CNode) -> bool:
    tensors = (item for item in items_of(node.abstract) if isinstance(item, AbstractTensor))
    is_inexact = any(t.dtype.is_floating_point or t.dtype.is_complex for t in tensors)
    return is_inexact and not isinstance(node.callee, Detach)


def _is_broadcast(x: AnfNode, reader: CNode) -> bool:
    """Whether it is a filter, or has too few rows to be cut with its reader's."""
    like, made = x.abstract, reader.abstract
    if not isinstance(like, AbstractTensor) or not isinstance(made, AbstractTensor):
        return False
    if isinstance(reader.callee, ConvBase):
        return x is not reader.args[0]
    return like.rank < made.rank or (1 in like.sizes[2:] and like.numel < made.numel)


def _add_aliases(order: list[CNode], flows: Flows) -> None:
    """A statistic of a whole tensor, such as an input, is gathered along the axis that others cut
    that tensor on."""
    axes = {edge.arg: edge.axis for flow in flows.values() for edge in flow.edges}
    for node in order:
        if node.callee == Alias() and node not in flows:
            axis = axes.get(node.args[0])
            if axis is not None:
                flows[node] = probe(node, axis)
