"""How fast a kind of device is, and how much memory its allocator wastes."""

from __future__ import annotations

import functools
import math

import attrs
import torch

from ..ir import AbstractTensor, CNode
from ..ops import Conv, ConvBase
from ..support.internals import private

_HALF_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@functools.cache
def has_convolution_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN convolves this type on this CPU. If not, torch unfolds it into columns."""
    if not torch.backends.mkldnn.is_available():
        return False
    if name := _HALF_TYPES.get(dtype):  # if torch does not tell, plan for the costlier case
        is_supported = private(f"torch:ops.mkldnn._is_mkldnn_{name}_supported")
        return is_supported is not None and bool(is_supported())
    return dtype == torch.float32


@attrs.frozen
class CostModel:
    """Round figures for a kind of device. Rates are per second, sizes in bytes."""

    flops: float
    """In float32, and in any type that `rates` lacks."""
    cache: int
    cache_bandwidth: float
    memory_bandwidth: float
    fresh_bandwidth: float
    """The rate at which newly allocated memory can be filled, page faults included."""
    call_seconds: float
    """The fixed cost of one operator."""
    host_bandwidth: float | None = None
    """The rate of copies to and from host memory, for a device that has its own."""
    heap_limit: float = 0
    """Buffers below this size come from a heap, where the gaps between them stay resident."""
    heap_slack: float = 1
    """Resident over live bytes in that heap."""
    winograd: bool = False
    """Whether 3x3 convolutions run in Winograd's tiles of four rows, or less well of two or one."""
    rates: tuple[tuple[torch.dtype, float], ...] = ()
    """The rates of convolutions and matrix products in other types."""
    tf32: float | None = None
    """The rate of float32 convolutions, which torch runs in TF32 unless it is told not to."""

    def rate(self, node: CNode) -> float:
        """The floating-point operations per second of a node's kernel."""
        if not self.rates or not isinstance(node.abstract, AbstractTensor):
            return self.flops
        return self.rate_of(node.tensor.dtype, isinstance(node.callee, ConvBase))

    def rate_of(self, dtype: torch.dtype, convolves: bool) -> float:
        if dtype == torch.float32 and convolves and self.tf32:
            return self.tf32
        return dict(self.rates).get(dtype, self.flops)

    def is_tiled(self, node: CNode) -> bool:
        """Whether the node is a convolution that gains from Winograd's tiles."""
        op = node.callee
        if not self.winograd or not isinstance(op, Conv) or node.tensor.dtype != torch.float32:
            return False
        _, inputs, *kernel = node.args[1].tensor.sizes
        return kernel[-2:] == [3, 3] and max(*op.stride, *op.dilation) == 1 < inputs // 8

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def tiled_share(rows: float = math.inf) -> float:
        """The time of such a convolution on strips of this many rows, over a direct one's."""
        rows = max(round(min(rows, 1024)), 1)
        return min(
            share * -(-rows // n) * n / rows for n, share in ((4, 0.36), (2, 0.46), (1, 0.62))
        )

    def footprint(self, size: float, buffer: float | None = None) -> int:
        """The resident memory that `size` bytes take, in buffers of `buffer` (or `size`) bytes."""
        return int(size * self.heap_slack if (buffer or size) < self.heap_limit else size)

    def byte_seconds(self, size: float, fresh: bool = True) -> float:
        """The time per byte to write a buffer of this size and read it back.

        A `fresh` buffer is newly allocated; if it is too big for the allocator to recycle, its
        pages are faulted in as well.
        """
        missed = min(1, max(0, (4 * size / self.cache - 1) / 3))
        seconds = 2 * (missed / self.memory_bandwidth + (1 - missed) / self.cache_bandwidth)
        return seconds + (1 / self.fresh_bandwidth if fresh and size > self.cache else 0)


CPU = CostModel(
    120e9, 16 << 20, 60e9, 15e9, 2e9, 30e-6, heap_limit=32 << 20, heap_slack=2, winograd=True
)

ONNX_RUNTIME = attrs.evolve(CPU, heap_limit=math.inf, heap_slack=4.5, winograd=False)
"""With default options its arena grows by doubling and never shrinks, and a second call adds a
block for its planned layout."""

PLAIN_TORCH = attrs.evolve(CPU, heap_slack=4.5, winograd=False)
"""Nothing trims the heap, and glibc often cannot fit a strip in the gap of an equal one."""
