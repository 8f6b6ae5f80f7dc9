"""Runs a composite as one kernel."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from ...errors import DeviceError
from ...ops.composite import Kernel
from .blocks import BlockRunner
from .launch import TritonRunner

__all__ = ["kernel_runner"]


def kernel_runner(kernel: Kernel, device: torch.device) -> Callable[..., Any]:
    if device.type == "cpu":
        return BlockRunner(kernel)
    if importlib.util.find_spec("triton") is None:
        raise DeviceError(
            f"a fused kernel needs Triton to run on {device}: pip install triton, "
            "or optimize without fuse_kernels and atomic_add_clean"
        )
    return TritonRunner(kernel, device)
