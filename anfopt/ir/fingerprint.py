"""What tells one model from another."""

from __future__ import annotations

import hashlib

import torch

from .node import FuncGraph
from .printer import to_text


def fingerprint(graph: FuncGraph) -> str:
    """Changes with the graph's text and with the values of its weights."""
    digest = hashlib.sha256(to_text(graph).encode(errors="replace"))
    for weight in graph.weights():
        dense = weight.load().cpu().clone(memory_format=torch.contiguous_format)
        digest.update(dense.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
