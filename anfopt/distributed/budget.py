"""The one budget that `max_memory="auto"` stands for on all ranks."""

from __future__ import annotations

import socket

import torch

from ..ir import FuncGraph
from ..pipeline.arguments import default_device
from ..pipeline.budgets import budget_within, free_memory
from ..target.machine import memory_name
from .agreement import agreeing, exchange


def common_budget(graph: FuncGraph, device: str | torch.device | None) -> int:
    """Ranks that compute in the same memory divide what is free of it, and the least share holds
    for all, since all must make the same plan."""
    with agreeing():
        name = default_device(device)
        own = {"memory": f"{socket.gethostname()} {memory_name(name)}", "free": free_memory(name)}
    records = exchange(own)
    memories = [record["memory"] for record in records]
    least = min(record["free"] // memories.count(record["memory"]) for record in records)
    return budget_within(least, graph, name)
