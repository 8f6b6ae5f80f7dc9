"""Joins native kernels into batches, and gives their results places in the loop's memory."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

from ...analysis.memory import own_bytes
from ...analysis.scratch import scratch_bytes
from ...analysis.storage import Storage, allocates
from ...ir import AnfNode, CNode, FuncGraph, MakeTuple, TupleGetItem, graph_of
from ...ops import Collective, Loop, composite
from ...target import CPU
from ..assembler import GIVEN
from ..device import Device, Kernel, Outlet, Scope
from . import arena, heap
from .arena import Life
from .native.batch import Batch, on_heap
from .native.launch import Launch
from .views import has_inner_channels

LONGEST_BATCH = 96
"""Kernels. All of a batch's inputs and results are alive until it ends, but Python comes back from
each batch to cold caches, which costs a few hundred microseconds."""

_MUCH = 8 << 20
"""The bytes that a step's kernel may take of the heap without a look at the loop's bound."""

Picked = Mapping[CNode, Kernel | Launch]


def is_in_turn(devices: Set[Device], cpu: Device, scope: Scope) -> bool:
    """Whether a graph on these devices is a step whose kernels run one after the other."""
    return scope.role == "step" and {scope.device, *devices} == {cpu}


def has_pool(nodes: Iterable[CNode], scope: Scope) -> bool:
    """Whether the results of native kernels take the pages that a graph's loops leave."""
    return scope.role == "root" and any(isinstance(node.callee, Loop) for node in nodes)


def placed(picked: Picked, cpu: Device, scope: Scope) -> tuple[dict[CNode, Kernel], int]:
    """The kernels with their launches in batches, and the bytes that those need of a block.

    Only a step that `is_in_turn` can have a block. Without one each launch stands alone, but the
    rows that it keeps still take the mappings that other steps have left.
    """
    in_turn = is_in_turn({k.device for k in picked.values() if isinstance(k, Kernel)}, cpu, scope)
    lives, ends = _lives(picked, scope.storage) if in_turn else ({}, {})
    outlets = _outlets(picked, ends, scope.storage) if in_turn else {}
    has_block = in_turn and all(map(suits_block, picked))
    offsets, size = arena.lay_out(lives if has_block else {})
    runs = list(_runs(picked, LONGEST_BATCH if has_block else 1))
    hidden = offsets.keys() - _read_by_another_run(picked, runs)
    is_pooled = has_pool(picked, scope)
    allocate = arena.whole if is_pooled else on_heap
    kernels: dict[CNode, Kernel] = {}
    for run in runs:
        if isinstance(kernel := picked[first := run[0]], Kernel):
            kernels[first] = kernel
            continue
        launches: dict[AnfNode, Launch] = {n: k for n in run if isinstance(k := picked[n], Launch)}
        results = [node for node in run if node not in hidden]
        lasts = has_block or (in_turn and first not in lives and not _is_large(first))
        own = {node: outlet for node, outlet in outlets.items() if node in launches}
        batch = Batch(launches, results, offsets, arena.lasting if lasts else allocate, own)
        kernels |= _unpacked(batch, results, cpu)
    if scope.role != "root":
        mapped = {node for node, each in picked.items() if has_block and isinstance(each, Launch)}
        kernels = dict(_with_checks(kernels, mapped, cpu))
    if any(isinstance(node.callee, Loop | FuncGraph) for node in picked) and scope.role != "step":
        pooled = {n for n, each in picked.items() if is_pooled and isinstance(each, Launch)}
        kernels = dict(_with_releases(kernels, pooled, cpu))
    return kernels, size


def suits_block(node: CNode) -> bool:
    """Whether a step with this node can keep its strips in the loop's block.

    A collective may use its operand after it has returned, and a graph may run a loop of its own in
    the block. The block stays resident beside torch's results, for which the prediction has room
    only while it counts strips twice.
    """
    return not (_is_call(node) or _is_large(node) or isinstance(node.callee, Loop | Collective))


def _is_call(node: CNode) -> bool:
    """Whether it runs a graph, other than as a loop or a fused kernel."""
    if isinstance(op := node.callee, FuncGraph):
        return not composite.Fusion.of(op)
    return not isinstance(op, Loop) and any(map(graph_of, node.args))


def _is_large(node: CNode) -> bool:
    return own_bytes(node) >= CPU.cost.heap_limit


def _runs(picked: Picked, longest: int) -> Iterator[list[CNode]]:
    """The nodes in order: up to `longest` adjacent launches together, and each other one alone."""
    for native, group in itertools.groupby(picked, lambda node: isinstance(picked[node], Launch)):
        nodes, length = list(group), longest if native else 1
        yield from (nodes[i : i + length] for i in range(0, len(nodes), length))


def _read_by_another_run(picked: Picked, runs: Sequence[list[CNode]]) -> set[AnfNode]:
    return {arg for run in runs for node in run for arg in picked[node].operands if arg not in run}


def _unpacked(batch: Batch, results: Sequence[CNode], cpu: Device) -> dict[CNode, Kernel]:
    """A kernel for each result. Several are taken from a tuple, which gets a node of its own."""
    whole = results[0] if len(results) == 1 else CNode(MakeTuple(), results)
    items = {node: Kernel(operator.itemgetter(i), [whole], cpu) for i, node in enumerate(results)}
    operands = [GIVEN, *batch.inputs] if batch.outlets else batch.inputs
    return {whole: Kernel(batch, operands, cpu)} | (items if len(results) > 1 else {})


def _with_checks(
    kernels: Mapping[CNode, Kernel], mapped: Set[CNode], cpu: Device
) -> Iterator[tuple[CNode, Kernel]]:
    """Look at the heap whenever the results that are not `mapped` may have grown it enough, and
    before a kernel that takes much of it: the pages that earlier loops left may be in its way."""
    unchecked = 0
    for node, kernel in kernels.items():
        taken = 0 if node in mapped else _heap_bytes(node, kernel)
        if taken >= _MUCH and kernel.device == cpu:
            yield _chore(functools.partial(arena.make_room, taken), cpu)
        yield node, kernel
        unchecked += 0 if node in mapped else own_bytes(node)
        if unchecked >= heap.CHECK_EVERY and kernel.device == cpu:
            yield _chore(arena.check, cpu)
            unchecked = 0


def _with_releases(
    kernels: Mapping[CNode, Kernel], pooled: Set[CNode], cpu: Device
) -> Iterator[tuple[CNode, Kernel]]:
    """The pool's spare pages are given back before kernels that are not `pooled` take much of the
    heap."""
    taken = 0
    for node, kernel in kernels.items():
        taken += 0 if node in pooled else _heap_bytes(node, kernel)
        if taken >= heap.CHECK_EVERY:
            yield _chore(functools.partial(arena.release, taken), cpu)
            taken = 0
        yield node, kernel


def _chore(run: Callable[[], None], cpu: Device) -> tuple[CNode, Kernel]:
    """A kernel that reads and makes no value, with a node of its own."""
    return CNode(MakeTuple(), []), Kernel(run, (), cpu)


def _heap_bytes(node: CNode, kernel: Kernel) -> int:
    """What a kernel may take for its result and its scratch, or for copies of what it reads.

    A call of another graph may take any amount.
    """
    if _is_call(node):
        return sys.maxsize
    if isinstance(node.callee, Loop) or not own_bytes(node):
        return 0
    read = sum(each.abstract.nbytes for each in kernel.operands)
    return own_bytes(node) + max(read, scratch_bytes(node))


def _outlets(
    picked: Picked, ends: Mapping[AnfNode, int], storage: Storage
) -> dict[AnfNode, tuple[int, Outlet]]:
    """For each launch that makes just an output of the step, the number of that."""
    outlets: dict[AnfNode, tuple[int, Outlet]] = {}
    for position, (node, launch) in enumerate(picked.items()):
        if isinstance(launch, Launch) and node in storage.outputs and not launch.result.crops:
            inner_channels = has_inner_channels(node.tensor.sizes, launch.result.strides)
            arguments = enumerate(storage.parameters)
            rereads = {index for index, x in arguments if ends.get(x, -1) >= position}
            outlets[node] = storage.outputs[node], Outlet(inner_channels, rereads)
    return outlets


def _lives(picked: Picked, storage: Storage) -> tuple[dict[AnfNode, Life], dict[AnfNode, int]]:
    """For each launch whose result dies within the step; and for any value, the last kernel that
    reads it. A view keeps what it points into alive."""
    beyond = len(picked)
    ends: dict[AnfNode, int] = dict.fromkeys(storage.outputs, beyond)
    lives: dict[AnfNode, Life] = {}
    for position, (node, kernel) in reversed(list(enumerate(picked.items()))):
        end = ends.get(node, position)
        if isinstance(kernel, Launch) and end < beyond:
            lives[node] = Life(position, end, kernel.result.nbytes, kernel.pitch)
        viewed = () if isinstance(kernel, Launch) else _viewed(node, kernel, storage)
        for arg in (*kernel.operands, *viewed):
            ends[arg] = max(ends.get(arg, 0), end if arg in viewed else position)
    return lives, ends


def _viewed(node: CNode, kernel: Kernel, storage: Storage) -> Sequence[AnfNode]:
    """The values that the result of one of torch's kernels may point into."""
    if not allocates(node) or isinstance(node.callee, TupleGetItem):
        return kernel.operands
    index = storage.overwritten(node)
    return () if index is None else (node.args[index],)
