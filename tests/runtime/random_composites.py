"""Random graphs of the operators that kernels hold, with strided inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from hypothesis import strategies as st

from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph, MakeTuple, Parameter
from anfopt.ops import Cast, Expand, Pointwise, Reduce
from anfopt.ops.formulas import FLOATS
from anfopt.testing.builder import Builder

# Values stay positive and near 1, so that no sum cancels and the tolerance means something.
_UNARY = ("sigmoid", "sqrt", "tanh", "abs", "softplus", "log1p")
_BINARY = ("add", "mul", "maximum", "minimum")


@st.composite
def fusible_graphs(draw: st.DrawFn) -> tuple[FuncGraph, list[torch.Tensor]]:
    """Pointwise operators, broadcasts, casts and sums of odd sizes, and inputs for them."""
    b = Builder.drawing(draw)
    shape = [b.pick((3, 1, 2, 5, 7)) for _ in range(b.integer(1, 4))]
    shape[b.integer(0, len(shape) - 1)] = b.pick((13, 131, 4099 if len(shape) < 3 else 257))
    dtype = b.pick(FLOATS)
    shapes = [shape] + [
        [b.pick((n, 1)) for n in shape[b.integer(0, len(shape)) :]] for _ in range(b.integer(0, 2))
    ]
    inputs = [_strided(b, own, b.pick((dtype, *FLOATS))) for own in shapes]
    parameters = [Parameter(f"x{i}", AbstractTensor.of(x)) for i, x in enumerate(inputs)]
    whole, *others = (p if p.tensor.dtype == dtype else b.add(Cast(dtype), p) for p in parameters)
    values: list[AnfNode] = [whole]
    for _ in range(b.integer(1, 6)):
        x, other = values[-b.integer(1, min(2, len(values)))], b.pick([*others, *values])
        match b.pick(("binary", "unary", "scalar", "expand")):
            case "unary":
                values.append(b.add(Pointwise(b.pick(_UNARY)), x))
            case "scalar":
                values.append(b.add(Pointwise(b.pick(("add", "mul", "div"))), x, b.pick((1, 1.1))))
            case kind:
                other = b.add(Expand(tuple(shape)), other) if kind == "expand" else other
                values.append(b.add(Pointwise(b.pick(_BINARY)), x, other))

    def axes() -> tuple[int, ...]:
        return tuple(sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))

    usual = axes()
    outputs: list[AnfNode] = []
    for x in [values[-1], *(b.pick(values[1:]) for _ in range(b.integer(0, 2)))]:
        if b.chance(4):
            x = b.add(
                Cast(b.pick([t for t in FLOATS if t == dtype or t.itemsize < dtype.itemsize])), x
            )
        if not b.chance(4):
            kind = "mean" if x.tensor.dtype == torch.float16 else b.pick(("sum", "mean"))
            x = b.add(Reduce(axes() if b.chance(5) else usual, kind), x)
        outputs.append(x)
    return FuncGraph("random", parameters, CNode(MakeTuple(), outputs)), inputs


def _strided(b: Builder, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In any order of axes, at times with gaps that hold NaN."""
    order = b.order(len(shape))
    steps = [b.pick((1, 1, 2)) for _ in shape]
    sizes = [shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    x = torch.full(sizes, torch.nan, dtype=dtype)[tuple(slice(s - 1, None, s) for s in steps)]
    x = x.permute([order.index(axis) for axis in range(len(shape))])
    generator = torch.Generator().manual_seed(b.integer(0, 99))
    return x.copy_(torch.rand(shape, generator=generator, dtype=torch.float64) + 0.25)
