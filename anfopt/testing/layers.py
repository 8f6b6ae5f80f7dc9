"""The layers that random graphs are made of. A new operator is one more entry of `LAYERS`.

A layer extends a (batch, channel, *spatial) tensor into another of the same rank and dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import ops
from ..ir import AnfNode, CNode, MakeTuple, Parameter, TupleGetItem, weight_of
from .builder import Builder

_ACTIVATIONS: tuple[tuple[Any, ...], ...] = (
    ("relu",),
    ("leaky_relu", 0.2),
    ("hardtanh", 0.0, 6.0),
    ("hardtanh", -0.5, 1.0),
    ("sigmoid",),
    ("tanh",),
    ("silu",),
    ("gelu",),
    ("hardswish",),
    ("elu",),
    ("clamp", None, 0.75),
    ("add", 0.5),
    ("mul", -1.5),
    ("abs",),
)


def _window(b: Builder, size: int) -> tuple[int, int, int, tuple[int, int]]:
    """The kernel, stride, dilation and padding of a convolution that fits `size` rows."""
    kernel, stride = b.pick((3, 1, 3, 2, 4, 5)), b.pick((1, 1, 1, 2, 2, 3))
    dilation = b.pick((1, 1, 1, 2, 3))
    reach = dilation * (kernel - 1)
    before = b.pick((reach // 2, reach // 2, 0, 1, reach + 1))
    after = b.integer(0, reach + 2) if b.chance(4) else before
    return kernel, stride, dilation, (before, max(after, reach + 1 - size - before))


def _groups(b: Builder, channels: int) -> int:
    channels = channels // b.width if channels % b.width == 0 else channels
    return b.pick([1, *(n for n in range(1, channels + 1) if channels % n == 0)])


def _bias(b: Builder, x: AnfNode, channels: int) -> list[AnfNode]:
    return [] if b.chance(4) else [b.weight(x, [channels])]


def conv(b: Builder, x: AnfNode, groups: int = 0) -> AnfNode:
    _, cin, *sizes = x.tensor.sizes
    groups = groups or _groups(b, cin)
    cout = groups * b.integer(1, max(2, 6 // groups)) * (b.width if groups < cin else 1)
    kernel, stride, dilation, pads = zip(*(_window(b, size) for size in sizes), strict=True)
    weight = b.weight(x, (cout, cin // groups, *kernel), cin // groups * math.prod(kernel))
    return b.add(ops.Conv(stride, pads, dilation, groups), x, weight, *_bias(b, x, cout))


def depthwise(b: Builder, x: AnfNode) -> AnfNode:
    return conv(b, x, x.tensor.sizes[1])


def conv_transpose(b: Builder, x: AnfNode) -> AnfNode:
    _, cin, *sizes = x.tensor.sizes
    groups = _groups(b, cin)
    cout = groups * b.integer(1, max(1, 4 // groups)) * b.width
    axes = []
    for size in sizes:
        k, s, d = b.pick((2, 3, 4, 1)), b.pick((2, 1, 3)), b.pick((1, 1, 2))
        crop = b.integer(0, min(3, ((size - 1) * s + d * (k - 1)) // 2))
        axes.append((k, s, d, (crop, crop - b.integer(0, max(s, d) - 1))))
    kernel, stride, dilation, pads = zip(*axes, strict=True)
    fan_in = max(1, cin // groups * math.prod(kernel) // math.prod(stride))
    weight = b.weight(x, (cin, cout // groups, *kernel), fan_in)
    return b.add(ops.ConvTranspose(stride, pads, dilation, groups), x, weight, *_bias(b, x, cout))


def _pool_window(b: Builder, x: AnfNode) -> tuple[Any, Any, Any, bool]:
    kernel = tuple(min(size, b.pick((2, 3, 1, 4))) for size in x.tensor.sizes[2:])
    stride = tuple(b.pick((2, 1, 3)) for _ in kernel)
    return kernel, stride, tuple((b.integer(0, k // 2),) * 2 for k in kernel), b.chance(3)


def max_pool(b: Builder, x: AnfNode) -> AnfNode:
    kernel, stride, pads, ceil_mode = _pool_window(b, x)
    pairs = zip(kernel, x.tensor.sizes[2:], strict=True)
    dilation = tuple(b.pick((1, 1, 2)) if size > 2 * k else 1 for k, size in pairs)
    return b.add(ops.MaxPool(kernel, stride, pads, ceil_mode, dilation), x)


def avg_pool(b: Builder, x: AnfNode) -> AnfNode:
    if x.tensor.rank == 5 and x.tensor.dtype.itemsize == 2:  # torch has no such CPU kernel
        return max_pool(b, x)
    divisor = 3 if x.tensor.rank > 3 and b.chance(5) else None
    return b.add(ops.AvgPool(*_pool_window(b, x), b.chance(), divisor), x)


def batch_norm(b: Builder, x: AnfNode) -> AnfNode:
    vectors = [b.weight(x, x.tensor.sizes[1:2], positive=i == 1) for i in range(4)]
    return b.add(ops.BatchNorm(b.pick((1e-5, 0.1))), x, *vectors)


def group_norm(b: Builder, x: AnfNode) -> AnfNode:
    batch, channels, *_ = x.tensor.sizes
    groups = _groups(b, channels)
    if x.tensor.numel < 8 * batch * groups:  # the variance of a few values is ill-conditioned
        return batch_norm(b, x)
    return b.add(ops.GroupNorm(groups), x, b.weight(x, [channels]), b.weight(x, [channels]))


def activation(b: Builder, x: AnfNode) -> AnfNode:
    name, *scalars = b.pick(_ACTIVATIONS)
    return b.add(ops.Pointwise(name), x, *scalars)


def broadcast(b: Builder, x: AnfNode) -> AnfNode:
    """Combine with a weight, or with a single row of `x`, that spans only some of the axes."""
    other: AnfNode
    if b.chance(4):
        other = b.add(ops.Slice(b.integer(0, x.tensor.rank - 1), 0, 1), x)
        return b.add(ops.Pointwise("add"), x, other)
    sizes = x.tensor.sizes[b.integer(0, x.tensor.rank) :]
    other = b.weight(x, [size if b.chance() else 1 for size in sizes])
    op = ops.Pointwise(b.pick(("add", "mul", "sub", "maximum")))
    return b.add(op, *((other, x) if b.chance(3) else (x, other)))


def cast(b: Builder, x: AnfNode) -> AnfNode:
    wide = torch.float32 if x.tensor.dtype.itemsize == 2 else torch.float64
    return b.add(ops.Cast(x.tensor.dtype), activation(b, b.add(ops.Cast(wide), x)))


def pad(b: Builder, x: AnfNode) -> AnfNode:
    sizes = x.tensor.sizes[b.pick((2, 2, 1, x.tensor.rank - 1)) :]
    pads = tuple(tuple(b.pick((1, 0, 2, 4, -(size > 2))) for _ in "ab") for size in sizes)
    return b.add(ops.Pad(tuple((p[0], p[1]) for p in pads), b.pick((0.0, 0.0, 1.5))), x)


def upsample(b: Builder, x: AnfNode) -> AnfNode:
    return b.add(ops.Upsample(tuple(b.pick((2, 1, 3)) for _ in x.tensor.sizes[2:])), x)


def pixel_shuffle(b: Builder, x: AnfNode) -> AnfNode:
    if x.tensor.rank != 4:
        return upsample(b, x)
    factor = b.pick((2, 3))
    return b.add(ops.PixelShuffle(factor), _same_size(b, x, factor**2 * b.integer(1, 2)))


def slice_rows(b: Builder, x: AnfNode) -> AnfNode:
    axis = b.integer(0, x.tensor.rank - 1)
    size = x.tensor.sizes[axis]
    start, stop = b.integer(0, size // 3), size - b.integer(0, size // 3)
    return b.add(ops.Slice(axis, start, stop, b.pick((1, 1, 2, 3))), x)


def permute(b: Builder, x: AnfNode) -> AnfNode:
    """A step in another order of the axes, then back or with the spatial axes reversed."""
    axes = list(range(x.tensor.rank))
    order = [0, *axes[2:], 1]
    inner = activation(b, b.add(ops.Permute(tuple(order)), x))
    wanted = [0, 1, *reversed(axes[2:])] if b.chance(3) else axes
    return b.add(ops.Permute(tuple(map(order.index, wanted))), inner)


def reshape(b: Builder, x: AnfNode) -> AnfNode:
    """A channel shuffle, or a step with the spatial axes flattened."""
    batch, channels, *sizes = x.tensor.sizes
    if b.chance():
        inner = activation(b, b.add(ops.Reshape((batch, channels, math.prod(sizes))), x))
    else:
        groups = _groups(b, channels)
        inner = b.add(ops.Reshape((batch, groups, channels // groups, *sizes)), x)
        inner = b.add(ops.Permute((0, 2, 1, *range(3, inner.tensor.rank))), inner)
    return b.add(ops.Reshape(x.tensor.sizes), inner)


def _same_size(b: Builder, x: AnfNode, cout: int) -> AnfNode:
    """A convolution that keeps the spatial extents."""
    _, cin, *sizes = x.tensor.sizes
    k, d, count = b.pick((3, 1, 2)), b.pick((1, 1, 2)), len(sizes)
    reach = d * (k - 1)
    op = ops.Conv((1,) * count, ((reach // 2, reach - reach // 2),) * count, (d,) * count)
    return b.add(op, x, b.weight(x, (cout, cin, *[k] * count), cin * k**count), *_bias(b, x, cout))


def conv_block(b: Builder, x: AnfNode) -> AnfNode:
    return activation(b, batch_norm(b, conv(b, pad(b, x) if b.chance(3) else x)))


def residual(b: Builder, x: AnfNode) -> AnfNode:
    branch = x
    for _ in range(b.integer(1, 2)):
        branch = _same_size(b, branch, x.tensor.sizes[1])
        branch = activation(b, branch) if b.chance() else branch
    add = ops.Pointwise("add", b.pick(((), (), (("alpha", 2),))))
    return b.add(add, *((x, branch) if b.chance() else (branch, x)))


def skip(b: Builder, x: AnfNode) -> AnfNode:
    """One level of a U-Net: down, a convolution, up, and a concat with what went in."""
    sizes = x.tensor.sizes
    twos, none = (2,) * (len(sizes) - 2), ((0, 0),) * (len(sizes) - 2)
    y = _same_size(b, b.add(ops.MaxPool(twos, twos, none, True), x), b.integer(1, 4))
    y = b.add(ops.Upsample(twos), y)
    for axis, size in enumerate(sizes):
        if axis > 1 and size % 2:
            y = b.add(ops.Slice(axis, 0, size), y)
    return b.add(ops.Concat(1), x, y)


def gate(b: Builder, x: AnfNode) -> AnfNode:
    """Scale by a statistic of whole axes, as squeeze-and-excitation does."""
    axes = b.pick((tuple(range(2, x.tensor.rank)), (1,), (2,)))
    statistic = b.add(ops.Reduce(axes, b.pick(("mean", "max", "min"))), x)
    return b.add(ops.Pointwise("mul"), x, b.add(ops.Pointwise("sigmoid"), statistic))


def join(b: Builder, x: AnfNode) -> AnfNode:
    """Meet an earlier tensor that lines up, which may be `x` itself."""
    if b.chance():
        other = b.pick([t for t in b.tensors if t.abstract == x.abstract])
        if b.chance():
            return b.add(ops.Pointwise("mul"), x, b.add(ops.Pointwise("sigmoid"), other))
        return b.add(ops.Pointwise("add"), x, other)
    axis = b.pick((1, *range(x.tensor.rank)))
    fits = [t for t in b.tensors if t.tensor.resized(axis, 0) == x.tensor.resized(axis, 0)]
    return b.add(ops.Concat(axis), x, *(b.pick(fits) for _ in range(b.integer(1, 2))))


def pad_mode(b: Builder, x: AnfNode) -> AnfNode:
    mode = b.pick(("reflect", "replicate", "circular"))
    pads = []
    for size in x.tensor.sizes[b.pick((2, 2, 1, x.tensor.rank - 1)) :]:
        most = {"reflect": size - 1, "circular": size}.get(mode, 5)
        amounts = (1, 0, 2, 5, -(size > 2 and mode != "circular"))
        pads.append((min(b.pick(amounts), most), min(b.pick(amounts), most)))
    return b.add(ops.Pad(tuple(pads), mode=mode), x)


def resize(b: Builder, x: AnfNode) -> AnfNode:
    axes = []
    for size in x.tensor.sizes[2:]:
        scale = b.pick((2.0, 0.5, 1.0, 1.5, 3.0, 4 / 3, 0.7, 1.3))
        resized = max(1, int(size * scale))
        axes.append(ops.Sampling(size, resized, scale if b.chance() else None))
    how: tuple[Any, ...] = b.pick(
        (
            ("half_pixel", "round_prefer_ceil"),
            ("align_corners", "round_prefer_floor"),
            ("asymmetric", "floor"),
            ("pytorch_half_pixel", "ceil"),
            ("half_pixel_symmetric", "floor", -0.5),
        )
    )
    return b.add(ops.Resize(tuple(axes), b.pick(("linear", "cubic", "nearest")), *how), x)


def take(b: Builder, x: AnfNode) -> AnfNode:
    axis = b.integer(1, x.tensor.rank - 1)
    size, shift = x.tensor.sizes[axis], b.pick((0, 1, -1))
    count = max(1, int(size * b.pick((2, 0.5, 1.3))))
    rows = (torch.arange(count) * size // count + shift).clamp(0, size - 1)
    table = Parameter.weight("rows", rows)
    return b.add(ops.Take(axis, tuple(rows.tolist())), x, table)


def pixel_unshuffle(b: Builder, x: AnfNode) -> AnfNode:
    if x.tensor.rank != 4:
        return max_pool(b, x)
    factor = b.pick((2, 3))
    pads = tuple((0, -size % factor) for size in x.tensor.sizes[2:])
    return b.add(ops.PixelUnshuffle(factor), b.add(ops.Pad(pads), _same_size(b, x, 2)))


def perceptron(b: Builder, x: AnfNode) -> AnfNode:
    """LayerNorm and Linear over the channels, as in ConvNeXt."""
    rank, cin, cout = x.tensor.rank, x.tensor.sizes[1], b.integer(1, 6)
    y = b.add(ops.Permute((0, *range(2, rank), 1)), x)
    if b.chance():
        y = b.add(ops.LayerNorm(1, 0.1), y, b.weight(x, [cin]), b.weight(x, [cin]))
    if b.chance(3):
        y = b.add(ops.MatMul(), y, b.weight(x, (cin, cout), cin))
    else:
        y = b.add(ops.Linear(), y, b.weight(x, (cout, cin), cin), *_bias(b, x, cout))
    return b.add(ops.Permute((0, rank - 1, *range(1, rank - 1))), y)


def lanewise(b: Builder, x: AnfNode) -> AnfNode:
    axis = b.pick((1, 1, x.tensor.rank - 1))
    return b.add(b.pick((ops.Softmax(axis), ops.Softmax(axis, True), ops.Flip(axis))), x)


def expand(b: Builder, x: AnfNode) -> AnfNode:
    row = b.add(ops.Slice(b.integer(0, x.tensor.rank - 1), 0, 1), x)
    return b.add(ops.Concat(1), x, b.add(ops.Expand(x.tensor.sizes), row))


def attention(b: Builder, x: AnfNode) -> AnfNode:
    """Every position attends to a few keys, in one operator or spelled out."""
    batch, channels, *sizes = x.tensor.sizes
    count = math.prod(sizes)
    q = b.add(ops.Permute((0, 2, 1)), b.add(ops.Reshape((batch, channels, count)), x))
    k = b.add(ops.Slice(1, 0, count, -(-count // 12)), q)
    if b.chance(3):
        scores = b.add(ops.MatMul(), q, b.add(ops.Permute((0, 2, 1)), k))
        y = b.add(ops.MatMul(), b.add(ops.Softmax(2), scores), k)
    else:
        causal = b.pick((None, None, 0))
        shape = (b.pick((count, 1)), k.tensor.sizes[1])
        mask = [b.weight(x, shape)] if causal is None and b.chance() else []
        y = b.add(ops.Attention(b.pick((None, 0.3)), causal), q, k, activation(b, k), *mask)
    return b.add(ops.Reshape(x.tensor.sizes), b.add(ops.Permute((0, 2, 1)), y))


def idle(b: Builder, x: AnfNode) -> AnfNode:
    """Steps that change nothing, alone or together."""
    tensor, axis = x.tensor, b.integer(0, x.tensor.rank - 1)
    order = b.order(tensor.rank)
    back = ops.Permute(tuple(map(order.index, range(tensor.rank))))
    steps: tuple[Callable[[AnfNode], AnfNode], ...] = (
        lambda y: b.add(ops.Pointwise(b.pick(("mul", "div"))), y, 1),
        lambda y: b.add(ops.Pointwise(b.pick(("add", "sub"))), y, 0.0),
        lambda y: b.add(ops.Cast(tensor.dtype), b.add(ops.Cast(torch.float64), y)),
        lambda y: b.add(ops.Slice(axis, 0, tensor.sizes[axis]), y),
        lambda y: b.add(ops.Pad(((0, 0),)), b.add(ops.Expand(tensor.sizes), y)),
        lambda y: b.add(back, b.add(ops.Permute(order), y)),
        lambda y: b.add(ops.Reshape(tensor.sizes), b.add(ops.Reshape((1, tensor.numel)), y)),
        lambda y: b.add(TupleGetItem(1), b.add(MakeTuple(), activation(b, y), y)),
    )
    for _ in range(b.integer(1, 3)):
        x = b.pick(steps)(x)
    return x


def scaled_conv(b: Builder, x: AnfNode) -> AnfNode:
    """A convolution, then arithmetic with constants per channel, some of them computed."""
    y = conv_transpose(b, x) if b.chance(3) else conv(b, x)
    for _ in range(b.integer(1, 2)):
        c: AnfNode = b.weight(x, (y.tensor.sizes[1], *[1] * (y.tensor.rank - 2)))
        c = b.add(ops.Pointwise("tanh"), c) if b.chance(3) else c
        fn = b.pick(("mul", "add", "sub", "div"))
        y = b.add(ops.Pointwise(fn), *((c, y) if fn != "div" and b.chance(3) else (y, c)))
    return y


def twice(b: Builder, x: AnfNode) -> AnfNode:
    """The same convolution two times over, at times with a copy of its weights."""
    first = conv(b, x)
    assert isinstance(first, CNode) and isinstance(first.callee, ops.Conv)
    weights = [
        Parameter.weight(f"{arg.name}_copy", weight.load().clone()) if b.chance() else arg
        for arg in first.args[1:]
        if (weight := weight_of(arg))
    ]
    second = b.add(first.callee, x, *weights)
    return b.add(ops.Pointwise("add"), first, b.add(ops.Pointwise("tanh"), second))


LAYERS: dict[str, Callable[[Builder, AnfNode], AnfNode]] = {
    "conv": conv,
    "depthwise": depthwise,
    "conv_transpose": conv_transpose,
    "conv_block": conv_block,
    "activation": activation,
    "residual": residual,
    "skip": skip,
    "gate": gate,
    "join": join,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "batch_norm": batch_norm,
    "group_norm": group_norm,
    "broadcast": broadcast,
    "cast": cast,
    "pad": pad,
    "upsample": upsample,
    "pixel_shuffle": pixel_shuffle,
    "slice": slice_rows,
    "permute": permute,
    "reshape": reshape,
    "pad_mode": pad_mode,
    "resize": resize,
    "take": take,
    "pixel_unshuffle": pixel_unshuffle,
    "perceptron": perceptron,
    "lanewise": lanewise,
    "expand": expand,
    "attention": attention,
    "idle": idle,
    "scaled_conv": scaled_conv,
    "twice": twice,
}

SIZE_FREE = tuple(
    """
    conv depthwise conv_transpose conv_block activation residual gate join max_pool avg_pool
    batch_norm group_norm pad upsample pixel_shuffle permute pad_mode perceptron lanewise
    scaled_conv twice
    """.split()  # noqa: SIM905
)
"""The layers that hold no extent of their input but its channels, and so take other sizes too."""
