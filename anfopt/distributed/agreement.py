"""Ranks compare notes before they rely on each other, so that all of them fail alike."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import AnfoptError, RankError
from ..ops import AllGather, Group
from ..ops.groups import world

_MESSAGE = 600
_RECORD = 8192
"""Characters of a message, and bytes of a rank's record. JSON takes up to 12 for a character."""


@contextlib.contextmanager
def agreeing() -> Iterator[dict[str, str]]:
    """Leave the block only if every rank got through its own, and noted the same facts.

    A fact's key completes "rank 1 was given ...". The block must not communicate.
    """
    world()
    facts: dict[str, str] = {}
    try:
        yield facts
    except Exception as error:
        known = isinstance(error, AnfoptError)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        record = {"error": text[:_MESSAGE], "status": getattr(error, "exit_status", 2)}
        records = exchange(record)
        if any(other != record for other in records):
            raise _failure(records) from error
        raise
    records = exchange({key: _digest(value) for key, value in facts.items()})
    if any("error" in record for record in records):
        raise _failure(records)
    for key in facts:
        for rank, record in enumerate(records):
            if record.get(key) != records[0].get(key):
                raise RankError(f"rank {rank} was given {key} from rank 0")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def exchange(record: dict[str, Any]) -> list[dict[str, Any]]:
    """As JSON, on the CPU: what comes from another host is never unpickled."""
    data = torch.frombuffer(
        bytearray(json.dumps(record).encode().ljust(_RECORD)), dtype=torch.uint8
    )
    return [json.loads(row.numpy().tobytes()) for row in gathered(data)]


def gathered(own: torch.Tensor) -> torch.Tensor:
    """Every rank's tensor of this shape, along a new first axis."""
    gather = AllGather(group=Group("world", tuple(range(world()[1]))))
    rows: torch.Tensor = gather.lower(own[None], None)
    return rows


def _failure(records: list[dict[str, Any]]) -> RankError:
    rank, record = next(pair for pair in enumerate(records) if "error" in pair[1])
    error = RankError(f"rank {rank} failed: {record['error']}")
    error.exit_status = record["status"]
    return error
