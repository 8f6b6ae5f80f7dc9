"""The device that a rank means."""

from __future__ import annotations

import os

import torch

from .devices import parse_device


def own_device(text: str) -> str:
    """As `parse_device`. But under torchrun, a rank that says "cuda" and has left the first GPU
    current gets the one of its number on the host."""
    name, number = parse_device(text), os.environ.get("LOCAL_RANK", "")
    if text.strip().lower() == "cuda" and name == "cuda:0" and number.isdecimal():
        return f"cuda:{int(number) % max(torch.cuda.device_count(), 1)}"
    return name
