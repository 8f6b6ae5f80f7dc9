"""From device names to the devices of this machine."""

from __future__ import annotations

import torch

from ..errors import DeviceError
from ..target.devices import parse_device


def torch_device(name: str) -> torch.device:
    """Raises DeviceError if this machine has no such device."""
    kind, _, index = parse_device(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda":
        raise DeviceError(f"cannot run on {name}: a device is cpu or cuda:N")
    count = torch.cuda.device_count()
    if int(index) >= count:
        found = f"only {count} CUDA device{'s' * (count > 1)}" if count else "no CUDA device"
        if torch.version.cuda is None and torch.version.hip is None:
            found = f"a torch built without CUDA ({torch.__version__})"
        raise DeviceError(f"cannot run on {name}: this machine has {found}")
    return torch.device("cuda", int(index))
