"""anfopt computes no gradients, and never drops one silently."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from ..errors import InputError


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise InputError(
            "a backward pass reached an output of anfopt, which computes no gradients: "
            "call the model under torch.no_grad(), or detach its output"
        )


def bar_backward(result: torch.Tensor) -> None:
    """Make `result` require a gradient, as it does in eager torch, and raise if it gets one."""
    with torch.enable_grad():
        _NoGradient.apply(result, torch.empty(0, device="cpu", requires_grad=True))


def require_no_gradient(inputs: Iterable[object]) -> None:
    """An input that comes only from anfopt's own outputs needs none: backward raises at those."""
    if not torch.is_grad_enabled():
        return
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    stack: list[Any] = [x.grad_fn for x in tensors]
    seen = set()
    while stack:
        step = stack.pop()
        if step is None or hasattr(step, "variable"):  # a leaf, which would get a gradient
            raise InputError(
                "anfopt computes no gradients, but an input requires them: "
                "call the model under torch.no_grad(), or detach the input"
            )
        if step not in seen and not isinstance(step, _NoGradient._backward_cls):
            seen.add(step)
            stack += (earlier for earlier, _ in step.next_functions if earlier is not None)
