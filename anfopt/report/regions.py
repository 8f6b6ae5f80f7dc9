"""What the loops of a graph show: its regions, its memory over time, and where seams would lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ..analysis import memory
from ..analysis.memory import node_flops
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    TupleGetItem,
    callee_of,
    graph_of,
)
from ..ir.origins import unmarked
from ..ops import Concat, Loop
from ..target import Target
from .model import Decision, Output, Region, Step

MAX_BORDERS = 4096
"""An axis with more borders than this lists none."""

SPAN = " .. "
"""Joins the first and the last name in a decision about several nodes."""


def plain_name(node: CNode) -> str:
    """The name of the node that a loop ends at, or that a split made this one of."""
    return unmarked(node.name) if node.is_split else node.name


def region_numbers(graph: FuncGraph) -> dict[CNode, int]:
    """The region of each loop. One that several devices share has a loop for each."""
    loops = (node for node in graph.cnodes() if isinstance(node.callee, Loop))
    runs = itertools.groupby(loops, key=lambda loop: loop.name)
    return {loop: number for number, (_, run) in enumerate(runs) for loop in run}


def regions_of(graph: FuncGraph, device: str, decisions: Iterable[Decision]) -> list[Region]:
    numbers = region_numbers(graph)
    results: dict[int, list[str]] = {}
    for node in graph.cnodes():
        if isinstance(node.callee, TupleGetItem) and isinstance(loop := node.args[0], CNode):
            results.setdefault(numbers.get(loop, -1), []).append(plain_name(node))
    notes = {d.node.rpartition(SPAN)[2]: d for d in decisions if d.outcome == "streamed"}
    regions = []
    for number, run in itertools.groupby(numbers, key=numbers.__getitem__):
        loops = list(run)
        note = notes.get(plain_name(loops[0]))
        regions.append(
            Region(
                note.node if note else plain_name(loops[0]),
                note.detail if note else "already a loop in the source",
                tuple(dict.fromkeys(loop.device or device for loop in loops)),
                tuple(dict.fromkeys(results.get(number, ()))),
                sum(map(node_flops, loops)),
            )
        )
    return regions


def timeline(graph: FuncGraph, target: Target, outputs_given: bool = False) -> tuple[Step, ...]:
    regions = region_numbers(graph)
    steps: list[Step] = []
    counted: set[CNode] = set()  # an output comes again if it is reordered at the end
    for node, where, size, held in memory.timeline(graph, target, outputs_given):
        flops = 0 if node in counted else node_flops(node)
        layer = _layer(node, target.on(where), size - held)
        steps.append(Step(node.name, where, size, held, flops, regions.get(node), layer))
        counted.add(node)
    return tuple(steps)


def _layer(node: CNode, target: Target, extra: int) -> str:
    """What `node` computes when it takes `extra` bytes beside whole tensors, by its source name."""
    if not isinstance(node.callee, Loop):
        return node.origins[0] if node.origins else plain_name(node)
    size, fullest = memory.step_peak(node, node.callee, target)
    if size >= extra:  # else the peak comes after the steps, when the strips are joined
        # Cutting and joining rows is counted as part of the first layer that reads them.
        rows: set[AnfNode] = set()
        for inner in (n for body in filter(None, map(graph_of, node.args)) for n in body.cnodes()):
            if inner is fullest or not rows.isdisjoint(inner.args):
                if inner.origins or plain_name(inner) != inner.type_name:
                    return _layer(inner, target, 0)
                rows.add(inner)
    return plain_name(node)


def outputs_of(graph: FuncGraph, names: Sequence[str]) -> list[Output]:
    output = graph.output
    flat = output.args if isinstance(output, CNode) and output.callee == MakeTuple() else [output]
    if len(flat) != len(names):
        return [Output(name, ()) for name in names]
    known: dict[AnfNode, list[set[int]]] = {}
    for called in graph.graphs():
        for node in called.cnodes():
            if found := _borders(node, known):
                known[node] = [rows if len(rows) <= MAX_BORDERS else set() for rows in found]
    return [
        Output(name, tuple(tuple(sorted(rows)) for rows in known.get(node, ())))
        for name, node in zip(names, flat, strict=True)
    ]


def _borders(node: CNode, known: dict[AnfNode, list[set[int]]]) -> list[set[int]] | None:
    """Where the last split before `node` joined its pieces, unless the shape has changed since."""
    if not isinstance(node.abstract, AbstractTensor) or not node.abstract.is_static:
        return None
    op = node.callee
    if isinstance(op, Concat) and node.is_split and all(a.tensor.is_static for a in node.args):
        return _joined([(arg, 1) for arg in node.args], op.axis, known)
    if isinstance(op, TupleGetItem) and isinstance(loop := callee_of(node.args[0]), Loop):
        call, strips = node.args[0], []
        assert isinstance(call, CNode)
        for stage in loop.stages:
            body = graph_of(call.args[stage.body])
            if op.index in stage.writes and body and callee_of(body.output) == MakeTuple():
                assert isinstance(body.output, CNode)
                strips.append((body.output.args[stage.writes.index(op.index)], stage.count))
        return _joined(strips, loop.axes[op.index], known) if strips else None
    alike = (arg for arg in node.args if arg in known and arg.tensor.shape == node.tensor.shape)
    return next((known[arg] for arg in alike), None)


def _joined(
    pieces: Sequence[tuple[AnfNode, int]], axis: int, known: dict[AnfNode, list[set[int]]]
) -> list[set[int]]:
    """The borders of these pieces, each repeated some times, one after the other along `axis`."""
    borders: list[set[int]] = [set() for _ in pieces[0][0].tensor.sizes]
    start = 0
    for piece, count in pieces:
        rows, inner = piece.tensor.sizes[axis], known.get(piece, [set()] * len(borders))
        for other, found in enumerate(inner):
            borders[other] |= found if other != axis else set()
        for step in range(min(count, MAX_BORDERS + 2)):
            borders[axis].update(start + step * rows + row for row in (0, *inner[axis]))
        start += count * rows
    borders[axis].discard(0)
    return borders
