"""Predicts working memory and work from shapes alone."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    Parameter,
    TupleGetItem,
    callee_of,
    graph_of,
    remembered,
    weight_of,
)
from ..ops import Crop, Dequantize, Foreign, Load, Loop, Op, Permute, Reshape, Slice, Unfold
from ..ops.composite import Fusion
from ..ops.declaring import declared, is_declared
from ..ops.loop import holds_loop
from ..ops.onnx_local import localized
from ..target import CPU, Target
from .files import is_filed, loads_whole
from .filters import strip_scratch, takes_channels_last
from .ledger import Ledger
from .places import halo_places, output_places
from .reserve import SEGMENT, library_bytes, reserved
from .scratch import scratch_bytes
from .storage import Storage, is_constant, is_contiguous, is_parked, shared


def own_bytes(node: CNode) -> int:
    """The size of the buffer that a call may allocate for its result."""
    op = node.callee
    if isinstance(op, Slice | Crop | Permute | Unfold | Load) or not isinstance(op, Op | FuncGraph):
        return 0
    if isinstance(op, Reshape):
        before, after = ([n for n in t.tensor.dims if n != 1] for t in (node.args[0], node))
        return 0 if before == after else node.abstract.nbytes
    return node.abstract.nbytes


def dequantized_bytes(weight: CNode, *, is_tuned: bool) -> int:
    """The resident memory of a quantized weight's floats. The tuned runtime makes them once, as a
    weight. Unless ONNX Runtime does without, it has them in its arena and in its planned block."""
    return 0 if is_tuned else 2 * weight.abstract.nbytes


def reordered(storage: Storage, target: Target) -> list[CNode]:
    """The outputs that may lie channels-last, and are then copied to be returned contiguous.

    Left out are those from the heap, which are counted twice already, and a loop's results,
    whose strips are written to their places.
    """
    written = {place.whole for place in output_places(storage)} if target.writes_to_places else ()
    return [
        node
        for node in storage.outputs
        if target.is_tuned
        and node not in written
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
    moments = list(buffers.moments())
    is_copied_out = target.writes_to_places and holds_loop(graph)  # and counted for that
    if not (outputs_given or is_copied_out) and (copied := reordered(buffers.storage, target)):
        live = buffers.live[target.device]
        size = live + sum(node.abstract.nbytes for node in copied)
        moments.append(Moment(copied[0], target.device, size, live))
    sizes: dict[str, Iterator[int]] = {}
    for device in {moment.device for moment in moments}:
        own, on = [moment for moment in moments if moment.device == device], target.on(device)
        ledger = _ledger(buffers.storage, own) if on.writes_to_places else None
        taken = reserved(ledger, graph, outputs_given) if ledger else [each.size for each in own]
        kept = library_bytes(buffers.storage.order, on)
        sizes[device] = iter([size + kept for size in taken])
    for moment in moments:
        yield moment._replace(size=next(sizes[moment.device]))


def ledger_of(graph: FuncGraph, device: str) -> Ledger | None:
    """For a graph that runs on one GPU. None if it takes too little to be laid out."""
    buffers = _Buffers(graph, Target(device))
    return _ledger(buffers.storage, list(buffers.moments()))


def _ledger(storage: Storage, moments: list[Moment]) -> Ledger | None:
    if max((moment.size for moment in moments), default=0) <= SEGMENT:
        return None
    return Ledger(storage, [(each.node, each.size - each.held) for each in moments], own_bytes)


def may_be_away(node: AnfNode) -> bool:
    """Whether a tensor may lie on another device than the unplaced nodes that read it."""
    if isinstance(node, CNode):
        return is_parked(node) or node.device is not None or any(map(may_be_away, shared(node)))
    return isinstance(node, Parameter) and not weight_of(node)


def step_scratch(node: CNode, target: Target, is_joined: bool = False) -> int:
    """A node's scratch where it makes a strip. Its operand `is_joined` to halo rows, or may be."""
    if target.writes_to_places and takes_channels_last(node, False) and node.tensor.is_static:
        return strip_scratch(node, is_joined)
    return scratch_bytes(node, target)


def step_bytes(node: CNode, loop: Loop, target: Target) -> int:
    return step_peak(node, loop, target).size


def step_peak(node: CNode, loop: Loop, target: Target) -> Peak:
    """The most that any step of a loop takes, beside the loop's sources and results."""
    most = Peak(0, node)
    sources = node.args[loop.body_count :]
    away = [node.device or not target.is_tuned or may_be_away(source) for source in sources]
    for number, windows in {stage.body: stage.windows for stage in loop.stages}.items():
        body = graph_of(node.args[number])
        assert body is not None
        kept = len(body.parameters) - len(windows)
        size, inner = _body_peak(body, kept, target) or (0, node)
        if target.is_lean:  # `while_loop` holds the rows that its first and this step were given
            size += 2 * sum(rows.abstract.nbytes for rows in body.parameters[:kept])
        if target.has_own_memory and not holds_loop(body):
            # Windows may come from the host, and strips wait for their copy to it.
            pairs = zip(windows, body.parameters[kept:], strict=True)
            staged = sum(rows.abstract.nbytes for window, rows in pairs if away[window.source])
            size += 2 * staged + body.output.abstract.nbytes * bool(loop.host)
            if target.writes_to_places:  # the gap of one strip may just fail to hold the next
                size += max(map(own_bytes, body.cnodes()))
        if target.parks_on_disk and not holds_loop(body):  # windows are loaded, and are no views
            loaded = (rows.abstract.nbytes for rows in body.parameters[kept:])
            size += sum(map(target.cost.footprint, loaded))
        most = max(most, Peak(size, inner), key=lambda peak: peak.size)
    return most


@remembered
def _body_peak(body: FuncGraph, kept: int, target: Target) -> Peak | None:
    """Its first `kept` parameters are rows from the step before."""
    buffers = _Buffers(body, target, outputs_given=True, is_step=True)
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

    def __init__(
        self, graph: FuncGraph, target: Target, outputs_given: bool = False, is_step: bool = False
    ) -> None:
        self.storage, self.target, self.outputs_given = storage_of(graph), target, outputs_given
        self.held: dict[AnfNode, tuple[str, int]] = {}
        self.live = collections.Counter[str]()
        self.tuples: set[AnfNode] = set()
        self.is_step, self.streams = is_step, holds_loop(graph)

    @functools.cached_property
    def writers(self) -> set[CNode]:
        """The nodes that a GPU lets write to a place, and so not over an operand."""
        places = (halo_places if self.is_step else output_places)(self.storage)
        return {place.chain[0] for place in places}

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
            self._load(node, self.target.on(node.device))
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

    def _load(self, node: CNode, target: Target) -> None:
        """An operand that lies in a file is loaded for its first such reader, and stays."""
        has_files = self.outputs_given and (self.streams or not self.is_step)
        if has_files and target.parks_on_disk and loads_whole(node, self.storage):
            for arg in node.args:
                if is_filed(arg, self.storage) and not self.held.get(arg, ("", 0))[1]:
                    self.hold(arg, target.device, arg.abstract.nbytes)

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
        if isinstance(op, Dequantize) and is_constant(node) and not target.is_plain:
            self.hold(node, device, dequantized_bytes(node, is_tuned=target.is_tuned))
            return 0
        allocates = target.is_plain or (target.writes_to_places and node in self.writers)
        if not allocates and (index := self.storage.overwritten(node)) is not None:
            self.free(node.args[index])
        self.hold(node, device, footprint(own_bytes(node)))
        bodies = filter(None, map(graph_of, node.args))
        inner = max((_called_bytes(body, target) for body in bodies), default=0)
        fetched = 0 if isinstance(op, Slice) else self._fetched(node, device)
        scratch = (step_scratch if self.is_step else scratch_bytes)(node, target)
        return footprint(scratch) + inner + fetched

    def _loop(self, node: CNode, loop: Loop, target: Target) -> int:
        for source in self.storage.recycled(node).values() if target.is_tuned else ():
            self.free(node.args[loop.body_count + source])
        for item in self.storage.users[node]:
            index = item.callee.index if isinstance(item.callee, TupleGetItem) else None
            returned = index in self.storage.returned(node)
            if index in loop.host and target.parks_on_disk:
                continue
            if not (target.is_tuned and self.outputs_given and returned):
                home = target.on(CPU.device if index in loop.host else None)
                self.hold(item, home.device, target.stored(item.abstract.nbytes, returned))
        step = step_bytes(node, loop, target)
        # A stack of strips is reordered, and then the stages are joined.
        return max(step, 2 * node.abstract.nbytes) if target.stacks_strips else step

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
    # An opaque operator counts as its pieces will, or their work would all seem to be recomputed.
    if local := localized(node):
        op = local.callee
    elif isinstance(op, Foreign) and is_declared(op):
        with contextlib.suppress(Exception):  # the plugin's code; `apply_declarations` reports it
            op = declared(op, [arg.tensor for arg in node.args])
    return op.flops(inputs, node.abstract) if isinstance(op, Op) else 0


@remembered
def total_flops(graph: FuncGraph) -> int:
    """Floating-point operations of one call, every step of every loop included."""
    return sum(map(node_flops, graph.cnodes()))
