"""Builds the nodes that run a sweep: a Loop per device, and nested Loops for further axes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from anfopt.ir import (
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    Primitive,
    TupleGetItem,
    ValueNode,
)
from anfopt.ir.origins import SPLIT_MARK
from anfopt.ops import Concat, Loop, OpenLoop, Stage, Window

from .axes import Flows, probe
from .opening import opened
from .schedule import Run, schedule
from .steps import Recipe, Ref, partial
from .sweep import Output, Sweep, Tile, nesting

Made = dict[AnfNode, AnfNode]
"""For a node of the original graph, the node that now stands for it."""


class Share(NamedTuple):
    """The rows up to `end` that one device makes, in strips that start at `borders`."""

    borders: Sequence[int]
    end: int
    device: str | None = None


@attrs.frozen
class Tiling:
    """How a sweep is cut: into `shares` along `label`, and each strip again by `inner`.

    The innermost axis keeps halo rows if `keep`; the others recompute them.
    """

    label: str
    shares: tuple[Share, ...]
    inner: Tile = attrs.field(factory=dict)
    keep: bool = True
    host: frozenset[AnfNode] = frozenset()
    """The results that are parked in host memory."""
    kernels: str = "auto"
    unfixed: frozenset[str] = frozenset()
    """The axes that may be shorter or longer when the sweep runs."""
    overshoot: float = 0
    """As the target's."""

    @classmethod
    def of(cls, sweep: Sweep, tile: Tile, keep: bool = True, device: str | None = None) -> Tiling:
        label, *rest = nesting(tile)
        size = sweep.extent(label)
        share = Share(range(0, size, tile[label]), size, device)
        return cls(label, (share,), {other: tile[other] for other in rest}, keep)


def emit(sweep: Sweep, tiling: Tiling, made: Mapping[AnfNode, AnfNode]) -> Made:
    """The sweep's results, computed from its sources as they stand in `made`."""
    parts: list[list[AnfNode]] = [[] for _ in sweep.outputs]
    keep = tiling.keep and not tiling.inner
    for share in tiling.shares:
        runs: Sequence[Run]
        if tiling.label in tiling.unfixed:
            assert isinstance(share.borders, range)
            runs, least = opened(sweep, tiling.label, share.borders.step, keep)
        else:
            runs = schedule(sweep, tiling.label, share.borders, share.end, keep, tiling.overshoot)
            least = None
        for index, strip in _loop(sweep, tiling, runs, least, share.device, made).items():
            parts[index].append(strip)
    results: Made = {}
    for (node, reduction), strips in zip(sweep.outputs, parts, strict=True):
        axis, name = sweep.flows[tiling.label][node].axis, (reduction or node).name
        result, device = strips[0], "cpu" if (reduction or node) in tiling.host else None
        if len(strips) > 1:
            result = _node(Concat(axis), strips, name, device=device)
        if reduction and (combine := partial(reduction, axis)[1]):
            result = _node(combine, [result], name)
        results[reduction or node] = result
    return results


def _marked(name: str) -> str:
    return name if SPLIT_MARK in name else name + SPLIT_MARK


def _node(op: Primitive, args: Iterable[AnfNode], name: str, **keywords: Any) -> CNode:
    return CNode(op, args, name=_marked(name), is_split=True, **keywords)


def _loop(
    sweep: Sweep,
    tiling: Tiling,
    runs: Sequence[Run],
    least: tuple[int, ...] | None,
    device: str | None,
    made: Mapping[AnfNode, AnfNode],
) -> dict[int, AnfNode]:
    """One Loop, and the node for its part of each output that it has a part of.

    With `least`, it is an OpenLoop, whose stages share no graph.
    """
    name = _marked(sweep.lead.name)
    axes = [sweep.flows[tiling.label][node].axis for node, _ in sweep.outputs]
    bodies: dict[tuple[Recipe, int], tuple[int, FuncGraph]] = {}
    sources: dict[AnfNode, int] = {}
    written = sorted({index for run in runs for index, _ in run.recipe.writes})
    strips: dict[int, AnfNode] = {}
    rows = dict.fromkeys(written, 0)
    stages: list[Stage] = []
    for recipe, starts, strides, times in runs:
        key = recipe, 0 if least is None else len(stages)
        if key not in bodies:
            bodies[key] = (
                len(bodies),
                _body(f"{name}_step{len(bodies)}", recipe, sweep, tiling),
            )
        number, body = bodies[key]
        windows = tuple(
            Window(sources.setdefault(source, len(sources)), axis, start, size, stride)
            for (source, axis, size), start, stride in zip(
                recipe.windows, starts, strides, strict=True
            )
        )
        for (index, _), strip in zip(recipe.writes, body.outputs, strict=False):
            strips[index] = strip
            rows[index] += times * strip.tensor.sizes[axes[index]]
        writes = tuple(written.index(index) for index, _ in recipe.writes)
        stages.append(Stage(number, times, windows, writes))

    for index, (node, reduction) in enumerate(sweep.outputs if least else ()):
        if not reduction or not partial(reduction, axes[index])[1]:
            rows[index] = node.tensor.sizes[axes[index]]  # the drain was counted at its longest
    results = tuple(strips[index].tensor.resized(axes[index], rows[index]) for index in written)
    host = tuple(i for i, at in enumerate(written) if sweep.outputs[at].result in tiling.host)
    absorbed = (*sweep.nodes, *(output.result for output in sweep.outputs))
    fields = tuple(stages), results, tuple(axes[index] for index in written), host, tiling.kernels
    loop = _node(
        Loop(*fields) if least is None else OpenLoop(*fields, least),
        [*(ValueNode(body) for _, body in bodies.values()), *(made.get(s, s) for s in sources)],
        f"Loop_{name}",
        origins=tuple(dict.fromkeys(origin for node in absorbed for origin in node.origins)),
        device=device,
    )
    return {
        index: _node(TupleGetItem(i), [loop], sweep.outputs[index].result.name, device=device)
        for i, index in enumerate(written)
    }


def _body(name: str, recipe: Recipe, sweep: Sweep, tiling: Tiling) -> FuncGraph:
    kept = [Parameter(f"kept{i}", abstract) for i, abstract in enumerate(recipe.takes)]
    windows = [
        Parameter(f"window{i}", src.abstract if axis is None else src.tensor.resized(axis, size))
        for i, (src, axis, size) in enumerate(recipe.windows)
    ]
    calls: list[CNode] = []
    values: dict[str, Sequence[AnfNode]] = {"kept": kept, "window": windows, "part": calls}

    def value(ref: Ref) -> AnfNode:
        return ref if isinstance(ref, AnfNode) else values[ref[0]][ref[1]]

    for node, op, args, moves in recipe.parts:
        label, origins = (op.type_name, ()) if moves else (node.name, node.origins)
        calls.append(_node(op, map(value, args), label, origins=origins))
    strips = [value(ref) for _, ref in recipe.writes]
    if tiling.inner:
        stands_for = {new: part.node for new, part in zip(calls, recipe.parts, strict=True)}
        strips = _band(sweep, stands_for, strips, tiling)
    output = CNode(MakeTuple(), [*strips, *map(value, recipe.keeps)])
    return FuncGraph(name, [*kept, *windows], output)


def _band(
    sweep: Sweep, stands_for: Mapping[CNode, CNode], strips: list[AnfNode], tiling: Tiling
) -> list[AnfNode]:
    """The strips of a band, computed by a sweep of its own along the remaining axes."""
    nodes = {new: old for new, old in stands_for.items() if old in sweep.members}
    flows: dict[str, Flows] = {
        label: {new: probe(new, sweep.flows[label][old].axis) for new, old in nodes.items()}
        for label in tiling.inner
    }
    outputs = []
    for strip in dict.fromkeys(strips):
        assert isinstance(strip, CNode)
        node = strip if strip in nodes else strip.args[0]
        assert isinstance(node, CNode)
        outputs.append(Output(node, None if strip in nodes else strip))
    band = Sweep(tuple(nodes), tuple(outputs), flows)
    inner = Tiling.of(band, tiling.inner, tiling.keep)
    inner = attrs.evolve(
        inner, kernels=tiling.kernels, unfixed=tiling.unfixed, overshoot=tiling.overshoot
    )
    results = emit(band, inner, {})
    return [results[strip] for strip in strips]
