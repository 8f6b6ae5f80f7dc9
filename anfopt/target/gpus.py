"""How fast a GPU is, from what it says of itself."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from .cost import CostModel

_ARITHMETIC_REACHED, _BANDWIDTH_REACHED = 0.5, 0.8
"""The shares of a data sheet's rates that kernels are taken to reach."""

_OPERATOR_SECONDS = 40e-6
"""Two or three launches: in a step, an operator also has a bias to add or halo rows to copy."""

_HOST_BANDWIDTH = 12e9


class _Multiprocessor(NamedTuple):
    """Floating-point operations in one cycle. Sums of half types are kept in float32."""

    double: int
    single: int
    tf32: int
    half: int


_MULTIPROCESSORS = {
    (0, 0): _Multiprocessor(8, 256, 256, 256),
    (7, 0): _Multiprocessor(64, 128, 128, 1024),
    (7, 5): _Multiprocessor(4, 128, 128, 1024),
    (8, 0): _Multiprocessor(128, 128, 1024, 2048),
    (8, 6): _Multiprocessor(4, 256, 512, 1024),
    (9, 0): _Multiprocessor(256, 256, 2048, 4096),
    (10, 0): _Multiprocessor(128, 256, 4096, 8192),
    (12, 0): _Multiprocessor(4, 256, 512, 1024),
}
"""By the first compute capability that has them."""


class Properties(NamedTuple):
    """Clocks are in kHz, and the bus is in bits."""

    capability: tuple[int, int]
    multiprocessors: int
    clock: int
    memory_clock: int
    memory_bus: int
    cache: int

    def cost(self) -> CostModel:
        each = _MULTIPROCESSORS[max(key for key in _MULTIPROCESSORS if key <= self.capability)]
        cycles = self.multiprocessors * self.clock * 1e3 * _ARITHMETIC_REACHED
        bandwidth = 2 * self.memory_clock * 1e3 * self.memory_bus / 8 * _BANDWIDTH_REACHED
        brain = each.half if self.capability >= (8, 0) else each.single
        rates = {torch.float64: each.double, torch.float16: each.half, torch.bfloat16: brain}
        # A strip that fits the cache takes less time than its launch, so the cache gains nothing.
        return CostModel(
            flops=each.single * cycles,
            cache=self.cache,
            cache_bandwidth=bandwidth,
            memory_bandwidth=bandwidth,
            fresh_bandwidth=float("inf"),
            call_seconds=_OPERATOR_SECONDS,
            host_bandwidth=_HOST_BANDWIDTH,
            rates=tuple((dtype, count * cycles) for dtype, count in rates.items()),
            tf32=each.tf32 * cycles,
        )


TYPICAL = Properties((8, 0), 108, 1_410_000, 1_215_000, 5120, 40 << 20).cost()
"""An A100, which stands for a GPU that is not here."""


@functools.cache
def cost_of(device: str) -> CostModel:
    try:
        found = torch.cuda.get_device_properties(device)
    except (AssertionError, RuntimeError):  # no CUDA, no driver, or no such device
        return TYPICAL
    return Properties(
        (found.major, found.minor),
        found.multi_processor_count,
        found.clock_rate,
        found.memory_clock_rate,
        found.memory_bus_width,
        found.L2_cache_size,
    ).cost()
