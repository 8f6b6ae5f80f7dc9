"""From device names to the devices of this machine."""

from __future__ import annotations

import torch

from ..errors import DeviceError
from ..ir import FuncGraph
from ..target.devices import parse_device
from .cpu.device import Cpu
from .cuda import housing
from .cuda.device import Cuda
from .device import Device
from .program import Program

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}

HOST = Cpu("cpu")


def device_named(name: str) -> Device:
    """Raises DeviceError if this machine has no such device."""
    canonical = parse_device(name)
    if (kind := canonical.partition(":")[0]) not in _KINDS:
        raise DeviceError(f"cannot run on {name}: a device is cpu or cuda:N")
    return _KINDS[kind](canonical)


def housed(program: Program, root: FuncGraph, default: Device) -> Program:
    """The outermost program of a graph, held to its predicted memory where that takes more."""
    return housing.housed(program, root, default.name) if isinstance(default, Cuda) else program


def device_of(tensor: torch.Tensor) -> Device:
    return _KINDS.get(tensor.device.type, Device)(str(tensor.device))
