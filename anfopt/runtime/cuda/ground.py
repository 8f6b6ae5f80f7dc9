"""One segment of torch's allocator, and the means to have a tensor made at any address in it.

The allocator serves a request from the start of the smallest free range that holds it. So while
the other ranges are taken, what is asked for in turn lies side by side. Every buffer is torch's
own: if one misses its address, that costs memory, and never changes an answer.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...analysis.layout import UNIT, Spot, rounded
from ...analysis.ledger import SMALL
from ...analysis.reserve import SEGMENT

_MOST_MISSES = 12
"""A library's workspace may leave the rest of a small segment free, which is then taken first."""


class Span(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def address(storage: torch.UntypedStorage) -> int:
    return storage.data_ptr()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


class Ground:
    """The free segment of this size in the current stream's cache, for the length of one call.

    It must be told of every tensor that outlives a kernel.
    """

    def __init__(self, size: int, place: torch.device) -> None:
        self._place = place
        start = address(self._buffer(size).untyped_storage())
        self._whole = Span(start + UNIT, start + size)
        self._live: dict[Span, weakref.ref[torch.UntypedStorage]] = {}
        odd = start + size - 2 * UNIT + 512
        probes = [Span(start, odd), Span(odd, odd + UNIT)]
        found = [address(each.untyped_storage()) for each in list(map(self._at, probes))]
        self.is_sound = found == [start, odd]
        """Whether the allocator cuts the segment as it does under torch's default settings."""
        self._pin = self._at(Span(start, start + UNIT))  # against another thread's `empty_cache`

    def holds(self, tensor: torch.Tensor) -> bool:
        if tensor.device != self._place or tensor.layout != torch.strided:
            return False
        return self._whole.start <= address(tensor.untyped_storage()) < self._whole.end

    def note(self, value: Any) -> None:
        for tensor in filter(self.holds, tensors_in(value)):
            storage = tensor.untyped_storage()
            start, size = address(storage), storage.nbytes() + -storage.nbytes() % 512
            size = size if rounded(size) - size > SMALL else rounded(size)  # too little to part
            self._live[Span(start, start + size)] = weakref.ref(storage)

    def span(self, spot: Spot) -> Span:
        whole = self._whole
        start = whole.end - spot.depth - spot.size if spot.at_top else whole.start + spot.depth
        return Span(start, start + spot.size)

    def take(self, span: Span) -> torch.Tensor | None:
        """The bytes there, if they are free."""
        if not (found := self._around(span)):
            return None
        gap, others = found
        block = self._in_turn([Span(gap.start, span.start), span], others)[1]
        self.note(block)
        return block

    def fences(self, span: Span) -> list[Any]:
        """While these are held, a request of the span's size is served there, if it is free."""
        if not (found := self._around(span)):
            return []
        gap, others = found
        low = span.start - UNIT if span.start - gap.start > UNIT + SMALL else gap.start
        high = min(span.end + UNIT, gap.end)
        parts = [Span(gap.start, low), Span(low, span.start), span, Span(span.end, high)]
        return self._in_turn(parts, others)[1::2]

    def settled(self, value: Any, span: Span) -> Any:
        """A kernel's new result at its place, which a temporary or a like gap may have had."""
        if not isinstance(value, torch.Tensor) or not self.holds(value):
            return value
        storage = value.untyped_storage()
        is_new = all(storage is not known() for known in self._live.values())
        self.note(value)
        if not is_new or storage.nbytes() > span.size or (block := self.take(span)) is None:
            return value
        count = storage.nbytes() // value.itemsize
        moved = block.view(value.dtype)[:count].copy_(value.as_strided((count,), (1,), 0))
        return moved.as_strided(value.shape, value.stride(), value.storage_offset())

    def _around(self, span: Span) -> tuple[Span, list[Span]] | None:
        """The free range that holds the span, and the other free ranges."""
        self._live = {each: known for each, known in self._live.items() if known() is not None}
        borders = [self._whole.start, *(n for each in sorted(self._live) for n in each)]
        gaps = list(map(Span, borders[::2], [*borders[1::2], self._whole.end]))
        own = next((gap for gap in gaps if gap.start <= span.start and span.end <= gap.end), None)
        return own and (own, [gap for gap in gaps if gap != own and gap.size > SMALL])

    def _in_turn(self, spans: list[Span], others: list[Span]) -> list[torch.Tensor | None]:
        """Buffers for spans that follow one another from the start of a free range."""
        held = [self._buffer(gap.size) for gap in others]
        made = [self._at(span) if span.size > SMALL else None for span in spans]
        held.clear()
        return made

    def _at(self, span: Span) -> torch.Tensor:
        """The span is at the start of a free range. Smaller ones elsewhere are used up first."""
        tried = [self._buffer(span.size)]
        while address(tried[-1].untyped_storage()) != span.start and len(tried) < _MOST_MISSES:
            if span.size > SEGMENT or self.holds(tried[-1]):  # it is not as it was thought
                break
            tried.append(self._buffer(span.size))
        return tried[-1]

    def _buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._place)
