"""`anfopt show` and `anfopt passes`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import Path

import attrs

from .. import formats
from ..analysis.memory import node_flops
from ..api import summarize
from ..ir import (
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    to_text,
)
from ..ir.abstract import described
from ..ops import node_type
from ..pipeline.arguments import Shapes, with_shapes
from ..pipeline.orders import Orders, has_orders
from ..pipeline.running import DEFAULT_PASSES, available_passes, options_of, passes_in
from ..pipeline.sized import Sized
from ..signature.model import shape_flags
from ..support.sizes import format_flops, format_size
from ..target import CPU
from .terminal import say, table


def show_file(model: Path, shape: Shapes, *, ir: bool, trust: bool) -> None:
    root = with_shapes(formats.load(model, trust=trust), shape)
    if ir:
        say(to_text(root).rstrip("\n"))
        return
    for graph in reversed(root.graphs()):
        if graph is not root:
            say(f"Graph {graph.name} (figures are for one call)", "bold")
        _print_nodes(graph)
        say()
    summary = summarize(root)
    say(f"{summary.nodes} nodes, {format_size(summary.weights)} of weights")
    if has_orders(root):
        say(f"The tuned runtime splits it for the size of each call: {Orders.of(root).summary}")
    if flags := shape_flags(root):
        say(f"For FLOPs and memory, pass {flags}")
    elif summary.unbounded:
        say(f"No FLOPs or memory: the size of {summary.unbounded!r} depends on the data")
    else:
        say(f"{format_flops(summary.flops)} FLOPs")
        tuned = summarize(Sized(root).planned({}), CPU) if has_orders(root) else summary
        say(
            f"Predicted working memory: {format_size(tuned.memory_tuned)} on the tuned runtime, "
            f"{format_size(summary.memory_plain)} in the file's own runtime"
        )


def _print_nodes(graph: FuncGraph) -> None:
    nodes = [
        n for n in graph.cnodes() if not isinstance(n.callee, MakeTuple | TupleGetItem | Depend)
    ]
    rows = [[p.name, "input", described(p.abstract), "", "", _bytes(p)] for p in graph.parameters]
    for node in nodes:
        count = node_flops(node)
        cells = [node.name, node_type(node), described(node.abstract), node.device or ""]
        rows.append([*cells, format_flops(count) if count else "", _bytes(node)])
    lines = [["name", "type", "output", "device", "FLOPs", "memory"], *rows]
    placed = any(node.device for node in nodes)
    header, *body = (line if placed else line[:3] + line[4:] for line in lines)
    table(header, body, left=len(header) - 2)


def _bytes(node: CNode | Parameter) -> str:
    return format_size(node.abstract.nbytes) if node.abstract.nbytes else ""


def show_passes(plugins: Sequence[Path]) -> None:
    passes = {**passes_in(plugins), **available_passes()}
    for name in dict.fromkeys([*DEFAULT_PASSES, *sorted(passes)]):
        say(name, "bold")
        say("  " + " ".join((inspect.getdoc(passes[name]) or "").partition("\n\n")[0].split()))
        for key, field in options_of(passes[name]).items():
            plain = isinstance(field.default, bool | int | float | str | None)
            required = " (required)" if field.default is attrs.NOTHING else ""
            say(f"  {key}={field.default}" if plain else f"  {key}=VALUE{required}")
    say()
    say(f"The default pipeline: {', '.join(DEFAULT_PASSES)}")
