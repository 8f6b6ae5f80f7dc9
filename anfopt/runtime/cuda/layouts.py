"""The layout that tensor cores want, given to weights once instead of at every strip."""

from __future__ import annotations

import torch

from ...ir import CNode
from ...ops import ConvBase
from ..device import Device, Kernel, Scope


def wants_inner_channels(node: CNode) -> bool:
    """Whether it is a convolution that is run on channels-last operands."""
    op = node.callee
    return isinstance(op, ConvBase) and len(op.stride) > 1 and node.tensor.dtype.itemsize == 2


def with_weights_laid_out(
    kernels: dict[CNode, Kernel], device: Device, scope: Scope
) -> dict[CNode, Kernel]:
    """Torch copies a weight into the layout of the input, on each call that finds it in another."""
    return kernels | {
        node: _with_weight(node, kernel, scope)
        for node, kernel in kernels.items()
        if kernel.device == device and wants_inner_channels(node)
        if scope.weights.is_constant(node.args[1])
    }


def _with_weight(node: CNode, kernel: Kernel, scope: Scope) -> Kernel:
    place = list(kernel.operands).index(node.args[1])
    weight = scope.weights.placed(node.args[1], kernel.device.place, inner_channels=True)

    def run(*args: torch.Tensor) -> object:
        return kernel.run(*args[:place], weight, *args[place:])

    return Kernel(run, [*kernel.operands[:place], *kernel.operands[place + 1 :]], kernel.device)
