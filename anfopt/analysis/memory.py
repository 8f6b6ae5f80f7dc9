"""Predicts working memory and work from shapes alone."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    TupleGetItem,
    callee_of,
    graph_of,
    remembered,
)
from ..ops import Crop, Load, Loop, Op, Permute, Reshape, Slice
from ..ops.composite import Fusion
from ..ops.loop import holds_loop
from ..target import CPU, Target
from .scratch import scratch_bytes
from .storage import Storage, is_contiguous


def own_bytes(node: CNode) -> int:
    """The size of the buffer that a call may allocate for its result."""
    op = node.callee
    if isinstance(op, Slice | Crop | Permute | Load) or not isinstance(op, Op | FuncGraph):
        return 0
    if isinstance(op, Reshape):
        before, after = ([n for n in t.tensor.dims if n != 1] for t in (node.args[0], node))
        return 0 if before == after else node.abstract.nbytes
    return node.abstract.nbytes


def reordered(storage: Storage, target: Target) -> list[CNode]:
    """The outputs that may lie channels-last, and are then copied to be returned contiguous.

    Left out are those from the heap, which are counted twice already, and a loop's results,
    whose strips are written to their places.
    """
    return [
        node
        for node in storage.outputs
        if target.has_own_convolutions
        and isinstance(node, CNode)
        and isinstance(node.abstract, AbstractTensor)
        and not 0 < own_bytes(node) < target.cost.heap_limit
        and not (
            isinstance(node.callee, TupleGetItem) and isinstance(callee_of(node.args[0]), Loop)
        )
        and not is_contiguous(node)
    ]


class Moment(NamedTuple):
    """While `node` runs, `size` bytes are in use on its device; `held` of them by whole tensors."""

    node: CNode
    device: str
    size: int
    held: int


class Peak(NamedTuple):
    """The most working memory in use on a device, and the call that is running then."""

    size: int
    node: CNode


def peaks(graph: FuncGraph, target: Target, outputs_given: bool = False) -> dict[str, Peak]:
    """The peak of the `timeline` on each device that computes."""
    return _highest(timeline(graph, target, outputs_given))


def peak_memory(graph: FuncGraph, target: Target = CPU) -> int:
    """Working memory in bytes on the fullest device."""
    return max((peak.size for peak in peaks(graph, target).values()), default=0)


def timeline(graph: FuncGraph, target: Target, outputs_given: bool = False) -> Iterator[Moment]:
    """The memory at each node. With `outputs_given`, loops write the graph's outputs into memory
    that the caller provides."""
    buffers = _Buffers(graph, target, outputs_given)
    yield from buffers.moments()
    if not outputs_given and (copied := reordered(buffers.storage, target)):
        live = buffers.live[target.device]
        yield Moment(copied[0], target.device, live + sum(n.abstract.nbytes for n in copied), live)


def step_bytes(node: CNode, loop: Loop, target: Target) -> int:
    return step_peak(node, loop, target).size


def step_peak(node: CNode, loop: Loop, target: Target) -> Peak:
    """The most that any step of a loop takes, beside the loop's sources and results."""
    most = Peak(0, node)
    for number, windows in {stage.body: len(stage.windows) for stage in loop.stages}.items():
        body = graph_of(node.args[number])
        assert body is not None
        kept = len(body.parameters) - windows
        size, inner = _body_peak(body, kept, target) or (0, node)
        if target.has_own_memory and not holds_loop(body):
            # Windows may come from the host, and strips wait for their copy to it.
            staged = sum(p.abstract.nbytes for p in body.parameters[kept:])
            size += 2 * staged + body.output.abstract.nbytes * bool(loop.host)
        most = max(most, Peak(size, inner), key=lambda peak: peak.size)
    return most


@remembered
def _body_peak(body: FuncGraph, kept: int, target: Target) -> Peak | None:
    """Its first `kept` parameters are rows from the step before."""
    buffers = _Buffers(body, target, outputs_given=True)
    for rows in body.parameters[:kept]:
        buffers.hold(rows, target.device, target.cost.footprint(rows.abstract.nbytes))
    return _highest(buffers.moments()).get(target.device)


@remembered
def storage_of(graph: FuncGraph) -> Storage:
    return Storage(graph)


def _highest(moments: Iterable[Moment]) -> dict[str, Peak]:
    found: dict[str, Peak] = {}
    for node, device, size, _ in moments:
        if device not in found or size > found[device].size:
            found[device] = Peak(size, node)
    return found


def _called_bytes(graph: FuncGraph, target: Target) -> int:
    """A graph that another calls returns its outputs in any layout, so none is copied."""
    return max((moment.size for moment in _Buffers(graph, target).moments()), default=0)


class _Buffers:
    """Follows the buffers of one graph as the target's runtime allocates and frees them."""

    def __init__(self, graph: FuncGraph, target: Target, outputs_given: bool = False) -> None:
        self.storage, self.target, self.outputs_given = storage_of(graph), target, outputs_given
        self.held: dict[AnfNode, tuple[str, int]] = {}
        self.live = collections.Counter[str]()
        self.tuples: set[AnfNode] = set()

    def hold(self, node: AnfNode, device: str, size: int) -> None:
        self.held[node] = device, size
        self.live[device] += size

    def free(self, node: AnfNode) -> None:
        device, size = self.held.pop(node, ("", 0))
        self.live[device] -= size

    def moments(self) -> Iterator[Moment]:
        storage, done = self.storage, set[CNode]()
        dying: dict[CNode, list[AnfNode]] = collections.defaultdict(list)
        for root, last in storage.last.items():
            dying[last].append(root)
        for node in storage.order:
            if isinstance(node.callee, Op | FuncGraph):
                target = self.target.on(node.device)
                extra = self._run(node, target)
                live = self.live[target.device]
                yield Moment(node, target.device, live + extra, live)
            done.add(node)
            for root in dying.get(node, ()):
                # A tuple holds all of its items until its last use; then each lives on alone.
                for item in storage.users[root] if root in self.tuples else ():
                    if isinstance(item.callee, TupleGetItem) and storage.last[item] not in done:
                        home = self.target.on(self.held[root][0])
                        self.hold(item, home.device, home.cost.footprint(item.abstract.nbytes))
                self.free(root)

    def _run(self, node: CNode, target: Target) -> int:
        """Hold the node's result. Returns the bytes that it takes beside that while it runs."""
        op, device, footprint = node.callee, target.device, target.cost.footprint
        if isinstance(op, Loop):
            return self._loop(node, op, target)
        if fusion := Fusion.of(op):
            return self._composite(node, fusion, target) + self._fetched(node, device)
        if isinstance(op, FuncGraph):
            self.hold(node, device, node.abstract.nbytes)
            return max(0, _called_bytes(op, target) - node.abstract.nbytes)
        if not target.is_plain and (index := self.storage.overwritten(node)) is not None:
            self.free(node.args[index])
        self.hold(node, device, footprint(own_bytes(node)))
        bodies = filter(None, map(graph_of, node.args))
        inner = max((_called_bytes(body, target) for body in bodies), default=0)
        fetched = 0 if isinstance(op, Slice) else self._fetched(node, device)
        return footprint(scratch_bytes(node, target)) + inner + fetched

    def _loop(self, node: CNode, loop: Loop, target: Target) -> int:
        for source in self.storage.recycled(node).values() if target.is_tuned else ():
            self.free(node.args[loop.body_count + source])
        for item in self.storage.users[node]:
            index = item.callee.index if isinstance(item.callee, TupleGetItem) else None
            returned = index in self.storage.returned(node)
            if not (target.is_tuned and self.outputs_given and returned):
                home = target.on(CPU.device if index in loop.host else None)
                self.hold(item, home.device, target.stored(item.abstract.nbytes, returned))
        step = step_bytes(node, loop, target)
        # Plain torch stacks the strips, reorders the stack, and then joins the stages.
        return max(step, 2 * node.abstract.nbytes) if target.is_plain else step

    def _composite(self, node: CNode, fusion: Fusion, target: Target) -> int:
        size = sum(target.cost.footprint(output.abstract.nbytes) for output in fusion.outputs)
        self.hold(node, target.device, size)
        if fusion.is_tuple:
            self.tuples.add(node)
        if not target.is_tuned:  # its operators run one by one
            return _called_bytes(fusion.graph, target) - size
        return target.cost.footprint(fusion.block_bytes) if target.fuses_in_blocks else 0

    def _fetched(self, node: CNode, device: str) -> int:
        """The bytes of the operands that are copied from other devices."""
        away = (arg for arg in node.args if arg in self.held and self.held[arg][0] != device)
        return sum(arg.abstract.nbytes for arg in away)


def node_flops(node: CNode) -> int:
    op = node.callee
    if isinstance(op, Loop):
        bodies = [graph_of(arg) for arg in node.args[: op.body_count]]
        each = [total_flops(body) if body else 0 for body in bodies]
        return sum(stage.count * each[stage.body] for stage in op.stages)
    if isinstance(op, FuncGraph):
        return total_flops(op)
    inputs = [arg.abstract for arg in node.args]
    return op.flops(inputs, node.abstract) if isinstance(op, Op) else 0


@remembered
def total_flops(graph: FuncGraph) -> int:
    """Floating-point operations of one call, every step of every loop included."""
    return sum(map(node_flops, graph.cnodes()))
