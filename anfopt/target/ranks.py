"""Which device each rank computes on."""

from __future__ import annotations

import os

import torch

from .devices import is_gpu, parse_device


def own_device(text: str) -> str:
    """As `parse_device`. But under torchrun, a rank that says "cuda" and has left the first GPU
    current gets the one of its number on the host."""
    name, number = parse_device(text), os.environ.get("LOCAL_RANK", "")
    if text.strip().lower() == "cuda" and name == "cuda:0" and number.isdecimal():
        return f"cuda:{int(number) % max(torch.cuda.device_count(), 1)}"
    return name


def device_of_rank(first: str, local_rank: int) -> str:
    """The ranks of a host take its GPUs in turn from the `first`, and share its CPU."""
    return f"cuda:{int(first.partition(':')[2]) + local_rank}" if is_gpu(first) else first


def enter_rank(device: str) -> None:
    """Make `device` this process's own."""
    if is_gpu(device):
        torch.cuda.set_device(device)
