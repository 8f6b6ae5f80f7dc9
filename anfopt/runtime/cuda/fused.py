"""A fused group on a GPU: generated Triton, specialized to the strides of each call."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...ops.composite import Fusion
from ..buffers import memory_order
from .codegen import Source, generate

_functions: dict[str, Any] = {}
_lock = threading.Lock()


class Variant(NamedTuple):
    source: Source
    result_strides: list[tuple[int, ...]]


def jit_function(text: str) -> Any:
    """The `kernel` that generated text defines. This is where Triton is first imported."""
    with _lock:
        if text not in _functions:
            # Triton reads a function's source back through `inspect`.
            name = f"<anfopt kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
            linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
            scope: dict[str, Any] = {"__name__": "anfopt_kernel"}
            exec(compile(text, name, "exec", dont_inherit=True), scope)
            _functions[text] = scope["kernel"]
        return _functions[text]


def launch(source: Source, place: torch.device, *args: torch.Tensor | int) -> None:
    on_gpu = place.type == "cuda"  # else Triton's interpreter runs it
    with torch.cuda.device(place) if on_gpu else contextlib.nullcontext():
        jit_function(source.text)[(source.programs,)](*args)


class TritonRunner:
    """Keeps code between calls, and never a buffer."""

    def __init__(self, fusion: Fusion, device: torch.device) -> None:
        self.fusion, self.device = fusion, device
        self._is_atomic = fusion.is_atomic
        self._variants: dict[Hashable, Variant] = {}

    def __call__(self, *args: torch.Tensor) -> Any:
        source, strides = self.variant(args)
        results = tuple(
            torch.empty_strided(node.tensor.sizes, own, dtype=node.tensor.dtype, device=self.device)
            for node, own in zip(self.fusion.outputs, strides, strict=True)
        )
        launch(source, self.device, *args, *results)
        return results if self.fusion.is_tuple else results[0]

    def variant(self, args: Sequence[torch.Tensor]) -> Variant:
        """The code for these operands, under torch's present setting for determinism."""
        atomic = self._is_atomic and not torch.are_deterministic_algorithms_enabled()
        key = atomic, *(x.stride() for x in args)
        if key not in self._variants:
            fusion, buffers = self.fusion, dict(self.fusion.added)
            pairs = zip(fusion.graph.parameters, args, strict=True)
            order = memory_order(fusion.shape, [x for p, x in pairs if p not in buffers])
            shapes = [node.tensor.sizes for node in fusion.outputs]
            made = [torch.empty_permuted(shape, order, device="meta").stride() for shape in shapes]
            layouts = [*((x.shape, x.stride()) for x in args), *zip(shapes, made, strict=True)]
            strides = [
                [0] * (len(fusion.shape) - len(shape))
                + [step * (n > 1) for n, step in zip(shape, own, strict=True)]
                for shape, own in layouts
            ]
            self._variants[key] = Variant(generate(fusion, order, strides, atomic), made)
        return self._variants[key]
