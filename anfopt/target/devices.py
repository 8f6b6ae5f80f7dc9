"""Device names."""

from __future__ import annotations

import re

import torch

from ..errors import DeviceError
from ..support.suggest import did_you_mean

__all__ = ["parse_device"]

_NUMBERED = re.compile(r"(cuda|rank)\s*:\s*([0-9]{1,6})")


def rank_of(device: str | None) -> int | None:
    """The N of a canonical "rank:N"; None for any other device."""
    return int(device[5:]) if device and device.startswith("rank:") else None


def is_gpu(device: str) -> bool:
    """For this package alone. Others ask a Target for the fact that they depend on."""
    return device.startswith("cuda")


def parse_device(text: str) -> str:
    """The canonical name of a device: "cpu", "cuda:N" or "rank:N".

    Plain "cuda" is torch's current device. Only the spelling is checked, not whether this machine
    has the device.
    """
    name = text.strip().lower()
    if name in ("cpu", "cpu:0"):
        return "cpu"
    if name == "cuda":  # to choose another than the first starts CUDA, which asking must not
        return f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"
    if match := _NUMBERED.fullmatch(name):
        return f"{match[1]}:{int(match[2])}"
    cuda = "cuda:" + (re.sub(r"[^0-9]", "", name)[:6] or "0")
    hint = did_you_mean(name.replace("gpu", "cuda"), ["cpu", cuda])
    raise DeviceError(f"unknown device {text[:80]!r}: a device is cpu or cuda:N{hint}")
