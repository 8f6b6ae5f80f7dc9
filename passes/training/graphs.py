"""The graph of one sweep in one direction, and the memory that its steps take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import NamedTuple

import attrs

from anfopt.analysis.training import backward_bytes, forward_bytes
from anfopt.ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    ValueNode,
    graph_of,
    weight_of,
)
from anfopt.ops import Loop, Moments, Reduction
from anfopt.ops.loop import holds_loop
from anfopt.ops.training import Seed
from anfopt.target import Target

from ..regions.axes import probe
from ..regions.emit import Made, Tiling, emit
from ..regions.respell import copied
from ..regions.sweep import Output, Sweep, Tile


class Directed(NamedTuple):
    """`sweep` reads `sources`. Forward, it makes `results`. Backward, it reads their gradients
    too, as the parameters `given`, and its outputs are Seeds."""

    sweep: Sweep
    sources: tuple[AnfNode, ...]
    results: tuple[CNode, ...]
    given: tuple[Parameter, ...] = ()

    @property
    def is_backward(self) -> bool:
        return bool(self.given)

    @property
    def nodes(self) -> list[CNode]:
        return [*self.sweep.nodes, *(each for _, each in self.sweep.outputs if each)]


def forward(sweep: Sweep) -> Directed:
    return Directed(sweep, _variables(sweep), tuple(output.result for output in sweep.outputs))


def backward(sweep: Sweep, gradients: Mapping[AnfNode, AbstractTensor]) -> Directed:
    """The gradient of a sweep is a sweep of the same nodes, with the same lead."""
    outputs = [each for each in sweep.outputs if isinstance(each.result.abstract, AbstractTensor)]
    outputs.sort(key=lambda output: output.node is sweep.lead)
    results = tuple(output.result for output in outputs)
    given = tuple(Parameter("gradient", gradients.get(each, each.abstract)) for each in results)
    seeds = tuple(map(_seed, outputs, given))
    flows = {}
    for label in sweep.labels:
        known = {node: sweep.flows[label][node] for node in sweep.nodes}
        flows[label] = known | {
            seed: probe(seed, known[output.node].axis)
            for seed, output in zip(seeds, outputs, strict=True)
        }
    seeded = Sweep((*sweep.nodes, *seeds), tuple(map(Output, seeds)), flows)
    sources = tuple(source for source in _variables(seeded) if source not in given)
    return Directed(seeded, sources, results, given)


def _seed(output: Output, gradient: Parameter) -> CNode:
    node, reduction = output
    if reduction is None:
        return node.like(Seed(), [node, gradient])
    op = reduction.callee
    assert isinstance(op, Reduction)
    count = math.prod(node.tensor.sizes[axis] for axis in op.axes)
    return node.like(Seed(op, count), [node, gradient, *[reduction] * isinstance(op, Moments)])


def _variables(sweep: Sweep) -> tuple[AnfNode, ...]:
    return tuple(x for x in sweep.sources if not isinstance(x, ValueNode) and not weight_of(x))


def graph_for(directed: Directed, tile: Tile, parked: Set[AnfNode]) -> FuncGraph:
    """Every step stands alone and recomputes its halo, so autograd can take one at a time."""
    sweep = directed.sweep
    parameters = [Parameter(source.name, source.abstract) for source in directed.sources]
    made: Made = dict(zip(directed.sources, parameters, strict=True))
    if tile:
        tiling = attrs.evolve(Tiling.of(sweep, tile, keep=False), host=frozenset(parked))
        made = emit(sweep, tiling, made)
    else:
        for node in directed.nodes:
            made[node] = copied(node, made)
    output = CNode(MakeTuple(), [made[output.result] for output in sweep.outputs])
    return FuncGraph(sweep.lead.name, [*parameters, *directed.given], output)


def step_bytes(graph: FuncGraph, differentiable: Set[AnfNode] | None, target: Target) -> int:
    """Of the largest step, with its strips. Forward, nothing is `differentiable`: that is None."""
    nodes = graph.cnodes()[:-1]
    if not holds_loop(graph):
        if differentiable is None:
            return resident(forward_bytes(nodes, target), nodes, target)
        return resident(backward_bytes(nodes, differentiable, target), nodes, target)
    (call,) = (node for node in nodes if isinstance(node.callee, Loop))
    loop = call.callee
    assert isinstance(loop, Loop)
    sources, most = call.args[loop.body_count :], 0
    for number, windows in {stage.body: stage.windows for stage in loop.stages}.items():
        body = graph_of(call.args[number])
        assert body is not None
        inner, strips = None, body.output.abstract.nbytes * holds_loop(body)
        if differentiable is not None:
            pairs = zip(body.parameters, windows, strict=True)
            inner, strips = {x for x, w in pairs if sources[w.source] in differentiable}, 0
        most = max(most, step_bytes(body, inner, target) + strips)
    # What is gathered of each strip is held until all are combined.
    combined = (n for n in nodes if isinstance(n.callee, Reduction))
    return most + sum(4 * node.args[0].abstract.nbytes for node in combined)


def resident(size: float, nodes: list[CNode], target: Target, share: float = 1) -> int:
    """With what the allocator wastes, where these nodes make this share of their results."""
    sizes = [node.abstract.nbytes * share for node in nodes]
    from_heap = sum(each for each in sizes if each < target.cost.heap_limit)
    return int(size * (1 + (target.cost.heap_slack - 1) * from_heap / max(sum(sizes), 1)))
