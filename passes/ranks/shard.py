"""The pass that keeps one rank's part of a placed graph, and each rank's predicted needs."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Sequence

import attrs

from anfopt.analysis.memory import Peak, peaks, total_flops
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    as_tensor,
    items_of,
    to_text,
)
from anfopt.ops import AllGather, CollectiveReduce, Send
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.report.model import RankSummary
from anfopt.target.devices import rank_of

from .localize import Localized, localize


@register_pass
@attrs.frozen
class ShardRanks(Pass):
    """On several ranks: keep this rank's nodes, and exchange what they need with the others."""

    name = "shard_ranks"

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        graph, ranks = manager.root, context.ranks
        if ranks is None or "pieces" in graph.attrs:
            return False
        for node in (node for called in graph.graphs()[:-1] for node in called.cnodes()):
            if rank_of(node.device) is not None:
                node.device = None
                self.note(context, node.name, "refused", "a subgraph runs whole on each rank")
        local = localize(graph, ranks)
        context.report.ranks = [
            RankSummary(total_flops(each), peak.size, _sent(graph, local, number, context))
            for number, (each, peak) in enumerate(
                zip(local.graphs, rank_peaks(graph, local, context), strict=True)
            )
        ]
        graph.attrs.pop("signature", None)
        graph.attrs["plan"] = hashlib.sha256(
            f"{ranks.gather}\n{to_text(graph)}".encode()
        ).hexdigest()
        graph.attrs["pieces"] = [[list(piece) for piece in found] for found in local.pieces]
        manager.set_edge(graph.return_node, 1, local.graphs[ranks.own].output)
        return True


def rank_peaks(graph: FuncGraph, local: Localized, context: PassContext) -> list[Peak]:
    """A rank that collects an output holds it throughout, and streams its own pieces into it."""
    assert context.ranks is not None
    split = [size for size, _ in _output_bytes(graph, local)]
    unsplit = [
        output.nbytes
        for output, pieces in zip(items_of(graph.output.abstract), local.pieces, strict=True)
        if not pieces and isinstance(output, AbstractTensor) and output.is_static
    ]
    collected = 0 if context.mapped_outputs else sum(split) + sum(unsplit)
    highest = []
    for number, each in enumerate(local.graphs):
        collects = context.ranks.collects(number) and (context.mapped_outputs or bool(split))
        found = peaks(each, context.target, outputs_given=collects or bool(context.target.files))
        size, node = found.get(context.device, (0, each.return_node))
        highest.append(Peak(size + collected * collects, node))
    return highest


def _output_bytes(
    graph: FuncGraph, local: Localized, chunks: Sequence[object] = ()
) -> list[tuple[int, int]]:
    """The size and the rank of each piece of an output, unless the ranks write its `chunks`."""
    outputs = zip(items_of(graph.output.abstract), local.pieces, strict=True)
    return [
        (as_tensor(output).dtype.itemsize * math.prod(piece.sizes), piece.rank)
        for (output, pieces), written in itertools.zip_longest(outputs, chunks)
        if not written
        for piece in pieces
    ]


def _sent(graph: FuncGraph, local: Localized, number: int, context: PassContext) -> int:
    """The bytes of tensors that the rank hands to others in one call."""
    ranks = context.ranks
    assert ranks is not None
    readers = sum(ranks.collects(other) for other in range(ranks.count) if other != number)
    pieces = _output_bytes(
        graph, local, context.target.files.chunks if context.target.files else ()
    )
    outputs = sum(size for size, owner in pieces if owner == number)
    return outputs * readers + sum(_payload(n, number) for n in local.graphs[number].cnodes())


def _payload(node: CNode, number: int) -> int:
    match op := node.callee:
        case Send():
            return node.args[0].abstract.nbytes
        case AllGather():
            return node.args[0].abstract.nbytes * (len(op.group.ranks) - 1)
        case CollectiveReduce() if op.root_id != number:
            return node.args[0].abstract.nbytes
    return 0
