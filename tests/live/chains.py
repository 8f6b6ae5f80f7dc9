"""Random models along time, as graphs that need no export, and ways to drive them."""

import random

import torch

import anfopt
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter, ShapeError, ValueNode
from anfopt.ops import (
    AvgPool,
    Concat,
    Conv,
    ConvTranspose,
    Expand,
    MaxPool,
    Pad,
    Permute,
    Pointwise,
    Reshape,
    Resize,
    Sampling,
    Slice,
    Softmax,
    Upsample,
    evaluate,
)
from anfopt.ops.recurrent import Recurrent

CHANNELS = 2


def rows(x):
    return x.tensor.sizes[2]


class Chain:
    """One seed gives the same layers at every length. Each keeps (1, CHANNELS, time)."""

    def __init__(self, seed, kinds=None, dtype=torch.float64):
        self.seed, self.dtype = seed, dtype
        self.kinds = kinds or [name for name in vars(Chain) if name.startswith("with_")]

    def graph(self, length):
        self.random, self.noise = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        y = x = Parameter("x", AbstractTensor(self.dtype, (1, CHANNELS, length)))
        made = [y := getattr(self, kind)(y) for kind in self.random.choices(self.kinds, k=4)]
        output = CNode(MakeTuple(), [y, made[1]]) if self.random.random() < 0.25 else y
        return FuncGraph("chain", [x], output)

    def offline(self, x):
        """None if the model cannot take this length."""
        try:
            return listed(evaluate(self.graph(x.shape[2]), [x]))
        except ShapeError:
            return None

    def weight(self, *sizes):
        values = torch.randn(sizes, generator=self.noise, dtype=self.dtype)
        return Parameter.weight("weight", values / 2)

    def pair(self, most):
        return self.random.randint(0, most), self.random.randint(0, most)

    def conv(self, x, kernel, stride=1, pads=(0, 0), dilation=1, kind=Conv):
        weights = self.weight(CHANNELS, CHANNELS, kernel), self.weight(CHANNELS)
        return CNode(kind((stride,), (pads,), (dilation,), 1), [x, *weights])

    def with_conv(self, x):
        kernel, stride, dilation = (self.random.randint(1, n) for n in (4, 3, 3))
        return self.conv(x, kernel, stride, self.pair(5), dilation)

    def with_transposed(self, x):
        stride, (before, after) = self.random.randint(1, 3), self.pair(3)
        kernel = self.random.randint(1, 5)
        return self.conv(x, kernel, stride, (before, after - 1), kind=ConvTranspose)

    def with_pad(self, x):
        mode = self.random.choice(["constant", "reflect", "replicate"])
        pad = Pad((self.pair(4),), 0.5 * (mode == "constant"), mode)
        return self.conv(CNode(pad, [x]), self.random.randint(1, 4))

    def with_crop(self, x):
        before, after = self.pair(2)
        return CNode(Slice(2, before, rows(x) - after), [self.conv(x, 1)])

    def with_pool(self, x):
        kind, stride = self.random.choice([MaxPool, AvgPool]), self.random.randint(1, 3)
        pad, ceil_mode = self.random.randint(0, 1), kind is MaxPool and self.random.random() < 0.5
        return CNode(kind((3,), (stride,), ((pad, pad),), ceil_mode), [x])

    def with_resize(self, x):
        mode, factor = self.random.choice(["nearest", "linear"]), self.random.randint(2, 4)
        if mode == "nearest":
            return CNode(Upsample((factor,)), [x])
        return CNode(Resize((Sampling(rows(x), rows(x) * factor),), mode), [x])

    def with_residual(self, x):
        dilation, before = self.random.randint(1, 3), self.random.randint(0, 2)
        pads = before * dilation, (2 - before) * dilation
        y = self.conv(CNode(Pointwise("tanh"), [x]), 3, 1, pads, dilation)
        return CNode(Pointwise("add"), [x, y])

    def with_skip(self, x):
        down = self.conv(x, 4, 2, self.random.choice([(1, 1), (2, 0)]))
        up = self.conv(down, 4, 2, self.random.choice([(1, 1), (0, 2)]), kind=ConvTranspose)
        return CNode(
            Conv((1,), ((0, 0),), (1,), 1), [CNode(Concat(1), [x, up]), self.weight(2, 4, 1)]
        )

    def with_shuffle(self, x):
        wide = CNode(Concat(1), [x, self.conv(x, 1)])
        parts = CNode(Reshape((1, CHANNELS, 2, rows(x))), [wide])
        return CNode(Reshape((1, CHANNELS, 2 * rows(x))), [CNode(Permute((0, 1, 3, 2)), [parts])])

    def with_transposes(self, x):
        y = CNode(Softmax(2, False), [CNode(Permute((0, 2, 1)), [x])])
        return CNode(Permute((0, 2, 1)), [CNode(Pointwise("mul"), [y, ValueNode(3.0)])])

    def with_recurrence(self, x):
        cells = {"lstm": 4, "gru": 3, "gru_reset_first": 3, "rnn_tanh": 1}
        cell, gates = self.random.choice(list(cells.items()))
        state = self.weight(1 + (cell == "lstm"), 1, CHANNELS)
        weights = [self.weight(gates * CHANNELS, *size) for size in ([CHANNELS],) * 2 + ([],) * 2]
        y = CNode(Recurrent(cell), [CNode(Permute((2, 0, 1)), [x]), state, *weights])
        return CNode(Permute((1, 2, 0)), [y])

    def with_repeated_ends(self, x):
        first, last = (CNode(Slice(2, n, n + 1), [x]) for n in (0, rows(x) - 1))
        parts = [CNode(Expand((1, CHANNELS, 2)), [first]), x, last]
        return self.conv(CNode(Concat(2), parts[: self.random.randint(2, 3)]), 3)

    def with_constant(self, x):
        spread = CNode(Expand((1, CHANNELS, rows(x))), [self.weight(1, CHANNELS, 1)])
        return CNode(Pointwise("mul"), [x, spread])


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def joined(parts, axis=-1):
    return [torch.cat(each, axis) for each in zip(*map(listed, parts), strict=True)]


def streamed(live, x, sizes, axis=-1, out_axis=-1):
    """The outputs for `x`, pushed in chunks whose lengths `sizes()` gives."""
    live.reset()
    parts, start = [], 0
    while start < x.shape[axis]:
        size = min(sizes(), x.shape[axis] - start)
        parts.append(live.push(x.narrow(axis, start, size)))
        start += size
    return joined([*parts, live.flush()], out_axis)


def assert_same(got, want):
    for a, b in zip(got, listed(tuple(want) if isinstance(want, list) else want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        tolerance = 1e-10 if b.dtype == torch.float64 else 1e-4
        assert (a - b).abs().max() <= tolerance * b.abs().max()


def stream_of(chain, length=288):
    example = torch.zeros(1, CHANNELS, 0, dtype=chain.dtype)
    graphs = (chain.graph(n) for n in range(length, 2 * length) if takes(chain, n))
    return anfopt.stream(next(graphs), example)


def takes(chain, length):
    try:
        chain.graph(length)
    except ShapeError:
        return False
    return True
