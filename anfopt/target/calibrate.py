"""Measures the rates of a device, beside those that the planner assumes for it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from .cost import has_convolution_kernels
from .devices import is_gpu, parse_device
from .machine import require_present, synchronize
from .model import Target

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 3, 0.02, 2000


def calibrate(device: str | torch.device) -> dict[str, Any]:
    """The "measured" and the "assumed" rates of a device of this machine, as JSON data.

    Rates are operations or bytes per second, under torch's present settings for TF32. It takes a
    few seconds. Raises DeviceError if the device is absent.
    """
    name = parse_device(str(device))
    require_present(name)
    cost, gpu = Target(name).cost, is_gpu(name)
    dtypes = [d for d in _DTYPES if gpu or d.itemsize > 2 or has_convolution_kernels(d)]
    side, nbytes = (4096, 256 << 20) if gpu else (512, 32 << 20)

    def by_dtype(rate: Callable[[torch.dtype], float]) -> dict[str, float]:
        return {str(dtype).removeprefix("torch."): rate(dtype) for dtype in dtypes}

    with torch.no_grad():
        one = torch.zeros(1, device=name)
        measured = {
            "convolution_flops": by_dtype(functools.partial(_convolution, name, side // 8)),
            "matmul_flops": by_dtype(functools.partial(_product, name, side)),
            "memory_bandwidth": 2 * _copy(name, name, nbytes),  # a copy reads and writes
            "host_bandwidth": _copy("cpu", name, nbytes) if gpu else None,
            "call_seconds": _seconds(functools.partial(torch.ops.aten.relu_, one), name),
        }
    assumed = {
        "convolution_flops": by_dtype(lambda dtype: cost.rate_of(dtype, convolves=True)),
        "matmul_flops": by_dtype(lambda dtype: cost.rate_of(dtype, convolves=False)),
        "memory_bandwidth": cost.memory_bandwidth,
        "host_bandwidth": cost.host_bandwidth,
        "call_seconds": cost.call_seconds,
    }
    return {"device": name, "measured": measured, "assumed": assumed}


def _convolution(device: str, side: int, dtype: torch.dtype) -> float:
    x, weight = (
        _noise(shape, dtype, device).contiguous(memory_format=torch.channels_last)
        for shape in ((1, 128, side, side), (128, 128, 3, 3))
    )
    seconds = _seconds(lambda: torch.conv2d(x, weight, padding=1), device)
    return 2 * side**2 * weight.numel() / seconds


def _product(device: str, side: int, dtype: torch.dtype) -> float:
    square = _noise((side, side), dtype, device)
    return 2 * side**3 / _seconds(lambda: square @ square, device)


def _copy(start: str, end: str, nbytes: int) -> float:
    source = torch.ones(nbytes, dtype=torch.uint8, device=start, pin_memory=start != end)
    copy = torch.empty_like(source, device=end)
    return nbytes / _seconds(lambda: copy.copy_(source, non_blocking=True), end)


def _noise(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    """Constant data draws less power, and so runs faster than a model's."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)


def _seconds(call: Callable[[], object], device: str) -> float:
    """The time of one call in the best of a few rounds."""

    def each_of(count: int) -> float:
        synchronize([device])
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize([device])
        return (time.perf_counter() - start) / count

    call()  # libraries pick their kernels
    count = min(max(int(_ROUND_SECONDS / each_of(1)), 1), _MOST_CALLS)
    return min(each_of(count) for _ in range(_ROUNDS))
