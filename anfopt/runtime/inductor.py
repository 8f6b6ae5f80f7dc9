"""A loop's steady step, handed to `torch.compile`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..errors import ModelError
from ..ir import AbstractTensor, FuncGraph
from ..ops import ConvBase, evaluate
from .device import Device, Run

_TRACING = threading.Lock()
"""Tracing changes the state of the whole process."""


class CompiledStep:
    """It compiles when it is made, for one layout of the operands; a call brings them into that.

    The first `strips` outputs of `body` are its strips, and the rest are the rows to keep.
    """

    def __init__(self, body: FuncGraph, strips: int, device: Device) -> None:
        from torch._inductor import config
        from torch.fx.experimental.proxy_tensor import make_fx

        convolves = any(isinstance(node.callee, ConvBase) for node in body.cnodes())

        def example(like: AbstractTensor) -> torch.Tensor:
            return device.allocate(like, convolves and like.rank in (4, 5)).zero_()

        def step(*args: torch.Tensor) -> list[torch.Tensor]:
            made = evaluate(body, args, load=weights.__getitem__)
            kept = zip(made[strips:], self._strides, strict=False)
            return [*made[:strips], *(_laid_out(rows, strides) for rows, strides in kept)]

        # Tracing reads this setting too, so `options=` would not do. The patch ends with the call.
        self._frozen: Callable[[], Any] = lambda: config.patch(freezing=True)
        with _TRACING, torch.inference_mode(False), torch.no_grad():
            weights = {weight: weight.load().to(device.place) for weight in body.weights()}
            weights = {w: t.clone() if t.is_inference() else t for w, t in weights.items()}
            examples = [example(parameter.tensor) for parameter in body.parameters]
            self._strides = [x.stride() for x in examples]
            try:
                self._function = torch.compile(make_fx(step)(*examples), dynamic=False)
                self.run(examples, {})
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                raise ModelError(
                    f"`kernels: compiled`: torch.compile failed on {body.name!r}: {cause}"
                ) from error

    def stage(self, count: int) -> Run:
        return self.run

    def run(self, args: list[Any], given: Mapping[int, torch.Tensor]) -> Sequence[Any]:
        """As `Program.run`. Any other layout or mode than it was made for would compile anew."""
        with torch.inference_mode(False), torch.no_grad(), self._frozen():
            operands = list(map(_laid_out, args, self._strides))
            args.clear()
            made: Sequence[Any] = self._function(*operands)
        return made


def _laid_out(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if x.stride() == strides and not x.is_inference():
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)
