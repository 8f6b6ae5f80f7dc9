"""Kernels that autograd can follow, where an operator's plain lowering would be slow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...analysis.training import gains_by_packing, is_thin_volume
from ...ir import AbstractTuple, CNode, Primitive
from ...ops import BatchNorm, Concat, Conv, ConvBase, Foreign, MaxPool, Moments, Normalize
from ...ops.evaluate import lowering
from ...ops.training import Draw, DropoutMask
from ...ops.window import padded, symmetric_part
from ...target import Target
from ..buffers import channels_last, concat, is_channels_last
from ..device import Device
from . import native

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Drawn(NamedTuple):
    """A state of a device's random generator."""

    state: torch.Tensor


def forward_kernel(node: CNode, device: Device) -> Callable[..., Any]:
    """Where no derivative is taken."""
    if isinstance(node.callee, Moments | MaxPool):
        return device.kernel(node, None)
    return kernel(node, device)


def kernel(node: CNode, device: Device, is_read: bool = True) -> Callable[..., Any]:
    """A convolution whose result nothing reads is only recorded for autograd."""
    match op := node.callee:
        case ConvBase():
            return _convolution(node, op, Target(device.name), is_read)
        case Normalize():
            return _normalized
        case BatchNorm():
            return lambda x, *terms: op.lower(_dense(x), *terms)
        case Concat(axis):
            return lambda *parts: concat(parts, axis)
        case Foreign():
            return op.on_device(device.name).lower
        case Draw():
            return functools.partial(_drawn, op, device)
    assert isinstance(op, Primitive)
    return lowering(op)


def _convolution(node: CNode, op: ConvBase, target: Target, is_read: bool) -> Callable[..., Any]:
    is_thin, plain = is_thin_volume(node, target), lowering(op)
    if node.tensor.rank in _CHANNELS_LAST and node.tensor.dtype.itemsize < 8:
        plain = functools.partial(_convolved_in_blocks if is_thin else _convolved, op)
    if not is_read:
        plain = functools.partial(_uncomputed, plain)
    if gains_by_packing(node, target) and native.is_offered():
        return native.Layer(node, plain, functools.partial(_weight_gradient, is_thin), is_read)
    return plain


def _weight_gradient(
    in_blocks: bool, op: Conv, given: torch.Tensor, x: torch.Tensor, weight: torch.Tensor
) -> Any:
    common, rest = symmetric_part(op.pads)
    pair = given, padded(x, rest)
    laid = (y.to_mkldnn() if in_blocks else channels_last(y) for y in pair)
    settings = op.stride, common, op.dilation, False, [0] * len(common), op.groups
    only = False, True, False
    return torch.ops.aten.convolution_backward(*laid, weight, None, *settings, only)[1]


def _convolved(op: ConvBase, x: torch.Tensor, *terms: torch.Tensor) -> Any:
    """Channels-last, the libraries copy neither the input nor the result."""
    return op.lower(x.to(memory_format=_CHANNELS_LAST[x.dim()]), *terms)


def _convolved_in_blocks(op: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    common, rest = symmetric_part(op.pads)
    blocked = padded(x, rest).to_mkldnn()
    return torch.conv3d(blocked, weight, bias, op.stride, common, op.dilation, op.groups).to_dense()


def _dense(x: torch.Tensor) -> torch.Tensor:
    """Torch's norms are slow on a window with gaps."""
    return channels_last(x) if is_channels_last(x) else x.contiguous()


def _normalized(x: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    mean, scale, shift = terms.movedim(-1, 0).contiguous().unbind()
    if len(terms) > 1:
        return torch.addcmul(shift, x - mean, scale).to(x.dtype)
    # Torch's kernel takes one pass in each direction, but the mean for a constant. So that also
    # goes into the shift, where it changes no value.
    fixed = mean.detach()
    shift = torch.addcmul(shift, fixed - mean, scale)
    weight, bias, fixed = (each.view(-1) for each in (scale, shift, fixed))
    ones = torch.ones_like(fixed)
    return torch.native_batch_norm(_dense(x), weight, bias, fixed, ones, False, 0.0, 0.0)[0]


def _drawn(draw: Draw, device: Device, drawn: Drawn, *args: Any) -> tuple[Any, ...]:
    """The generator is left as it was."""
    generator, op = device.generator(), draw.op
    before = generator.get_state()
    generator.set_state(drawn.state)
    try:
        if isinstance(op, DropoutMask):
            return device.dropout_mask(op), Drawn(generator.get_state())
        assert isinstance(op, Foreign)
        made = op.on_device(device.name).lower(*args)
        results = made if isinstance(op.result, AbstractTuple) else (made,)
        return *results, Drawn(generator.get_state())
    finally:
        generator.set_state(before)


class Uncomputed(TorchDispatchMode):
    """A convolution that autograd records as ever, but whose numbers nothing will read."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # dynamo is off already, and the wrapper is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.convolution.default or args[0].is_mkldnn:
            return func(*args, **(kwargs or {}))
        x, weight, _, *settings = args
        hashable = (tuple(each) if isinstance(each, list) else each for each in settings)
        return x.new_empty(()).expand(_convolved_shape(x.shape, weight.shape, *hashable))


@functools.lru_cache(maxsize=4096)
def _convolved_shape(x: torch.Size, weight: torch.Size, *settings: Hashable) -> torch.Size:
    operands = (torch.empty(shape, device="meta") for shape in (x, weight))
    shape: torch.Size = torch.ops.aten.convolution.default(*operands, None, *settings).shape
    return shape


def _uncomputed(convolve: Callable[..., Any], *args: Any) -> Any:
    with Uncomputed():
        return convolve(*args)
