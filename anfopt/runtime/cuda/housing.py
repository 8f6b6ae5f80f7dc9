"""Runs a streamed program within one segment of a GPU's memory, with each whole tensor in its
planned place.

Torch caches memory by stream. A call therefore computes on a stream of its own, so that no tensor
of the caller's gets into the segment between two calls, and leaves its outputs with the caller's.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...analysis.bounds import is_fixed, worst_case
from ...analysis.layout import Spot
from ...analysis.ledger import SMALL, items_of, streamed_outputs
from ...analysis.memory import ledger_of, storage_of
from ...analysis.reserve import library_bytes, streamed_layout
from ...errors import BudgetError
from ...ir import AnfNode, CNode, FuncGraph, Parameter
from ...ops import Loop
from ...target import Target
from ..lazy import loaded
from ..program import Program
from . import reserving
from .ground import Ground, tensors_in


class _Yard:
    """A stream, and the size of the free segment that its cache may have."""

    def __init__(self, place: torch.device) -> None:
        self.place, self.stream, self.size = place, torch.cuda.Stream(place), 0
        self._thread = threading.local()
        self.is_sound = torch.cuda.get_allocator_backend() == "native"

    def ground(self, size: int, multiplies: bool) -> Ground | None:
        """None if the allocator has been set to work otherwise, or has no such room."""
        with contextlib.suppress(torch.OutOfMemoryError):  # the size is a bound
            if self.is_sound and (ground := self._ground(size, multiplies)).is_sound:
                return ground
            if self.is_sound:
                self.is_sound = False
                del ground
                torch.cuda.empty_cache()
        return None

    def _ground(self, size: int, multiplies: bool) -> Ground:
        if multiplies and not hasattr(self._thread, "multiplies"):  # each has its own workspace
            self.size, self._thread.multiplies = 0, True
        if size > self.size:  # or the smaller segment would stay beside the new one
            torch.cuda.empty_cache()
            reserving.start_libraries(self.place, multiplies)
        before = reserving.cache_of(self.place)[0]
        torch.empty(size, dtype=torch.uint8, device=self.place)
        if reserving.cache_of(self.place)[0] > before or size > self.size:
            self.size = size
        return Ground(self.size, self.place)


_idle: collections.defaultdict[torch.device, list[_Yard]] = collections.defaultdict(list)
"""A call has a yard to itself, so calls that overlap each take one."""


class _Ready(threading.local):
    """The memory, if any, for each large result of the loop that is about to start, in order."""

    blocks: Sequence[torch.Tensor | None] = ()


_ready = _Ready()


def ready_buffer(nbytes: int) -> torch.Tensor | None:
    if not _ready.blocks or nbytes <= SMALL:
        return None
    first, *_ready.blocks = _ready.blocks
    return None if first is None else first[:nbytes]


class Places(NamedTuple):
    """The size of the segment, and where values lie: in it, or in the output of this number."""

    size: int
    spots: Mapping[AnfNode, Spot]
    lent: Mapping[AnfNode, int]


def housed(program: Program, graph: FuncGraph, name: str) -> Program:
    try:
        largest = worst_case(graph) if reserving.can_house(graph, name) else None
    except BudgetError:  # a size has no bound, and so no prediction
        return program
    if largest is None or (ledger := ledger_of(largest, name)) is None:
        return program
    own = dict[AnfNode, AnfNode](zip(largest.cnodes(), graph.cnodes(), strict=False))

    def places(outputs_given: bool) -> Places:
        layout, lent = streamed_layout(ledger, outputs_given or largest is not graph)
        spots = {own[n]: spot for block, spot in layout.spots.items() for n in block.nodes}
        return Places(max(layout.needs), spots, {b.nodes[0]: place for b, place in lent.items()})

    return Housed(program, graph, name, functools.cache(places))


class Housed(Program):
    """Its first instruction is the device's prologue. `places` takes whether the caller gives the
    memory for an output."""

    def __init__(
        self, program: Program, graph: FuncGraph, name: str, places: Callable[[bool], Places]
    ) -> None:
        super().__init__(program.slots, program.instructions, program.output)
        self._place, self._places, storage = torch.device(name), places, storage_of(graph)
        self._multiplies = bool(library_bytes(graph.cnodes(), Target(name)))
        self._outputs = {place: node.tensor for node, place in streamed_outputs(storage).items()}
        self._moved = [e.reads[0] for e in self.instructions if isinstance(e.node, Parameter)]
        """The inputs that are read whole."""
        self._results: dict[AnfNode | None, list[CNode | None]] = {}
        """The large ones that each loop allocates on the device, in order. Some may be unread."""
        for node in storage.order:
            if isinstance(loop := node.callee, Loop) and is_fixed(node.abstract):
                items, given = dict(items_of(node, storage)), storage.returned(node)
                others = {*loop.host, *storage.recycled(node), *given}
                large = (i for i, like in enumerate(loop.results) if like.nbytes > SMALL)
                self._results[node] = [items.get(i) for i in large if i not in others]

    def run(self, args: list[Any], given: Mapping[int, torch.Tensor] | None = None) -> Any:
        if not reserving.is_live():
            return super().run(args, given)
        self.instructions[0].function(given)  # cuDNN's plans are tried with the cache empty
        for index in self._moved:
            if isinstance(whole := loaded(args[index]), torch.Tensor):
                args[index] = whole.to(self._place)
        inputs = args.copy()  # the caller's stream must not have their memory back too early
        buffers: Any = {} if given is None else copy.copy(given)
        places = self._places(any(index in buffers for index in self._outputs))
        for index, like in self._outputs.items():
            if index not in buffers:
                buffers[index] = torch.empty(like.sizes, dtype=like.dtype, device=self._place)
        with _leased(self._place) as yard:
            caller = torch.cuda.current_stream(self._place)
            yard.stream.wait_stream(caller)
            try:
                with torch.cuda.device(self._place), torch.cuda.stream(yard.stream):
                    ground = yard.ground(places.size, self._multiplies)
                    result = self._run_on(ground, places, args, buffers)
            finally:
                _ready.blocks = ()
                caller.wait_stream(yard.stream)
                inputs.clear()
            outputs = list(result) if isinstance(result, tuple) else [result]
            for index, output in enumerate(outputs):
                if ground and isinstance(output, torch.Tensor) and ground.holds(output):
                    outputs[index] = _copied(output, buffers.get(index))
            for output in tensors_in(outputs):
                if output.device == self._place:  # a small one is the yard's
                    output.record_stream(caller)
            yard.stream.wait_stream(caller)  # for those copies, before another caller's call
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _run_on(self, ground: Ground | None, places: Places, args: list[Any], given: Any) -> Any:
        if ground is None:
            return super().run(args, given)
        slots = self.slots.copy()
        slots[: len(args) + 1] = *args, given
        args.clear()
        for function, reads, writes, frees, _, _, node in self.instructions[1:]:
            if node in self._results:
                _ready.blocks = [
                    _block(each, ground, places, given) for each in self._results[node]
                ]
            spot = places.spots.get(node) if node else None
            span = spot and ground.span(spot)
            fences = ground.fences(span) if span else []
            slots[writes] = function(*[slots[slot] for slot in reads])
            fences.clear()
            if span:
                slots[writes] = ground.settled(slots[writes], span)
            ground.note(slots[writes])
            for slot in frees:
                slots[slot] = None
        return slots[self.output]


def _block(
    node: CNode | None, ground: Ground, places: Places, outputs: Mapping[int, torch.Tensor]
) -> torch.Tensor | None:
    if node is None:
        return None
    if node in places.lent:
        return outputs[places.lent[node]].view(-1).view(torch.uint8)
    return ground.take(ground.span(places.spots[node])) if node in places.spots else None


@contextlib.contextmanager
def _leased(place: torch.device) -> Iterator[_Yard]:
    try:
        yard = _idle[place].pop()
    except IndexError:
        yard = _Yard(place)
    try:
        yield yard
    finally:
        _idle[place].append(yard)


def _copied(output: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    if buffer is None:
        return output.clone(memory_format=torch.contiguous_format)
    return buffer.copy_(output)
