"""A loop's steady step, captured once as a CUDA graph and replayed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...errors import DeviceError
from ..device import Run

_CAPTURING = threading.Lock()
"""A process can capture only one graph at a time."""


class ReplayedStep:
    """A stage has a capture to itself while it runs, so callers that overlap each make one.

    The first `strips` outputs of `run` are its strips, and the rest are the rows to keep.
    """

    def __init__(self, name: str, run: Run, strips: int, device: torch.device) -> None:
        self.name, self.run, self.strips, self.device = name, run, strips, device
        self._idle: queue.SimpleQueue[_Capture] = queue.SimpleQueue()

    def stage(self, count: int) -> Run:
        """What runs the `count` steps of one stage. If one fails, its capture is dropped."""
        steps = itertools.count(1)
        held: list[_Capture] = []

        def run(args: list[Any], given: Mapping[int, torch.Tensor]) -> Sequence[Any]:
            if not held:
                held.append(self._leased(args))
            strips, kept = held[0].replay(args)
            args.clear()
            if next(steps) == count:
                kept = [rows.clone() for rows in kept]
                self._idle.put(held.pop())
            return [*strips, *kept]

        return run

    def _leased(self, args: Sequence[torch.Tensor]) -> _Capture:
        capture = None
        with contextlib.suppress(queue.Empty):
            capture = self._idle.get_nowait()
        capture = capture or _Capture(self, args)
        capture.move_to(torch.cuda.current_stream(self.device))
        return capture


class _Capture:
    """A graph reads and writes fixed addresses: `inputs` are the kept rows, then the windows.

    It ends by copying the new kept rows over the old, so a step moves only windows and strips.
    """

    def __init__(self, step: ReplayedStep, like: Sequence[torch.Tensor]) -> None:
        self.stream = torch.cuda.current_stream(step.device)
        # Buffers made in inference mode could not be written by a caller outside it.
        with _CAPTURING, torch.inference_mode(False), torch.no_grad():
            self.inputs = [torch.empty_like(x).copy_(x) for x in like]
            self.graph, side = torch.cuda.CUDAGraph(), _side_stream(step.device)
            side.wait_stream(self.stream)
            with torch.cuda.device(step.device), torch.cuda.stream(side):
                step.run(list(self.inputs), {})  # libraries pick and compile their kernels
                try:  # this begins by waiting for the whole device
                    with torch.cuda.graph(
                        self.graph, stream=side, capture_error_mode="thread_local"
                    ):
                        self.strips, self.kept = self._advance(step)
                except RuntimeError as error:  # ending a broken capture raises a second one
                    cause = str(error.__context__ or error).strip().partition("\n")[0]
                    raise DeviceError(
                        f"`kernels: graph`: {step.name!r} cannot be captured: {cause}"
                    ) from error

    def _advance(self, step: ReplayedStep) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        fixed = {x.untyped_storage().data_ptr() for x in self.inputs}
        made = [  # a view of an input would change under the copies below
            y.clone() if y.untyped_storage().data_ptr() in fixed else y
            for y in step.run(list(self.inputs), {})
        ]
        pairs = zip(self.inputs, made[step.strips :], strict=False)
        return made[: step.strips], [old.copy_(new) for old, new in pairs]

    def move_to(self, stream: torch.cuda.Stream) -> None:
        """Its last caller's work may still be queued on another stream."""
        if stream != self.stream:
            stream.wait_stream(self.stream)
            for x in (*self.inputs, *self.strips):
                x.record_stream(stream)
            self.stream = stream

    def replay(self, args: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The strips are copies, since they may be on their way to the host during the next."""
        for fixed, x in zip(self.inputs, args, strict=True):
            if x is not fixed:
                fixed.copy_(x)
        self.graph.replay()
        return [strip.clone() for strip in self.strips], self.kept


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals streams from a small pool, and another thread's work on this one would be
    captured too. Those of high priority have a pool of their own."""
    return torch.cuda.Stream(device, priority=-1)
