"""NCCL communicators whose failures are exceptions.

Torch's usual ones return from a wait at once, and a watchdog thread ends the process if the work
fails or times out. These have no watchdog: the thread that waits is the one that is told.
"""

from __future__ import annotations

import datetime
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..ir.errors import RankError

_BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"
"""Torch reads it when a communicator is made, and has no other way to be asked."""

_SPIN = 0.005
"""Seconds of watching for work to end. Torch then looks only once in a millisecond."""

_making = threading.Lock()
_open: list[Any] = []


def connect(
    store: Any, ranks: tuple[int, ...], device: torch.device, timeout: datetime.timedelta
) -> Any:
    """The communicator of `ranks`, which all call this with a `store` that no other one uses."""
    own = dist.get_rank()
    store.set(f"gpu/{own}", str(torch.cuda.get_device_properties(device).uuid))
    store.wait([f"gpu/{rank}" for rank in ranks], timeout)  # NCCL would wait for ever
    users: dict[bytes, int] = {}
    for rank in ranks:
        if (other := users.setdefault(store.get(f"gpu/{rank}"), rank)) != rank:
            raise RankError(
                f"ranks {other} and {rank} are on the same GPU, and NCCL needs one for each: "
                "call torch.cuda.set_device on every rank, or give each its cuda:N"
            )
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _making:
        before, os.environ[_BLOCKING] = os.environ.get(_BLOCKING), "1"
        try:
            link = dist.ProcessGroupNCCL(store, ranks.index(own), len(ranks), options)
        finally:
            del os.environ[_BLOCKING]
            os.environ.update({} if before is None else {_BLOCKING: before})
    _open.append(link)
    return link


def watch(work: Any) -> None:
    """Before a wait, so that a short message does not cost a whole millisecond."""
    end = time.monotonic() + _SPIN
    while not work.is_completed() and time.monotonic() < end:
        pass


def abort() -> None:
    """After a failure. Work that waits for another rank would hold this one's GPU for ever."""
    while _open:
        _open.pop().abort()


def close(links: Iterable[Any]) -> None:
    """Let all that was sent on these arrive, and free those that are still open."""
    for link in links:
        if link in _open:
            _open.remove(link)
            link.shutdown()
