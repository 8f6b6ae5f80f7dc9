"""Operators that compute each element from the same element of each broadcast operand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractScalar, AbstractTensor, Dim, ShapeError, Shares, as_tensor
from .base import Need, Op, Piece, extent, passed_through, per_channel, require, tensors
from .tracers import unwatched

POINTWISE_FUNCTIONS = frozenset(
    """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min cos cosh div elu eq erf erfc exp
    exp2 expm1 floor floor_divide fmax fmin fmod frac ge gelu gt hardshrink hardsigmoid hardswish
    hardtanh hypot isfinite isinf isnan le leaky_relu lerp log log10 log1p log2 log_sigmoid
    logaddexp logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mish mul nan_to_num ne neg pow reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid
    sign silu sin sinc sinh softplus softshrink sqrt square sub tan tanh threshold trunc where
    _prelu_kernel
    """.split()  # noqa: SIM905
)

_MASKS = {"where": 0, "masked_fill": 1}
"""The operand that stays boolean."""
_TEMPORARIES = {"isfinite": 2, "isinf": 1, "log_sigmoid": 2}
"""How many tensors of its operand's size a function makes on the way."""


def broadcast(shapes: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    result: list[Dim] = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        dims = list(dict.fromkeys(s[-back] for s in shapes if len(s) >= back and s[-back] != 1))
        known = [n for n in dims if isinstance(n, int)]
        require(len(known) <= 1, f"shapes {', '.join(map(str, shapes))} do not broadcast")
        result.append(known[0] if known else None if len(dims) > 1 else (*dims, 1)[0])
    return tuple(result)


def broadcast_needs(
    axis: int, lo: int, hi: int, inputs: Sequence[Abstract], rank: int
) -> tuple[Need | None, ...]:
    """The same rows of each operand that spans `axis` of a result of this rank."""
    needs: list[Need | None] = []
    for operand in inputs:
        own = axis - rank + operand.rank if isinstance(operand, AbstractTensor) else -1
        needs.append(Need(own, lo, hi) if own >= 0 and extent(operand, own) != 1 else None)
    return tuple(needs)


@attrs.frozen
class Pointwise(Op):
    """The ATen function `fn`, with torch's broadcasting and type promotion.

    Operands are its positional arguments, scalars and None included: `hardtanh(x, 0.0, 6.0)`.
    `options` are its keyword-only arguments: `(("alpha", 2),)`.
    """

    fn: str
    options: tuple[tuple[str, bool | int | float | str | None], ...] = ()

    @property
    def type_name(self) -> str:
        return "PReLU" if self.fn == "_prelu_kernel" else self.fn.title().replace("_", "")

    @property
    def function(self) -> Callable[..., torch.Tensor]:
        return functools.partial(getattr(torch.ops.aten, self.fn), **dict(self.options))

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        require(self.fn in POINTWISE_FUNCTIONS, f"{self.fn!r} is not a pointwise function")
        shapes = [t.dims for t in inputs if isinstance(t, AbstractTensor)]
        require(shapes, "needs a tensor operand")
        return AbstractTensor(_result_dtype(self, _kinds(inputs)), broadcast(shapes))

    def lower(self, *args: Any) -> Any:
        return self.function(*args)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        return Piece(self, broadcast_needs(axis, lo, hi, inputs, output.rank), lo, hi)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return as_tensor(output).numel

    def scratch_bytes(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        """The CPU's kernels first convert each operand to the type that they compute in."""
        operands = [t for i, t in enumerate(inputs) if i != _MASKS.get(self.fn)]
        given = [t for t in operands if isinstance(t, AbstractTensor)]
        dtype = as_tensor(output).dtype
        if dtype == torch.bool and len(operands) == 2:  # it compares in the type of a sum
            dtype = _result_dtype(Pointwise("add"), _kinds(operands))
        elif dtype == torch.bool and given:
            dtype = given[0].dtype
        converted = sum(t.numel for t in given if t.dtype != dtype) * dtype.itemsize
        tests_numbers = self.fn.startswith("logical") and dtype != torch.bool
        temporaries = _TEMPORARIES.get(self.fn, int(tests_numbers))
        return converted + temporaries * as_tensor(output).numel * dtype.itemsize

    def can_overwrite(self, index: int) -> bool:
        """Whether torch has a form of the function that puts the result in this operand."""
        commutes = self.fn in ("add", "mul") and not self.options
        return hasattr(torch.ops.aten, f"{self.fn}_") and (not index or commutes)


def _kinds(inputs: Sequence[Abstract]) -> tuple[tuple[torch.dtype, int] | Abstract, ...]:
    """All that type promotion looks at."""
    return tuple((t.dtype, min(t.rank, 1)) if isinstance(t, AbstractTensor) else t for t in inputs)


@functools.lru_cache(maxsize=4096)
def _result_dtype(
    op: Pointwise, kinds: tuple[tuple[torch.dtype, int] | Abstract, ...]
) -> torch.dtype:
    """Ask torch, on operands of one element."""
    ones = {"bool": True, "int": 1, "float": 1.0}
    with unwatched():
        operands = [
            torch.ones([1] * kind[1], dtype=kind[0], device="cpu")
            if isinstance(kind, tuple)
            else ones.get(kind.kind if isinstance(kind, AbstractScalar) else "")
            for kind in kinds
        ]
        try:
            return op.function(*operands).dtype
        except (RuntimeError, TypeError) as error:
            raise ShapeError(str(error).splitlines()[0]) from error


@attrs.frozen
class Cast(Op):
    """Converts to `dtype`."""

    dtype: torch.dtype

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        return AbstractTensor(self.dtype, tensors(inputs, 1)[0].shape)

    def lower(self, *args: Any) -> Any:
        return args[0].to(self.dtype)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        return passed_through(self, axis, lo, hi, inputs)


@attrs.frozen
class BatchNorm(Op):
    """Inference-time batch normalization. Operands: input, mean, variance, weight, bias."""

    eps: float = 1e-5

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        return per_channel(inputs, "mean", "variance", "weight", "bias")[0]

    def lower(self, *args: Any) -> Any:
        x, mean, variance, weight, bias = args
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps, True)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis != 1:
            return passed_through(self, axis, lo, hi, inputs)
        return Piece(self, (Need(1, lo, hi), *[Need(0, lo, hi)] * 4), lo, hi)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 2 * as_tensor(output).numel
