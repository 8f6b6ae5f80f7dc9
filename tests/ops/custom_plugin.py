"""A plugin with an operator of each kind. Like compiled kernels, they need dense operands."""

from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

from anfopt import Excerpt, declare_pointwise, declare_region, declare_window
from anfopt.ops import Need


@custom_op("outside::snake", mutates_args=())
def snake(x: Tensor, alpha: Tensor) -> Tensor:
    assert x.is_contiguous()
    return x + torch.sin(alpha * x) ** 2 / alpha


@custom_op("outside::erode", mutates_args=())
def erode(x: Tensor, radius: int) -> Tensor:
    span = 2 * radius + 1
    windows = F.pad(x, [radius] * 4, "reflect").unfold(2, span, 1).unfold(3, span, 1)
    return windows.amin((4, 5))


@custom_op("outside::down", mutates_args=())
def down(weight: Tensor, x: Tensor, guide: Tensor) -> Tensor:
    return F.conv2d(F.pad(x * guide.sigmoid(), [1, 2, 1, 2], "replicate"), weight, stride=2)


@custom_op("outside::ramped", mutates_args=())
def ramped(x: Tensor, first_row: int = 0) -> Tensor:
    """Every row twice, plus a term that depends on its place."""
    rows = torch.arange(first_row, first_row + 2 * x.shape[2])
    return x.repeat_interleave(2, 2) + rows.cos()[:, None]


snake.register_fake(lambda x, alpha: x * alpha)
erode.register_fake(lambda x, radius: torch.empty_like(x))
down.register_fake(lambda weight, x, guide: F.conv2d(F.pad(x, [1, 2, 1, 2]), weight, stride=2))
ramped.register_fake(lambda x, first_row=0: torch.cat([x, x], 2))

declare_pointwise(snake)
declare_window("outside::erode", kernel=lambda call: (2 * call["radius"] + 1,) * 2)
declare_window(torch.ops.outside.down, (4, 4), stride=2, padding=[(1, 2)] * 2, over=["x", "guide"])


@declare_region(ramped)
def rows(call, axis, lo, hi):
    if axis != 2:
        return Excerpt({"x": Need(axis, lo, hi)}, first=lo)
    first, need = lo // 2 * 2, Need(2, lo // 2, (hi + 1) // 2)
    return Excerpt({"x": need}, first, Fraction(1, 2), {"first_row": call["first_row"] + first})
