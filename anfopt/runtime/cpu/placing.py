"""Joins native kernels into batches, and gives their results places in the loop's memory."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

from ...analysis.memory import own_bytes
from ...analysis.storage import Storage, allocates
from ...ir import AnfNode, CNode, FuncGraph, MakeTuple, TupleGetItem, graph_of
from ...ops import Collective
from ...ops.composite import Kernel
from ...target import CPU
from . import arena
from .fusing import Call
from .native.batch import Batch, on_heap
from .native.launch import Launch

LONGEST_BATCH = 24
"""Kernels. All of a batch's inputs and results are alive until it ends."""


def batched(
    calls: Mapping[CNode, Call | Launch], storage: Storage, is_step: bool
) -> tuple[dict[CNode, Call], int]:
    """The calls with their launches in batches, and the bytes that those need of the loop's block.

    Only a step whose calls run one after the other can have a block. Without one each launch stands
    alone, but the rows that it keeps still take the mappings that the loop's other steps have left.
    """
    lives = _lives(calls, storage) if is_step else {}
    has_block = is_step and all(map(_suits_block, calls))
    offsets, size = arena.lay_out(lives if has_block else {})
    runs = list(_runs(calls, LONGEST_BATCH if has_block else 1))
    last = {arg: i for i, run in enumerate(runs) for node in run for arg in _reads(calls[node])}
    made: dict[CNode, Call] = {}
    for number, run in enumerate(runs):
        if not isinstance(first := calls[run[0]], Launch):
            made[run[0]] = first
            continue
        launches: dict[AnfNode, Launch] = {n: c for n in run if isinstance(c := calls[n], Launch)}
        results = [node for node in run if node not in offsets or last.get(node, 0) > number]
        lasts = has_block or (is_step and run[0] not in lives and not _is_large(run[0]))
        batch = Batch(launches, results, offsets, arena.lasting if lasts else on_heap)
        if len(results) == 1:
            made[results[0]] = batch, batch.inputs
        else:
            whole = CNode(MakeTuple(), results)
            made[whole] = batch, batch.inputs
            made.update((n, (operator.itemgetter(i), [whole])) for i, n in enumerate(results))
    return made, size


def _suits_block(node: CNode) -> bool:
    """Whether a step with this call can keep its strips in the loop's block.

    A collective may use its operand after it has returned, and a graph may run a loop of its own in
    the block. The block stays resident beside torch's results, for which the prediction has room
    only while it counts strips twice.
    """
    op = node.callee
    calls = (isinstance(op, FuncGraph) and not Kernel.of(op)) or any(map(graph_of, node.args))
    return not (calls or _is_large(node) or isinstance(op, Collective))


def _is_large(node: CNode) -> bool:
    return own_bytes(node) >= CPU.cost.heap_limit


def _reads(call: Call | Launch) -> Sequence[AnfNode]:
    return [node for node, _ in call.sources] if isinstance(call, Launch) else call[1]


def _runs(calls: Mapping[CNode, Call | Launch], longest: int) -> Iterator[list[CNode]]:
    for native, group in itertools.groupby(calls, lambda node: isinstance(calls[node], Launch)):
        nodes, length = list(group), longest if native else 1
        yield from (nodes[i : i + length] for i in range(0, len(nodes), length))


def _lives(
    calls: Mapping[CNode, Call | Launch], storage: Storage
) -> dict[AnfNode, tuple[int, int, int]]:
    """For each launch whose result dies within the step: its call, the last that reads the result
    or something that may point into it, and its bytes."""
    ends: dict[AnfNode, int] = dict.fromkeys(storage.outputs, len(calls))
    lives: dict[AnfNode, tuple[int, int, int]] = {}
    for position, (node, call) in reversed(list(enumerate(calls.items()))):
        end, args = ends.get(node, position), _reads(call)
        if not isinstance(call, Launch):
            own = allocates(node) and not isinstance(node.callee, TupleGetItem)
            spent = storage.overwritten(node)
            shared = args if not own else () if spent is None else (node.args[spent],)
            ends.update((arg, max(end, ends.get(arg, 0))) for arg in shared)
        elif end < len(calls):
            lives[node] = position, end, call.nbytes
        ends.update((arg, max(position, ends.get(arg, 0))) for arg in args)
    return lives
