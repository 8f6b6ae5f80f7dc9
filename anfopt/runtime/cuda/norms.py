"""Norms on a GPU: one launch for statistics, and one for a norm with its activation."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ...analysis.norms import NormKernel, channel_axes, moments_piece, norm_kernels
from ...ir import CNode
from ...ops import GroupNorm, MergeMoments, Moments, NormTerms
from ...ops.statistics import accumulator
from ...support.internals import private
from ..buffers import memory_order
from ..device import Device, Kernel, Scope
from . import normcode
from .fused import launch

_zeros: dict[Hashable, torch.Tensor] = {}


def with_norm_kernels(
    plain: dict[CNode, Kernel], device: Device, scope: Scope
) -> dict[CNode, Kernel]:
    """`plain`, with these kernels for the nodes on `device` that they suit."""
    own = {node for node, kernel in plain.items() if kernel.device == device}
    found = {each.node: each for each in norm_kernels(scope.storage) if each.node in own}
    if not found or scope.kernels == "library" or not can_launch(device.place):
        return plain
    taken = {step for each in found.values() for step in each.activation}
    kernels = {}
    for node, kernel in plain.items():
        if norm := found.get(node):
            run = _runner(norm, scope.storage.overwritten(node) == 0)
            kernels[norm.result] = Kernel(run, [*node.args, *norm.weights], device)
        elif node not in taken:
            kernels[node] = kernel
    return kernels


@functools.cache
def can_launch(place: torch.device) -> bool:
    """Whether torch came with a Triton for this GPU, and it can build its launchers."""
    has_triton = private("torch.utils._triton:has_triton")
    if not (has_triton and has_triton()) or torch.cuda.get_device_capability(place) < (8, 0):
        return False
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # whatever its C compiler raises
        why = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"anfopt cannot build its GPU kernels ({why}), and uses torch's, which are slower: "
            "install a C compiler and Python's headers",
            stacklevel=2,
        )
        return False
    return True


def moments_in_pieces(node: CNode) -> Callable[..., Any]:
    """Torch's kernels for Moments, which widen a half type: so they take a few channels at once."""
    op, (axis, size) = node.callee, moments_piece(node)
    assert isinstance(op, Moments)
    if size == node.args[0].tensor.sizes[axis]:
        return op.lower
    return lambda x: torch.cat([op.lower(piece) for piece in x.split(size, axis)], axis)


def _runner(kernel: NormKernel, in_place: bool) -> Callable[..., Any]:
    match (node := kernel.node).callee:
        case Moments():
            return _Statistics(node)
        case MergeMoments():
            return functools.partial(_on_triples, normcode.merged_moments(node), node.tensor.sizes)
        case NormTerms():
            return functools.partial(_on_triples, normcode.norm_terms(node), node.tensor.sizes)
    return Norm(kernel, in_place)


def _on_triples(code: normcode.Code, shape: Sequence[int], *args: torch.Tensor) -> torch.Tensor:
    result = args[0].new_empty(shape)
    launch(code.source, result.device, *(x.contiguous() for x in args), result, *code.numbers)
    return result


class _Statistics:
    """The Moments of the channels of a node's first operand."""

    def __init__(self, node: CNode) -> None:
        x, kept = node.args[0].tensor, channel_axes(node)
        self._shape = (*(n if axis in kept else 1 for axis, n in enumerate(x.sizes)), 3)
        self._dtype = accumulator(x.dtype)
        self._code = functools.cache(functools.partial(normcode.moments, node))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        source, numbers, parts = self._code(x.stride())
        result = x.new_empty(self._shape, dtype=self._dtype)
        partial = result.new_empty(parts * result.numel()) if parts > 1 else result
        launch(source, x.device, x, result, partial, _counters(x.device), *numbers)
        return result


def _counters(place: torch.device) -> torch.Tensor:
    """Zeros, which a kernel leaves as zeros. So those that run one after another can share them."""
    make = functools.partial(torch.zeros, normcode.PROGRAMS, dtype=torch.int32, device=place)
    key: Hashable = place
    if place.type == "cuda":
        if torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream
            return make()
        key = place, torch.cuda.current_stream(place).cuda_stream
    return _zeros[key] if key in _zeros else _zeros.setdefault(key, make())


class Norm:
    """A Normalize or a GroupNorm with its activation. A new result lies as the operand does."""

    def __init__(self, kernel: NormKernel, in_place: bool) -> None:
        self._kernel, self._in_place = kernel, in_place
        is_whole = isinstance(kernel.node.callee, GroupNorm)
        self._statistics = _Statistics(kernel.node) if is_whole else None
        self._variants: dict[Hashable, tuple[normcode.Code, tuple[int, ...]]] = {}

    def __call__(
        self, x: torch.Tensor, *rest: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = x if self._in_place and out is None else out
        key = x.stride(), out is None or out.stride(), *(each.stride() for each in rest)
        if key not in self._variants:
            self._variants[key] = self._variant(x, rest, out)
        (source, numbers, _), strides = self._variants[key]
        moments = [self._statistics(x)] if self._statistics else []
        result = x.new_empty_strided(x.shape, strides) if out is None else out
        launch(source, x.device, x, result, *rest, *moments, *numbers)
        return result

    def _variant(
        self, x: torch.Tensor, rest: Sequence[torch.Tensor], out: torch.Tensor | None
    ) -> tuple[normcode.Code, tuple[int, ...]]:
        dense = torch.empty_permuted(x.shape, memory_order(x.shape, [x]), device="meta")
        result = dense if out is None else out
        if self._statistics:
            per_channel = (slice(None), *[None] * (x.dim() - 2))
            operands = [rest[0][per_channel], rest[1][per_channel], *rest[2:]]
        else:
            operands = [rest[0][..., 0], *rest[1:]]
        strides = [each.expand(x.shape).stride() for each in (x, result, *operands)]
        return normcode.normalized(self._kernel, strides, rest[0].stride(-1)), result.stride()
