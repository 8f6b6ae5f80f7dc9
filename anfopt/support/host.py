"""This machine's memory: how much is free, and how much a call uses."""

from __future__ import annotations

import ctypes
import gc
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take, within its container's limit."""
    own = psutil.Process().memory_info().rss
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
    """Peak resident memory above what is held now, less memory-mapped files. Needs Linux."""

    def __init__(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or a call would reuse freed heap, unseen
        status = _status()
        self._base = status["VmRSS"] - status["RssFile"]

    def start(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM

    def peak(self) -> int:
        status = _status()
        return max(status["VmHWM"] - status["RssFile"] - self._base, 0)


def _status() -> dict[str, int]:
    rows = [line.split() for line in Path("/proc/self/status").read_text().splitlines()]
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}
