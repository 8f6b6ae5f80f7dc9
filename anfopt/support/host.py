"""This machine's memory: how much is free, and how much a call uses."""

from __future__ import annotations

import ctypes
import gc
import re
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil

_SELF = Path("/proc/self")
_SAMPLE_SECONDS = 0.002


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take, within its container's limit."""
    own = _resident()
    room = [max(limit - max(own, used), 0) for limit, used in _container_limits(root)]
    return min([psutil.virtual_memory().available, *room])


def _container_limits(root: Path) -> list[tuple[int, int]]:
    """The limit and the use of memory in this process's control group, and in those above it."""
    listing = root / "proc/self/cgroup"
    files = []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            files += [root / "sys/fs/cgroup" / controllers / p / name for p in (own, *own.parents)]
    values = {file.parent: file.read_text().strip() for file in files if file.exists()}
    return [(int(value), _used_in(group)) for group, value in values.items() if value.isdigit()]


def _used_in(group: Path) -> int:
    """What all its processes hold, less the cache of files, which gives way."""
    stat = group / "memory.stat"
    rows = map(str.split, stat.read_text().splitlines() if stat.exists() else ())
    names = ("anon", "shmem") if (group / "memory.max").exists() else ("total_rss", "total_shmem")
    return sum(int(row[1]) for row in rows if row and row[0] in names)


class ResidentMeter:
    """Peak resident memory above what is held now, less memory-mapped files.

    Linux keeps the peak. Elsewhere, and in sandboxes such as gVisor, a thread samples it, and may
    miss one that lasts under a few milliseconds. Off Linux, mapped files count.
    """

    def __init__(self) -> None:
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # or a call would reuse freed heap, unseen
        self._base = _resident() - _mapped()
        self._sampler: _Sampler | None = None

    def start(self) -> None:
        if self._sampler:
            self._sampler.finish()
        self._sampler = None if _reset_peak() else _Sampler()

    def peak(self) -> int:
        """Ends what `start` began."""
        most = self._sampler.finish() if self._sampler else _sizes("status")["VmHWM"]
        return max(most - _mapped() - self._base, 0)


class _Sampler(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._most, self._finished = _resident(), threading.Event()
        self.start()

    def run(self) -> None:
        while not self._finished.wait(_SAMPLE_SECONDS):
            self._most = max(self._most, _resident())

    def finish(self) -> int:
        self._finished.set()
        self.join()
        return max(self._most, _resident())


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _mapped() -> int:
    """The resident bytes of mapped files, if the system says."""
    if "RssFile" in (status := _sizes("status")):
        return status["RssFile"]
    maps = _sizes("smaps")
    return maps["Rss"] - maps["Anonymous"]


def _reset_peak() -> bool:
    try:
        with open(_SELF / "clear_refs", "r+") as file:
            file.write("5")
    except OSError:
        return False
    return "VmHWM" in _sizes("status")


def _sizes(name: str) -> Counter[str]:
    """The sum of each field of one of this process's files, which may not exist."""
    sums, file = Counter[str](), _SELF / name
    text = file.read_text(errors="replace") if file.exists() else ""
    for field, size in re.findall(r"^(\w+):\s+(\d+) kB$", text, re.MULTILINE):
        sums[field] += int(size) << 10
    return sums
