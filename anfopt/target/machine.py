"""The devices of this machine, for the code that times, measures or launches on them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from ..errors import DeviceError
from ..support.host import ResidentMeter, available_memory
from .devices import is_gpu

_L3 = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")


def present_devices() -> list[str]:
    return ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]


def require_present(device: str) -> None:
    if device not in (present := present_devices()):
        raise DeviceError(f"this machine has no {device}; its devices are: {', '.join(present)}")


def within_reach(devices: Iterable[str]) -> list[str]:
    """The GPUs that work on `devices` may touch: all of them, or none."""
    return present_devices()[1:] if any(map(is_gpu, devices)) else []


def synchronize(devices: Iterable[str]) -> None:
    """Wait for the work that has been launched on them."""
    for device in filter(is_gpu, devices):
        torch.cuda.synchronize(device)


def free_device_memory(devices: Iterable[str]) -> list[int]:
    """The `free_memory` of each that has memory of its own."""
    return [free_memory(gpu) for gpu in filter(is_gpu, devices)]


def free_memory(device: str) -> int:
    """The bytes that this process can still take on a device, within the limits set for it."""
    require_present(device)
    if not is_gpu(device):
        return max(min([available_memory(), *_room_in_limits()]), 0)
    cuda = torch.cuda
    free, total = cuda.mem_get_info(device)
    allowed = int(cuda.get_per_process_memory_fraction(device) * total)
    return min(free + cuda.memory_reserved(device), allowed) - cuda.memory_allocated(device)


def _room_in_limits() -> list[int]:
    """Under `ulimit -d` and `ulimit -v`."""
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    held = process.memory_info()
    used = {psutil.RLIMIT_DATA: held.data, psutil.RLIMIT_AS: held.vms}
    limits = ((process.rlimit(kind)[0], size) for kind, size in used.items())
    return [limit - size for limit, size in limits if limit != psutil.RLIM_INFINITY]


def memory_name(device: str) -> str:
    """The same in all processes of a host that compute in the same memory."""
    require_present(device)
    return str(torch.cuda.get_device_properties(device).uuid) if is_gpu(device) else device


def cache_size(device: str) -> int | None:
    """The bytes in the last level of cache, if the machine says."""
    if is_gpu(device):
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    return int(_L3.read_text().strip().removesuffix("K")) << 10 if _L3.exists() else None


def meter(device: str) -> CudaMeter | ResidentMeter:
    """What measures the peak memory of calls on the device."""
    return CudaMeter() if is_gpu(device) else ResidentMeter()


class CudaMeter:
    """Peak reserved memory above what is held now, on the CUDA device where it is largest."""

    def __init__(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()  # or a call would reuse it, unseen
        self._base = [torch.cuda.memory_reserved(i) for i in range(torch.cuda.device_count())]

    def start(self) -> None:
        for index, _ in enumerate(self._base):
            torch.cuda.reset_peak_memory_stats(index)

    def peak(self) -> int:
        return max(torch.cuda.max_memory_reserved(i) - base for i, base in enumerate(self._base))
