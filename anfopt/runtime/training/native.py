"""Convolutions and their input gradients on anfopt's own CPU kernels.

Weights change from step to step, and packed they are up to five times as large. So an action packs
those that it reads, as far as its plan has room to spare, and drops them when it ends.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from ...ir import AbstractTensor, CNode, Parameter, Weight
from ...ops import Conv, ConvBase, ConvTranspose
from ...ops.conv import is_finite
from ..compiler import chosen_kernels
from ..cpu import subpixel
from ..cpu.native.batch import Batch, on_heap
from ..cpu.native.convolution import Choice, Convolution
from ..cpu.native.epilogue import Epilogue
from ..cpu.native.library import library
from ..cpu.pieces import pieces_of
from ..weights import Weights

Kernel = Callable[..., Any]


class _Packs:
    """The kernels of one action. Their weights may take `room` bytes."""

    def __init__(self, room: float) -> None:
        self._room, self._weights = room, Weights()
        self._packed: dict[Hashable, tuple[list[Parameter], Choice] | None] = {}
        self._kernels: dict[Hashable, Batch] = {}

    def kernel(self, layer: Layer, is_back: bool, *terms: torch.Tensor) -> Batch | None:
        """The steps of a loop have layers of their own, but share their packed weights."""
        op, x = layer.backward if is_back else layer.forward
        axes = zip(x.tensor.sizes[2:], op.pads, strict=True)
        is_flat = tuple(axis == (1, (0, 0)) for axis in axes)  # a kernel may leave such an axis out
        places = tuple((each.data_ptr(), each.shape, each.stride()) for each in terms)
        key: Hashable = op.type_name, op.stride, op.dilation, op.groups, is_back, is_flat, places
        if key not in self._packed:
            is_turned = is_back and type(op) is type(layer.op)
            self._packed[key] = self._chosen(op, x, terms, is_turned)
        if not (packed := self._packed[key]):
            return None
        if (key, layer) not in self._kernels:
            node, order = CNode(op, [x, *packed[0]]), tuple(range(x.tensor.rank))
            operands = [pieces_of(x, order, set())]
            launch = self._convolution(node).launch(packed[1], Epilogue(order), operands)
            self._kernels[key, layer] = Batch({node: launch}, [node], {}, on_heap)
        return self._kernels[key, layer]

    def _chosen(
        self, op: ConvBase, x: Parameter, terms: Sequence[torch.Tensor], is_turned: bool
    ) -> tuple[list[Parameter], Choice] | None:
        """The fastest algorithm, if there is room. Its constants hold the `terms`, so no other
        tensor takes their address. A weight that is not finite would make a NaN of padding."""
        weights = [_turned(terms[0].detach(), op.groups)] if is_turned else terms
        constants = [Parameter.weight("term", each) for each in weights]
        node = CNode(op, [x, *constants])
        if terms[0].nbytes > self._room or not subpixel.suits(node) or not is_finite(terms[0]):
            return None
        convolution = self._convolution(node)
        if not (choice := convolution.agreed(winograd=chosen_kernels() == "auto")):
            return None
        direct = convolution.agreed(winograd=False) or choice  # Winograd falls back on that
        layouts, machine = map(convolution.geometry, {choice, direct}), convolution.library.machine
        size = sum(4 * each.panels * each.panel_floats(machine.lanes) for each in layouts)
        if (size := max(size, terms[0].nbytes)) > self._room:
            return None
        self._room -= size
        return constants, choice

    def _convolution(self, node: CNode) -> Convolution:
        found = library()
        assert found is not None
        return Convolution(node, found, self._weights)


_packs = contextvars.ContextVar[_Packs]("packs")


@contextlib.contextmanager
def packing(room: float) -> Iterator[None]:
    """Around an action."""
    token = _packs.set(_Packs(room))
    try:
        yield
    finally:
        _packs.reset(token)


def _turned(weight: torch.Tensor, groups: int) -> Weight:
    """Inputs and outputs change places in each group, and the taps run backwards."""
    turned, taps = weight.unflatten(0, (groups, -1)).transpose(1, 2), list(range(2, weight.dim()))
    like = AbstractTensor(weight.dtype, (groups * turned.shape[1], *turned.shape[2:]))
    return Weight(like, lambda: turned.flatten(0, 1).flip(taps))


def is_offered() -> bool:
    return chosen_kernels() != "library" and library() is not None


class Layer:
    """A convolution node. It runs as `plain` where there is no kernel, or no room for its weights.

    `of_weight` gives the gradient of an ordinary convolution's weight, from the operator, the
    gradient of its result, and its operands. The result is left empty unless it `is_read`.
    """

    def __init__(self, node: CNode, plain: Kernel, of_weight: Kernel, is_read: bool) -> None:
        op, (x, weight, *_) = node.callee, (arg.tensor for arg in node.args)
        assert isinstance(op, ConvBase)
        self.op, self._plain, self._of_weight, self._is_read = op, plain, of_weight, is_read
        self.forward = op, Parameter("x", x)
        self.backward = _adjoint(op, x, weight, node.tensor), Parameter("gradient", node.tensor)

    def __call__(self, x: torch.Tensor, *terms: torch.Tensor) -> Any:
        packs = _packs.get()
        ahead = packs.kernel(self, False, *terms) if self._is_read else self._unfilled
        back = packs.kernel(self, True, terms[0]) if ahead and x.requires_grad else None
        if not ahead or (x.requires_grad and not back):
            return self._plain(x, *terms)
        if not torch.is_grad_enabled():
            return ahead(x)
        return _Convolved.apply(ahead, back, self._weight_gradient, x, *terms)

    def _unfilled(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(()).expand(self.backward[1].tensor.sizes)

    def _weight_gradient(self, given: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> Any:
        if isinstance(self.op, Conv):
            return self._of_weight(self.op, given, x, weight)
        return self._of_weight(self.backward[0], x, given, weight)


def _adjoint(
    op: ConvBase, x: AbstractTensor, weight: AbstractTensor, y: AbstractTensor
) -> ConvBase:
    """What makes the gradient of `x` from that of `y`. With no stride that is an ordinary
    convolution, of filters that are turned round, and Winograd's tiles apply."""
    if isinstance(op, ConvTranspose):
        return Conv(op.stride, op.pads, op.dilation, op.groups)
    reach = [d * (k - 1) for d, k in zip(op.dilation, weight.sizes[2:], strict=True)]
    if max(op.stride) == 1:
        pads = tuple((n - a, n - b) for n, (a, b) in zip(reach, op.pads, strict=True))
        return Conv(op.stride, pads, op.dilation, op.groups)
    axes = zip(op.pads, op.stride, reach, x.sizes[2:], y.sizes[2:], strict=True)
    pads = tuple((a, (made - 1) * s + n + 1 - a - read) for (a, _), s, n, read, made in axes)
    return ConvTranspose(op.stride, pads, op.dilation, op.groups)


class _Convolved(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ahead: Kernel, back: Kernel, of_weight: Kernel, *args: Any) -> Any:
        context.kernels = back, of_weight
        context.save_for_backward(*args[:2])
        return ahead(args[0])

    @staticmethod
    def backward(context: Any, given: torch.Tensor) -> Any:
        back, of_weight = context.kernels
        parts: tuple[Kernel, ...] = (
            lambda: back(given),
            lambda: of_weight(given, *context.saved_tensors),
            lambda: given.sum((0, *range(2, given.dim()))),
        )
        wanted = zip(context.needs_input_grad[3:], parts, strict=False)
        return None, None, None, *(part() if is_wanted else None for is_wanted, part in wanted)
