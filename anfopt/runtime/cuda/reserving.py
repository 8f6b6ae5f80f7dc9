"""Keeps what torch reserves of a GPU within a program's predicted memory.

Torch's allocator never joins the segments that it has taken of the device, so strips of many sizes
would each keep their own. A streamed call therefore starts with one segment, from which all are
cut: `housing` sees to that where it can, and `reserve` elsewhere.

Torch runs a convolution with the first of cuDNN's plans whose workspace it can allocate, however
large, and each thread remembers that plan. So convolutions are tried before the first call, and
one that takes too much is made to choose again with less to be had.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...analysis.bounds import worst_case
from ...analysis.filters import evened, strip_scratch, takes_channels_last
from ...analysis.memory import peaks
from ...analysis.reserve import SEGMENT, library_bytes
from ...analysis.scratch import scratch_bytes
from ...errors import BudgetError
from ...ir import AbstractTensor, CNode, FuncGraph, graph_of
from ...ops import Collective, ConvBase, Loop
from ...ops.loop import holds_loop
from ...support.sizes import format_size
from ...target import Target
from ..buffers import filters_last

_TRYING = threading.Lock()


class Convolution(NamedTuple):
    """All that cuDNN's choice of a plan depends on, beside torch's settings."""

    op: ConvBase
    x: AbstractTensor
    weight: AbstractTensor
    channels_last: bool
    predicted: int
    """The bytes of its result and its scratch."""

    def operands(self, place: torch.device) -> tuple[torch.Tensor, ...]:
        made = (torch.empty(t.sizes, dtype=t.dtype, device=place) for t in (self.x, self.weight))
        return tuple(filters_last(each) if self.channels_last else each for each in made)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.done: set[Hashable] = set()


_tried = _Thread()


class Prologue:
    """The first kernel of a root program on one GPU. `default` takes the unplaced nodes."""

    def __init__(self, graph: FuncGraph, name: str, default: str, channels_last: bool) -> None:
        self._place, self._prepared = torch.device(name), _Thread()
        self._library = library_bytes(graph.cnodes(), Target(name))
        self._nbytes = [0, 0]
        """The size of the segment without and with the caller's buffers for the outputs."""
        if holds_loop(graph) and not (name == default and can_house(graph, name)):
            with contextlib.suppress(BudgetError):  # a size has no bound, and so no prediction
                largest = worst_case(graph)
                found = (peaks(largest, Target(default), given) for given in (False, True))
                self._nbytes = [p[name].size - self._library if name in p else 0 for p in found]
        here = (node for node in graph.cnodes() if (node.device or default) == name)
        self._convolutions = {
            c: None for node in here for c in _convolutions(node, name, channels_last)
        }
        self._choose_plans()

    def __call__(self, given: Mapping[int, torch.Tensor]) -> None:
        self._choose_plans()
        reserve(self._nbytes[bool(given)], self._place, multiplies=bool(self._library))

    def _choose_plans(self) -> None:
        cudnn: Any = torch.backends.cudnn  # its settings are not in its type
        settings = self._place, cudnn.conv.fp32_precision, cudnn.deterministic
        if settings in self._prepared.done or not is_live():
            return
        new = [each for each in self._convolutions if (settings, each) not in _tried.done]
        with _TRYING, torch.autocast("cuda", enabled=False):
            for each in new:
                with contextlib.suppress(torch.OutOfMemoryError):  # the call may still find room
                    choose_plan(each, self._place)
                    _tried.done.add((settings, each))
                torch.cuda.empty_cache()
        self._prepared.done.add(settings)


def can_house(graph: FuncGraph, name: str) -> bool:
    """Other devices and ranks free buffers later than planned, and a CUDA graph keeps its own."""

    def suits(node: CNode) -> bool:
        op = node.callee
        is_replayed = isinstance(op, Loop) and op.kernels == "graph"
        return node.device in (None, name) and not (is_replayed or isinstance(op, Collective))

    return holds_loop(graph) and all(map(suits, graph.all_cnodes()))


def reserve(nbytes: int, place: torch.device, multiplies: bool) -> None:
    """Leave a free segment of this size in the allocator's cache, unless an earlier call has."""
    if nbytes > SEGMENT and is_live():
        reserved, active = cache_of(place)
        if reserved - active < nbytes / 2:
            with contextlib.suppress(torch.OutOfMemoryError):  # the prediction is a bound
                start_libraries(place, multiplies)
                torch.empty(nbytes, dtype=torch.uint8, device=place)


def cache_of(place: torch.device) -> tuple[int, int]:
    """The bytes that torch has reserved, and those of them that are in use."""
    stats = torch.cuda.memory_stats_as_nested_dict(place)
    return stats["reserved_bytes"]["all"]["current"], stats["active_bytes"]["all"]["current"]


def start_libraries(place: torch.device, multiplies: bool) -> None:
    """cuBLAS and cuBLASLt keep a workspace for each stream, which must not lie in the segment."""
    if multiplies:
        square = torch.empty(16, 16, device=place)
        torch.addmm(square[0], torch.mm(square, square), square)


def choose_plan(convolution: Convolution, place: torch.device) -> None:
    """Leave this thread with a plan that takes no more than is allowed, if cuDNN has one."""
    operands = convolution.operands(place)

    def taken() -> int:
        before = _allocated_so_far(place)
        convolution.op.lower(*operands)
        return _allocated_so_far(place) - before

    allowed = convolution.predicted + convolution.weight.nbytes + SEGMENT
    if taken() <= allowed or taken() <= allowed:  # `cudnn.benchmark` searches in the first
        return
    torch.cuda.empty_cache()
    with _limited(allowed + SEGMENT, place), contextlib.suppress(RuntimeError):  # "no engine"
        taken()
    if (least := taken()) > allowed + SEGMENT:
        warnings.warn(
            f"cuDNN takes {format_size(least)} to convolve {convolution.x}, where "
            f"{format_size(allowed)} are predicted: a budget may be passed by the difference",
            stacklevel=2,
        )


def is_live() -> bool:
    """Whether CUDA has started, and may be asked for memory."""
    return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()


def _allocated_so_far(place: torch.device) -> int:
    stats = torch.cuda.memory_stats_as_nested_dict(place)
    return int(stats["allocated_bytes"]["all"]["allocated"])


@contextlib.contextmanager
def _limited(nbytes: int, place: torch.device) -> Iterator[None]:
    """The allocator then refuses to reserve more than this beyond what it has."""
    cuda = torch.cuda
    before = cuda.get_per_process_memory_fraction(place)
    wanted = (cuda.memory_reserved(place) + nbytes) / cuda.mem_get_info(place)[1]
    cuda.set_per_process_memory_fraction(min(wanted, before), place)
    try:
        yield
    finally:
        cuda.set_per_process_memory_fraction(before, place)


def _convolutions(
    node: CNode, device: str, channels_last: bool, whole: bool = True
) -> Iterator[Convolution]:
    """That of the node, or those in its steps."""
    if isinstance(op := node.callee, ConvBase) and node.tensor.is_static and node.tensor.numel:
        x, weight = (arg.tensor for arg in node.args[:2])
        inner = (channels_last or not whole) and takes_channels_last(node, whole)
        if inner and not whole:
            op, scratch = evened(node)[0], strip_scratch(node, is_joined=True)
        else:
            scratch = scratch_bytes(node, Target(device))
        yield Convolution(op, x, weight, inner, node.tensor.nbytes + scratch)
    for body in filter(None, map(graph_of, node.args)):
        for each in body.cnodes():
            yield from _convolutions(each, device, channels_last, whole=False)
