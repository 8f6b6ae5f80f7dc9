"""The axis along which a model streams, where no strategy says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from anfopt.ir import CNode
from anfopt.ops import Reduction

from .axes import SPATIAL, Flows, joins, outermost

_HELD_FRAMES = 16
"""A deep sweep holds about this many frames of a tensor: a strip, and each layer's halo. Of a short
video that is all, while a picture's rows are always many."""

_WORTHWHILE = 2
"""Another axis than the outermost must hold less by this factor: its strips are not contiguous."""

_MUCH = 1 / 4
"""Holding less than this share of the largest tensor is no reason to look for another axis."""


def better_axis(nodes: Sequence[CNode], flows: Mapping[str, Flows]) -> str | None:
    """One axis for all `nodes`, if cutting each along its outermost would hold much more.

    That is so for a few frames, and where layers on frames alternate with layers on volumes.
    """
    nodes = [node for node in nodes if not isinstance(node.callee, Reduction)]  # they gather
    usual = {node: label for node in nodes if (label := outermost(node, flows))}
    held = _most_held(usual, flows)
    if held <= _MUCH * max((node.abstract.nbytes for node in usual), default=0):
        return None
    others = {label: _most_held(dict.fromkeys(usual, label), flows) for label in SPATIAL[1:]}
    return next((label for label, size in others.items() if _WORTHWHILE * size <= held), None)


def _most_held(labels: Mapping[CNode, str], flows: Mapping[str, Flows]) -> float:
    """The most bytes of one tensor that any plan holds, if each node is cut along its label."""
    held = [0.0]
    for node, label in labels.items():
        size, flow = node.abstract.nbytes, flows[label].get(node)
        if flow is None:
            held += [size, *(arg.abstract.nbytes for arg in node.args if arg in labels)]
            continue
        if label == "D":
            held.append(size * min(1, _HELD_FRAMES / node.tensor.sizes[flow.axis]))
        for edge in flow.edges:
            if isinstance(arg := edge.arg, CNode) and arg in labels:
                streams = labels[arg] == label and joins(edge, flows[label])
                held.append(0 if streams else arg.abstract.nbytes)
    return max(held)
