"""From sources to sinks on several ranks: each reads its own windows and writes its own chunks."""

from __future__ import annotations

import math
import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from ..data import Box, Sink, Source, format_of
from ..data.base import extents, failing, shifted
from ..data.blocks import has_chunks
from ..data.staging import Stage
from ..ir import AbstractTensor, as_tensor
from ..ir.fingerprint import fingerprint
from ..ops import Receive, Send, nccl
from ..ops.groups import world
from ..passbase import Ranks
from ..pipeline.sized import Planned
from ..pipeline.sizes import Sizes
from ..pipeline.streaming import Ready, Streamer, in_memory, scratch_for
from ..pipeline.transfer import LEAST_ROOM, Progress, Transfer, parts
from ..runtime.cpu import heap
from ..runtime.devices import HOST
from ..runtime.lazy import loaded
from ..target import Target
from ..target.files import Files
from .agreement import agreeing, exchange
from .budget import common_budget
from .inference import box_in, plan_rank
from .inputs import SAMPLES, same_inputs

_MESSAGE = 1 << 17
"""The elements of a gathered output that travel at once."""


class _Piece(NamedTuple):
    rank: int
    start: Sequence[int]
    sizes: Sequence[int]

    @property
    def box(self) -> Box:
        return tuple(slice(a, a + n) for a, n in zip(self.start, self.sizes, strict=True))


def shared_sink(
    target: Any, create: Callable[[], Sink], join: Callable[[], Sink], undo: ExitStack
) -> Sink | None:
    """The first rank creates it, and the others join it if all can. Those that get None send their
    rows to the first. `undo` aborts it."""
    is_first, sink = world()[0] == 0, None
    format = format_of(target) if isinstance(target, str | os.PathLike) else None
    folder = format and format.joinable and Stage.path_for(Path(target).expanduser()).parent
    token = secrets.token_hex(16)
    with agreeing():
        if is_first:
            undo.callback((sink := create()).abort)
            if folder:
                with failing(f"cannot write {target}"):
                    (folder / token).touch()
    first = exchange({"token": token, "host": socket.gethostname()})[0]
    # Hosts may have disks of their own; and over a network they must not share a file's pages.
    sees = format and folder and os.path.exists(folder / first["token"])
    may = format and sees and (format.name == "Zarr" or first["host"] == socket.gethostname())
    joins = all(record["may"] for record in exchange({"may": bool(may)}))
    with agreeing():
        if joins and not is_first:
            undo.callback((sink := join()).abort)
    return sink


class RankStreamer(Streamer):
    """All ranks call `run` together, each with sources of its own for the same data.

    A sink that every rank has is written by all, in chunks that none shares. One that only the
    first has is gathered, a piece at a time. The first rank gets the outputs that have no sink.
    """

    def run(
        self, inputs: Sequence[Any], sinks: Mapping[int, Sink], progress: Progress | None = None
    ) -> list[Any]:
        own = world()[0]
        with agreeing() as facts:
            facts["a different model"] = fingerprint(self._sized.graph)
            facts["inputs of different shapes"] = repr(self._sizes(inputs))
            facts["a different kind of budget"] = str(self._is_automatic)
            scratch, outputs = scratch_for(sinks), self.outputs(inputs)
            files = self._files(inputs, sinks, scratch)
            if own:
                files = attrs.evolve(files, held=self._held(inputs, sinks))
        files = _common(files)
        same_inputs(self._sized.graph, lambda: [*map(_sampled, inputs)])
        if self._is_automatic:
            budget = common_budget(self._sized.fixed(self._sizes(inputs)), self._target.device)
            self._orders = attrs.evolve(self._orders, max_memory=budget)
            self._is_automatic = False
        with agreeing() as facts:
            ready = self._ready(inputs, sinks, files)
            facts["settings that give a different plan"] = ready.graph.attrs["plan"]
        returned = {} if own else in_memory(outputs, sinks)
        buffers = {place: HOST.allocate(like) for place, like in returned.items()}
        count = len(inputs) + len(outputs)
        try:
            with self._transfer(ready, files, count, scratch, progress) as transfer:
                return self._run(ready, transfer, files, inputs, sinks, buffers)
        except BaseException:
            nccl.abort()
            raise

    def _planned(self, sizes: Sizes, target: Target) -> Planned:
        own, count = world()
        strategy, budget = self._orders.strategy, self._orders.max_memory
        fixed, ranks = self._sized.fixed(sizes), Ranks(count, own)
        return Planned(
            *plan_rank(fixed, ranks, strategy, budget, target.device, True, target.files)
        )

    def _run(
        self,
        ready: Ready,
        transfer: Transfer,
        files: Files,
        inputs: Sequence[Any],
        sinks: Mapping[int, Sink],
        buffers: Mapping[int, torch.Tensor],
    ) -> list[Any]:
        """The rank's graph returns its own pieces of each output or, where there are none, all."""
        (own, count), outputs = world(), self.outputs(inputs)
        places: dict[int, Any] = {}
        slots: list[int | None] = []
        travelling: list[tuple[_Piece, Any, torch.dtype]] = []
        slot = 0
        for place, listed in enumerate(ready.graph.attrs["pieces"]):
            pieces = [_Piece(*piece) for piece in listed]
            slots.append(None if pieces else slot)
            if pieces and _are_chunks(pieces, files.chunks[place], as_tensor(outputs[place]).sizes):
                for piece in (piece for piece in pieces if piece.rank == own):
                    places[slot], slot = transfer.writing(sinks[place], piece.box), slot + 1
                continue
            whole: Any = buffers.get(place)
            if not own and place in sinks:
                whole = transfer.writing(sinks[place])
            if not pieces:
                places |= {} if whole is None else {slot: whole}
                slot += 1
            for piece in pieces:
                like = AbstractTensor(as_tensor(outputs[place]).dtype, tuple(piece.sizes))
                if own not in (0, piece.rank):
                    continue
                if not own:
                    target = box_in(whole, piece.start, piece.sizes)
                else:
                    target = (transfer.parked if like.nbytes > LEAST_ROOM else HOST.allocate)(like)
                if piece.rank == own:
                    places[slot], slot = target, slot + 1
                if piece.rank:
                    travelling.append((piece, target, like.dtype))
        with heap.shared(count):
            values = transfer.run(ready.program, inputs, places)
        for piece, target, dtype in travelling:
            self._gather(piece, target, dtype)
        found = (None if slot is None else values[slot] for slot in slots)
        return [buffers.get(place, value) for place, value in enumerate(found)]

    def _gather(self, piece: _Piece, target: Any, dtype: torch.dtype) -> None:
        device = self._device.place
        for part in parts(piece.sizes, _MESSAGE):
            rows = box_in(target, [span.start for span in part], extents(part))
            if world()[0]:
                Send(peer=0).start([loaded(rows).to(device)], device, True).wait()
            else:
                receive = Receive(peer=piece.rank, result=AbstractTensor(dtype, extents(part)))
                rows.copy_(receive.start([], device, False).take())


def _common(own: Files) -> Files:
    """All must make the same plan. An output has chunks if every rank can write them."""
    records = exchange({"held": own.held, "disk": own.disk})
    chunks = [exchange({"chunks": each}) for each in own.chunks]
    return Files(
        max(record["held"] for record in records),
        min(record["disk"] for record in records),
        tuple(
            each if all(record == found[0] for record in found) else None
            for each, found in zip(own.chunks, chunks, strict=True)
        ),
    )


def _are_chunks(
    pieces: Sequence[_Piece], chunks: Sequence[int] | None, shape: Sequence[int]
) -> bool:
    """A strategy's own shares may end within a chunk."""
    return chunks is not None and all(
        not span.start % chunk and (not span.stop % chunk or span.stop == size)
        for piece in pieces
        for span, chunk, size in zip(piece.box, chunks, shape, strict=True)
    )


def _sampled(value: Any) -> Any:
    """A few elements of a source: from all over it, or from one chunk if those are decoded."""
    if not isinstance(value, Source):
        return value
    if not value.shape or 0 in value.shape:
        return torch.from_numpy(np.array(value.read()))
    if has_chunks(value):
        sizes = zip(value.shape, value.chunks, strict=True)
        corner = tuple(slice(n // 2 // c * c, n) for n, c in sizes)
        part = tuple(slice(0, min(c, 16)) for c in value.chunks)
        return torch.from_numpy(np.array(value.read(shifted(part, corner))))
    last = math.prod(value.shape) - 1
    places = (np.unravel_index(i * last // (SAMPLES - 1), value.shape) for i in range(SAMPLES))
    boxes = (tuple(slice(int(at), int(at) + 1) for at in place) for place in places)
    return torch.from_numpy(np.stack([value.read(box) for box in boxes]))
