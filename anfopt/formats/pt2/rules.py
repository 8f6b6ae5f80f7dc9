"""Recognition: from ATen operators, plain or decomposed, to primitives.

A rule takes a Call and returns the node that replaces it, the nodes for the first items of its
tuple, or None. What disagrees with the source's types is discarded, and the call stays foreign.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from ...ir import AbstractTensor, AbstractTuple, AnfNode, CNode, Parameter, ValueNode, weight_of
from ...ops import (
    AvgPool,
    BatchNorm,
    Cast,
    Concat,
    Conv,
    ConvBase,
    ConvTranspose,
    MaxPool,
    Pad,
    Permute,
    PixelShuffle,
    Pointwise,
    Slice,
    Upsample,
)
from ...ops.base import require
from ...ops.foreign import Literal
from ...ops.pointwise import POINTWISE_FUNCTIONS
from ...ops.portable import portable_operators
from .call import Call

Found: TypeAlias = AnfNode | Sequence[AnfNode] | None
Rule: TypeAlias = Callable[[Call], Found]

RULES: dict[str, list[Rule]] = {}
"""The rules to try in turn for each ATen operator, by its name without the overload."""


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the operators in `names`. "{n}" in a name stands for 1, 2 and 3."""

    def register(function: Rule) -> Rule:
        for name in {name.format(n=n) for name in names.split() for n in (1, 2, 3)}:
            RULES.setdefault(name, []).append(function)
        return function

    return register


for _kind in portable_operators():
    rule(" ".join(_kind.aten_names))(_kind.from_aten)


def _operands_of(node: Any, op: object) -> tuple[AnfNode, ...]:
    """The operands of `node` if it is a call of `op`, else none."""
    return node.args if isinstance(node, CNode) and node.callee == op else ()


@rule("alias clone contiguous detach lift_fresh lift_fresh_copy positive requires_grad")
def _identity(call: Call) -> Found:
    return call.x


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout")
def _dropout(call: Call) -> Found:
    if call["train"] is not False and call["p"] != 0:
        return None
    return [call.x] if isinstance(call.op.result, AbstractTuple) else call.x


@rule("_assert_tensor_metadata")
def _metadata_check(call: Call) -> Found:
    return ValueNode(None)


@rule("_assert_scalar sym_constrain_range sym_constrain_range_for_size")
def _size_check(call: Call) -> Found:
    return None if call.operands else ValueNode(None)


@rule("to _to_copy type_as")
def _cast(call: Call) -> Found:
    if call["layout"] not in (None, Literal("layout", "strided")):
        return None
    dtype = call.result.dtype
    return call.x if dtype == call.x.tensor.dtype else call.emit(Cast(dtype), call.x)


@rule("conv{n}d conv_transpose{n}d convolution _convolution")
def _convolution(call: Call) -> Found:
    kernel = call["weight"].tensor.sizes[2:]
    count = len(kernel)
    stride, dilation = call.ints("stride", count), call.ints("dilation", count)
    if isinstance(call["padding"], str):
        same = call["padding"] == "same"
        reach = [d * (k - 1) * same for d, k in zip(dilation, kernel, strict=True)]
        pads = tuple((n // 2, n - n // 2) for n in reach)
    else:
        pads = tuple((n, n) for n in call.ints("padding", count))
    op: ConvBase = Conv(stride, pads, dilation, call.ints("groups")[0])
    if call["transposed"] or "transpose" in call.op.name:
        extra = call.ints("output_padding", count)
        pads = tuple((a, b - n) for (a, b), n in zip(pads, extra, strict=True))
        op = ConvTranspose(stride, pads, dilation, op.groups)
    weights = [node for node in (call["weight"], call["bias"]) if node is not None]
    if call.x.tensor.rank == count + 2:
        return call.emit(op, call.x, *weights)
    batch = call.reshaped(call.x, (1, *call.x.tensor.sizes))
    return call.reshaped(call.emit(op, batch, *weights), call.result.sizes)


@rule(
    "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training _batch_norm_no_update"
)
def _batch_norm(call: Call) -> Found:
    mean, variance = call["running_mean"], call["running_var"]
    if call["training"] or mean is None or variance is None:
        return None
    affine = [
        call[name] or Parameter.weight(name, fill(mean.tensor.sizes, dtype=mean.tensor.dtype))
        for name, fill in (("weight", torch.ones), ("bias", torch.zeros))
    ]
    eps = call["epsilon"] if call["eps"] is None else call["eps"]
    y = call.emit(BatchNorm(eps), call.x, mean, variance, *affine)
    return [y] if isinstance(call.op.result, AbstractTuple) else y


@rule("max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d")
def _pool(call: Call) -> Found:
    count = int(call.op.name[len("max_pool")])
    kernel = call.ints("kernel_size", count)
    pads = tuple((n, n) for n in call.ints("padding", count))
    window = (kernel, call.ints("stride", count) or kernel, pads, bool(call["ceil_mode"]))
    if call.op.name.startswith("avg"):
        return call.emit(
            AvgPool(*window, bool(call["count_include_pad"]), call["divisor_override"]), call.x
        )
    dilation = call.ints("dilation", count)
    y = call.emit(MaxPool(*window, dilation if max(dilation) > 1 else ()), call.x)
    return [y] if isinstance(call.op.result, AbstractTuple) else y


@rule("pad constant_pad_nd reflection_pad{n}d replication_pad{n}d")
def _pad(call: Call) -> Found:
    amounts = call.ints("pad" if "pad" in call.arguments else "padding")
    if not any(amounts):
        return call.x
    value = call["value"] or 0.0
    if (call["mode"] or call.op.name).startswith("constant") and isinstance(value, int | float):
        pads = tuple(zip(amounts[-2::-2], amounts[::-2], strict=True))
        return call.emit(Pad(pads, value), call.x)
    return None


@rule("upsample_nearest{n}d _upsample_nearest_exact{n}d")
def _upsample(call: Call) -> Found:
    before, after = call.x.tensor.dims[2:], call.result.dims[2:]
    named = [value for name, value in call.arguments.items() if name.startswith("scales")]
    factors = []
    for old, new, scale in zip(
        before, after, call["scale_factors"] or named or [None] * len(before), strict=True
    ):
        fixed = isinstance(old, int) and isinstance(new, int)
        factor = new / old if fixed else scale if call["scale_factors"] else None  # type: ignore[operator]
        if not isinstance(factor, int | float) or factor % 1 or scale not in (None, factor):
            return None
        # Torch finds each source row in float32, and for some factors it then picks a neighbour.
        rows = torch.arange(new if isinstance(new, int) else 1 << 16)
        picked = (rows + 0.5 * ("exact" in call.op.name)).float() * torch.tensor(1 / factor)
        if not torch.equal(picked.long(), rows // int(factor)):
            return None
        factors.append(int(factor))
    return call.emit(Upsample(tuple(factors)), call.x)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call) -> Found:
    return call.emit(PixelShuffle(call.ints("upscale_factor")[0]), call.x)


@rule("cat concat concatenate")
def _concat(call: Call) -> Found:
    axis = call.ints("dim")[0] % call.result.rank
    parts = [p for p in call["tensors"] if p.tensor.shape != (0,) and p.tensor.dims[axis] != 0]
    return call.emit(Concat(axis), *parts)


def _sliced(call: Call, axis: int, start: int, stop: int, step: int = 1) -> AnfNode:
    whole = (start, stop, step) == (0, call.x.tensor.dims[axis], 1)
    return call.x if whole else call.emit(Slice(axis, start, stop, step), call.x)


def _extent(call: Call, axis: int) -> int:
    size = call.x.tensor.dims[axis]
    require(isinstance(size, int) and size, "the extent is not fixed")
    assert isinstance(size, int)
    return size


@rule("slice slice_copy")
def _slice(call: Call) -> Found:
    axis = call.axis("dim")
    bounds = [call[name] and call.ints(name)[0] for name in ("start", "end", "step")]
    if not bounds[0] and bounds[1] in (None, 2**63 - 1) and bounds[2] == 1:
        return call.x
    return _sliced(call, axis, *slice(*bounds).indices(_extent(call, axis)))


@rule("narrow")
def _narrow(call: Call) -> Found:
    axis = call.axis("dim")
    start = call.ints("start")[0] % _extent(call, axis)
    return _sliced(call, axis, start, start + call.ints("length")[0])


@rule("select select_copy")
def _select(call: Call) -> Found:
    axis = call.axis("dim")
    index = call.ints("index")[0] % _extent(call, axis)
    return call.reshaped(_sliced(call, axis, index, index + 1), call.result.sizes)


@rule("split split_with_sizes chunk unsafe_split unsafe_chunk unbind")
def _split(call: Call) -> Found:
    axis, result = call.axis("dim"), call.op.result
    assert isinstance(result, AbstractTuple)
    items = [item for item in result.items if isinstance(item, AbstractTensor)]
    if call.op.base_name == "unbind":
        rows = (_sliced(call, axis, i, i + 1) for i in range(len(items)))
        return [call.reshaped(row, items[0].sizes) for row in rows]
    sizes = [size for item in items if isinstance(size := item.dims[axis], int)]
    require(len(sizes) == len(items), "the extents are not fixed")
    ends = itertools.accumulate(sizes, initial=0)
    return [_sliced(call, axis, *pair) for pair in itertools.pairwise(ends)]


@rule("permute permute_copy transpose swapaxes swapdims t mT numpy_T movedim moveaxis")
def _permute(call: Call) -> Found:
    # Each axis of the probe is told by its stride.
    rank = call.x.tensor.rank
    require(len(call.operands) == 1, "the axes are not fixed")
    probe = torch.empty_strided([2] * rank, list(range(1, rank + 1)), device="cpu")
    name = call.op.name.replace("_copy", "")
    order = tuple(n - 1 for n in attrs.evolve(call.op, name=name).lower(probe).stride())
    return call.x if order == tuple(range(rank)) else call.emit(Permute(order), call.x)


@rule(
    "view view_copy _unsafe_view reshape view_as reshape_as flatten unflatten ravel "
    "squeeze squeeze_copy unsqueeze unsqueeze_copy"
)
def _reshape(call: Call) -> Found:
    if not (call.result.is_static and call.x.tensor.is_static):
        if call.op.name not in ("view.default", "_unsafe_view.default"):
            return None
        return call.emit(attrs.evolve(call.op, name="reshape.default"), *call.operands)
    return _shuffled(call) or call.reshaped(call.x, call.result.sizes)


def _shuffled(call: Call) -> AnfNode | None:
    """The PixelShuffle that a reshape ends, as torch decomposes it."""
    rank = call.result.rank
    lead = rank - 2
    order = (*range(lead), lead + 2, lead, lead + 3, lead + 1)
    for cells in _operands_of(call.x, Permute(order)) if rank >= 3 else ():
        *outer, channels, factor, again, height, width = cells.tensor.sizes
        if (factor, call.result.shape) == (
            again,
            (*outer, channels, height * factor, width * factor),
        ):
            packed = call.reshaped(cells, (*outer, channels * factor**2, height, width))
            return call.emit(PixelShuffle(factor), packed)
    return None


@rule("expand expand_as broadcast_to repeat")
def _unexpanded(call: Call) -> Found:
    return call.x if call.x.abstract == call.result and None not in call.result.dims else None


@rule("index _unsafe_index")
def _index(call: Call) -> Found:
    """One list of consecutive rows, which is how torch decomposes a pad that adds nothing."""
    picks = [(axis, index) for axis, index in enumerate(call["indices"]) if index is not None]
    if len(picks) != 1 or not (weight := weight_of(picks[0][1])):
        return None
    rows = weight.load()
    if rows.dim() != 1 or rows.dtype != torch.int64 or not len(rows):
        return None
    start, stop = int(rows[0]), int(rows[0]) + len(rows)
    return (
        _sliced(call, picks[0][0], start, stop) if rows.equal(torch.arange(start, stop)) else None
    )


@rule("prelu")
def _prelu(call: Call) -> Found:
    weight, rank = call["weight"], call.x.tensor.rank
    sizes = (1, weight.tensor.numel, *[1] * (rank - 2)) if rank > 1 else (1,) * rank
    return call.emit(Pointwise("_prelu_kernel"), call.x, call.reshaped(weight, sizes))


_ALIASES = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
}


@rule(" ".join([*POINTWISE_FUNCTIONS, *_ALIASES]))
def _pointwise(call: Call) -> Found:
    name = _ALIASES.get(call.op.base_name, call.op.base_name)
    operands: list[AnfNode] = []
    options = []
    for formal in call.op.schema.arguments:
        value = call[formal.name]
        is_option = formal.kwarg_only or (formal.name == "alpha" and name in ("add", "sub", "rsub"))
        if isinstance(value, AnfNode) and isinstance(value.abstract, AbstractTensor):
            operands.append(value)
        elif not isinstance(value, int | float | str | None):
            return None
        elif not is_option:
            operands.append(ValueNode(value))
        elif value != formal.default_value:
            options.append((formal.name, value))
    fused = _recomposed(name, operands) or (Pointwise(name, tuple(options)), *operands)
    return call.emit(*fused)


def _recomposed(name: str, operands: list[AnfNode]) -> tuple[Any, ...] | None:
    """SiLU and PReLU, from the operators that torch decomposes them into."""
    if name == "mul":
        for x, other in (operands, operands[::-1]):
            if _operands_of(other, Pointwise("sigmoid")) == (x,):
                return Pointwise("silu"), x
    if name == "where" and len(operands) == 3:
        test, x, scaled = operands
        match _operands_of(test, Pointwise("gt")), _operands_of(scaled, Pointwise("mul")):
            case (tested, ValueNode(value=0)), (slope, factor) if tested is x is factor:
                if weight_of(slope) and slope.tensor.dtype == x.tensor.dtype:
                    return Pointwise("_prelu_kernel"), x, slope
    return None
