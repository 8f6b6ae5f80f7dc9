"""The budget that `max_memory="auto"` stands for."""

from __future__ import annotations

from collections.abc import Iterator

from ..errors import BudgetError, DeviceError
from ..ir import FuncGraph
from ..strategy.model import Strategy
from ..support.sizes import format_size
from ..target import Target, machine

_SHARE = 0.9
"""Of what is free: other programs' needs change too."""

_HOST_LIBRARIES, _DEVICE_LIBRARIES = 128 << 20, 512 << 20
"""What libraries take at their first use: threads and caches, or a GPU's kernels and handles."""

_PACKED = 4
"""Filters that are packed for Winograd's tiles take this many times their size."""


def automatic_budget(graph: FuncGraph, device: str, strategy: Strategy | None) -> int:
    """The least that is left on any device which the graph, of fixed sizes, is placed on."""
    placed = (node.device for node in graph.cnodes() if node.device)
    devices = dict.fromkeys((device, *named_devices(strategy or Strategy()), *placed))
    return min(budget_within(free_memory(each), graph, each) for each in devices)


def free_memory(device: str) -> int:
    try:
        return machine.free_memory(device)
    except DeviceError as error:
        raise DeviceError(
            f"--max-memory auto asks {device} what it has free, but {error}. To plan for another "
            "machine, give a size"
        ) from None


def budget_within(free: int, graph: FuncGraph, device: str) -> int:
    """What is left of `free` bytes beside the weights and the inputs, which no budget counts."""
    weights = [weight.abstract for weight in graph.weights()]
    fixed, libraries = sum(weight.nbytes for weight in weights), _DEVICE_LIBRARIES
    if not Target(device).has_own_memory:
        fixed += _PACKED * sum(weight.nbytes for weight in weights if weight.rank > 2)
        libraries = _HOST_LIBRARIES
    left = int(_SHARE * free) - min(libraries, free // 3) - fixed
    if left < 2:
        raise BudgetError(
            f"--max-memory auto: {device} has {format_size(free)} free, which leaves nothing "
            f"beside {format_size(fixed)} for the weights"
        )
    # Larger inputs stay where they are, in a file or on the host, and are read by windows.
    return left - min(sum(each.abstract.nbytes for each in graph.parameters), left // 2)


def named_devices(strategy: Strategy) -> Iterator[str]:
    yield from strategy.devices
    for entry in (*strategy.ops.values(), *strategy.nodes.values(), *strategy.regions):
        yield from entry.devices if entry else ()
