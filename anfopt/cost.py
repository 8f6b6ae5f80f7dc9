"""What passes know of the machine that will run the graph."""

from __future__ import annotations

import attrs


@attrs.frozen
class CostModel:
    """Round figures for a kind of device. Rates are per second, sizes in bytes."""

    flops: float
    cache: int
    cache_bandwidth: float
    memory_bandwidth: float
    fresh_bandwidth: float
    """The rate at which newly allocated memory can be filled, page faults included."""
    call_seconds: float
    """The fixed cost of one operator."""

    @classmethod
    def of(cls, device: str) -> CostModel:
        return _CUDA if device.startswith("cuda") else _CPU


_CPU = CostModel(120e9, 16 << 20, 60e9, 15e9, 2e9, 30e-6)
_CUDA = CostModel(20e12, 32 << 20, 1.2e12, 1e12, 1e12, 15e-6)
