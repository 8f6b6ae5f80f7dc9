"""The statistics of a norm as two sums that one kernel can gather."""

from __future__ import annotations

import math

import torch

from anfopt.ir import AnfNode, CNode, Parameter, ValueNode
from anfopt.ops import Cast, Concat, Moments, Op, Pointwise, Reduce, Reshape, Slice

_SAMPLES = 64


def moments_as_sums(node: CNode) -> AnfNode:
    """Moments from the sums of `x - shift` and of its square.

    The shift is the mean of a sample spread over the reduced axes. It lies close to the true mean,
    so subtracting the square of the one sum from the other cancels few digits.
    """
    assert isinstance(node.callee, Moments)
    (x,), axes, wide = node.args, node.callee.axes, node.tensor.dtype
    sizes = x.tensor.sizes

    def new(op: Op | str, *args: AnfNode | float) -> CNode:
        operands = [arg if isinstance(arg, AnfNode) else ValueNode(arg) for arg in args]
        return node.like(Pointwise(op) if isinstance(op, str) else op, operands)

    sample, wanted = x, _SAMPLES
    for left, axis in enumerate(sorted(axes, key=sizes.__getitem__), -len(axes)):
        if (step := sizes[axis] // math.ceil(wanted ** (-1 / left))) > 1:
            sample = new(Slice(axis, step // 2, sizes[axis], step), sample)
        wanted = math.ceil(wanted / sample.tensor.sizes[axis])
    taken, count = (math.prod(t.tensor.sizes[axis] for axis in axes) for t in (sample, x))
    shift = new(Reduce(axes, divisor=taken, dtype=wide), sample)
    offsets = new("sub", x if x.tensor.dtype == wide else new(Cast(wide), x), shift)
    total, squares = new(Reduce(axes), offsets), new(Reduce(axes), new("square", offsets))
    drift = new("div", total, count)
    spread = new("clamp_min", new("sub", squares, new("mul", total, drift)), 0)
    column = (*total.tensor.sizes, 1)
    counts = Parameter.weight("count", torch.full(column, count, dtype=wide, device="cpu"))
    columns = [new(Reshape(column), each) for each in (new("add", shift, drift), spread)]
    return new(Concat(len(sizes)), counts, *columns)
