"""Folds BatchNorm, per-channel scales and biases, and zero padding into convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import attrs
import torch

from anfopt.ir import AnfNode, CNode, Parameter, ValueNode, Weight, weight_of
from anfopt.ir.variables import Outdated, Recipe, Variable, passes
from anfopt.ops import BatchNorm, Conv, ConvBase, ConvTranspose, Op, Pad, Pointwise
from anfopt.ops.conv import is_exact, is_finite
from anfopt.ops.folding import Folding
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, const, rule

from .rewriting import RewritePass


@register_pass
@attrs.frozen
class FoldConv(RewritePass):
    """Fold BatchNorm, per-channel scales and biases, and zero padding into convolutions."""

    name: ClassVar[str] = "fold_conv"
    reads_weights: ClassVar[bool] = True

    def rules(self, context: PassContext) -> Sequence[Rule]:
        return [_norm, _scale_or_bias, _pad]


def _has_weights(conv: CNode) -> bool:
    return conv.tensor.dtype.is_floating_point and all(map(weight_of, conv.args[1:]))


_CONV = call(ConvBase, name="conv", once=True, where=_has_weights)


@rule(call(BatchNorm, _CONV, const(), const(), const(), const()), "BatchNorm")
def _norm(m: Match) -> None:
    _fold(m)


@rule(call(("Add", "Sub", "Mul", "Div"), _CONV, const("c"), commutes=True), "scales and biases")
def _scale_or_bias(m: Match) -> None:
    conv, c, op = m.call("conv"), m["c"], cast(Pointwise, m.node.callee)
    if op.options or (op.fn == "div" and c is m.node.args[0]):
        return
    if isinstance(c, Parameter):
        spans = (1,) * (conv.tensor.rank - c.tensor.rank) + c.tensor.sizes
        if len(spans) > conv.tensor.rank or spans[1] not in (1, conv.tensor.dims[1]):
            return
        if c.tensor.numel != spans[1]:
            return
    if m.node.tensor.dtype == conv.tensor.dtype:
        _fold(m)


def _is_shift(step: CNode, conv: CNode) -> bool:
    return step.type_name == "Add" or (step.type_name == "Sub" and step.args[0] is conv)


def _recipe(m: Match, conv: CNode) -> tuple[object, ...] | None:
    """All that decides the folded weights, so that equal folds share them."""
    op, users = conv.callee, m.editor.manager.users(conv)
    if not isinstance(op, ConvBase) or m.uses(conv) != 1 or m.editor.is_frozen(conv):
        return None
    (step,) = users
    operands = [
        "conv" if arg is conv else arg.value if isinstance(arg, ValueNode) else weight_of(arg)
        for arg in (*conv.args[1:], *step.args)
    ]
    allowed = m.editor.permits(step, conv) and conv.tensor.rank == len(op.stride) + 2
    return (type(op), op.groups, step.callee, *operands) if allowed else None


class _Sharing:
    """The nodes that hold each weight, and the weights whose readers do not fold alike."""

    def __init__(self, m: Match) -> None:
        self.holders: dict[Weight | None, list[AnfNode]] = {}
        for node in m.editor.manager.node_users:
            if weight := weight_of(node):
                self.holders.setdefault(weight, []).append(node)
        self.refused: set[Weight | None] = set()


def _fold(m: Match) -> None:
    """Fold the matched step into its convolution, and into all that share the weight."""
    conv, manager = m.call("conv"), m.editor.manager
    recipe, convs = _recipe(m, conv), [conv]
    if recipe is None:
        return
    if not _is_shift(m.node, conv):
        sharing, weight = m.memo(_Sharing), weight_of(conv.args[1])
        if weight in sharing.refused:
            return
        holders = sharing.holders.get(weight, [conv.args[1]])
        convs = [user for holder in holders if m.uses(holder) for user in manager.users(holder)]
        # A weight that other nodes read as well would have to be stored twice.
        if any(_recipe(m, other) != recipe for other in convs):
            sharing.refused.add(weight)
            return
    weights = _folded(conv, m.node)
    for each in convs if weights else ():
        step = manager.users(each)[0]
        m.replace(step, each.like(each.callee, [each.args[0], *weights], each.abstract))


def _folded(conv: CNode, step: CNode) -> list[AnfNode]:
    """The new weight and bias; none if their dtype cannot hold them, or exact sums would round."""
    op, (_, kernel, *bias) = cast(ConvBase, conv.callee), conv.args
    operands = [arg for arg in step.args if arg is not conv]
    dtype, rank, channels = conv.tensor.dtype, conv.tensor.rank, op.channels(kernel.tensor)[1]
    affine = _Affine(cast(Op, step.callee), step.args[0] is conv, len(operands), channels)
    shifting = Folding(Recipe(_Affine.bias, affine, dtype, rank), [*operands, *bias])
    scaling = Folding(Recipe(_Affine.kernel, affine, type(op), op.groups), [*operands, kernel])
    stem = kernel.name.removesuffix("_folded")
    try:
        shift = shifting.value()
        if not _is_shift(step, conv):
            kernel = Parameter.weight(f"{stem}_folded", *scaling.weights(scaling.value()))
    except Outdated:
        return []
    (stored,) = shifting.weights(shift)
    stays_zero = step.type_name in ("Mul", "Div") or not isinstance(stored, Variable)
    if not bias and not shift.any() and stays_zero and not isinstance(step.callee, BatchNorm):
        return [kernel]
    return [kernel, Parameter.weight(f"{stem.removesuffix('weight')}bias_folded", stored)]


@attrs.frozen
class _Affine:
    """A step that scales and shifts each channel of a convolution's result.

    Its methods take the values of the step's `count` other operands, then one of the convolution's.
    They raise Outdated if the convolution's dtype cannot hold what they make, or if a filter
    whose sums are exact would be scaled.
    """

    step: Op
    conv_comes_first: bool
    count: int
    channels: int

    def bias(self, dtype: torch.dtype, rank: int, values: list[Any]) -> torch.Tensor:
        """What the step makes of a window of zeros, rounded as torch rounds it."""
        row = 64  # long enough for torch's vectorized loops, which most of a tensor meets
        device = next((v.device for v in values if torch.is_tensor(v) and v.dim()), "cpu")
        x = torch.zeros(1, self.channels, *[1] * (rank - 3), row, dtype=dtype, device=device)
        for bias in values[self.count :]:
            x = x + bias.reshape(-1, *[1] * (rank - 2))
        others = values[: self.count]
        args = [x, *others] if self.conv_comes_first else [*others, x]
        shift: torch.Tensor = self.step.lower(*args)[..., 0].flatten().contiguous()
        if not shift.isfinite().all():
            raise Outdated
        return shift

    def kernel(self, kind: type[ConvBase], groups: int, values: list[Any]) -> torch.Tensor:
        scale, weight = self._scale(values), values[-1]
        if issubclass(kind, ConvTranspose):
            factor = scale.reshape(groups, -1).repeat_interleave(len(weight) // groups, 0)
        else:
            factor = scale[:, None]
        wide = torch.float32 if weight.dtype == torch.float32 else torch.float64
        exact: torch.Tensor = weight * factor.to(wide).reshape(
            *factor.shape, *[1] * (weight.ndim - 2)
        )
        low, high = exact.aminmax() if exact.numel() else (exact.sum(), exact.sum())
        largest, limits = torch.maximum(-low, high), torch.finfo(weight.dtype)
        fits = limits.tiny <= largest <= limits.max or not scale.any() or not weight.any()
        if not fits or not largest.isfinite() or is_exact(weight):
            raise Outdated
        return exact.to(weight.dtype)

    def _scale(self, values: list[Any]) -> torch.Tensor:
        vectors = [
            torch.as_tensor(value, dtype=torch.float64).flatten().expand(self.channels)
            for value in values[: self.count]
        ]
        if isinstance(self.step, BatchNorm):
            _, variance, gain, _ = vectors
            return gain / (variance + self.step.eps).sqrt()
        (c,) = vectors
        one = torch.ones_like(c)
        forms = {"add": one, "sub": one if self.conv_comes_first else -one, "mul": c, "div": 1 / c}
        return forms[cast(Pointwise, self.step).fn]


@rule(call(Conv, call(Pad, "x", name="pad"), ...), "Pad")
def _pad(m: Match) -> None:
    """Fold a zero Pad of spatial axes that only convolutions read."""
    pad = m.call("pad")
    op = cast(Pad, pad.callee)
    amounts = ((0, 0),) * (pad.tensor.rank - len(op.pads)) + op.pads
    if op != Pad(op.pads) or any(min(pair) < 0 for pair in amounts) or any(map(any, amounts[:2])):
        return
    uses = m.editor.manager.node_users[pad]
    if next(iter(uses))[0] is not m.node or not all(
        isinstance(user.callee, Conv)
        and index == 1
        and (not (weight := weight_of(user.args[1])) or passes(is_finite, weight))
        and not m.editor.is_frozen(user)
        and m.editor.permits(pad, user)
        for user, index in uses
    ):
        return
    for conv, _ in list(uses):
        old = cast(Conv, conv.callee)
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(old.pads, amounts[2:], strict=True))
        new = conv.like(attrs.evolve(old, pads=pads), [m["x"], *conv.args[1:]], conv.abstract)
        m.replace(conv, new, also=[pad])
