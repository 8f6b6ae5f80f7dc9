"""Folds BatchNorm and explicit zero padding into convolutions."""

from __future__ import annotations

from collections import Counter
from typing import ClassVar, NamedTuple, cast

import attrs
import torch

from anfopt.ir import AnfNode, CNode, FuncGraphManager, Parameter, Weight, weight_of
from anfopt.ops import BatchNorm, Conv, ConvBase, ConvTranspose, Pad
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.strategy import RegionStrategy

from .selection import all_cnodes, is_split, names_of, region_owners

_Owners = dict[CNode, RegionStrategy]


@register_pass
@attrs.frozen
class FoldConv(Pass):
    """Fold BatchNorm and explicit zero padding into the convolutions next to them."""

    name: ClassVar[str] = "fold_conv"

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        owners = region_owners(manager.root, context.strategy)
        norms = 0
        while folded := _fold_norms(manager, owners):
            norms += folded
        pads = sum(_fold_pad(manager, node, owners) for node in reversed(all_cnodes(manager.root)))
        counts = [
            f"{count} {kind}" for count, kind in [(norms, "BatchNorm"), (pads, "Pad")] if count
        ]
        if counts:
            self.note(
                context, manager.root.name, "folded", f"{' and '.join(counts)} into convolutions"
            )
        return bool(counts)


class _Fold(NamedTuple):
    """All that decides the folded weight and bias, so that equal folds share them."""

    transposed: bool
    groups: int
    eps: float
    conv: tuple[Weight, ...]
    norm: tuple[Weight, ...]

    def compute(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The new weight and bias, or None if their dtype cannot hold them."""
        weight, *bias = (w.load() for w in self.conv)
        if not weight.is_floating_point():
            return None
        mean, variance, gain, shift = (w.load().double() for w in self.norm)
        scale = gain / (variance + self.eps).sqrt()
        shift = shift + ((bias[0].double() if bias else 0) - mean) * scale
        if self.transposed:
            factor = scale.view(self.groups, -1).repeat_interleave(len(weight) // self.groups, 0)
        else:
            factor = scale[:, None]
        exact = weight.double() * factor.view(*factor.shape, *[1] * (weight.ndim - 2))
        new = exact.to(weight.dtype), shift.to(weight.dtype)
        largest = exact.abs().max()
        underflows = 0 < largest < torch.finfo(weight.dtype).tiny
        return None if underflows or not all(t.isfinite().all() for t in new) else new


def _fold_norms(manager: FuncGraphManager, owners: _Owners) -> int:
    """Fold the norms that directly follow a convolution; return how many."""
    readers: Counter[Weight | None] = Counter()
    for node, uses in manager.node_users.items():
        readers[weight_of(node)] += len(uses)
    groups: dict[_Fold, list[CNode]] = {}
    for node in all_cnodes(manager.root):
        if fold := _fold_of(manager, node, owners):
            groups.setdefault(fold, []).append(node)

    count = 0
    for fold, norms in groups.items():
        # A weight that other nodes read as well would have to be stored twice.
        if readers[fold.conv[0]] != len(norms) or (tensors := fold.compute()) is None:
            continue
        stem = cast(CNode, norms[0].args[0]).args[1].name.removesuffix("_folded")
        names = stem, stem.removesuffix("weight") + "bias"
        weights = [Parameter.weight(f"{n}_folded", t) for n, t in zip(names, tensors, strict=True)]
        for norm in norms:
            conv = cast(CNode, norm.args[0])
            op = cast(ConvBase, conv.callee)
            manager.replace(norm, _absorbing(conv, norm, op, [conv.args[0], *weights], owners))
        count += len(norms)
    return count


def _fold_of(manager: FuncGraphManager, norm: CNode, owners: _Owners) -> _Fold | None:
    if not isinstance(norm.callee, BatchNorm):
        return None
    conv = norm.args[0]
    if not isinstance(conv, CNode) or not isinstance(op := conv.callee, ConvBase):
        return None
    constants = [w for arg in (*conv.args[1:], *norm.args[1:]) if (w := weight_of(arg))]
    if (
        len(constants) != len(conv.args) + len(norm.args) - 2
        or len(manager.node_users[conv]) != 1
        or not _may_absorb(conv, norm, owners)
    ):
        return None
    transposed = isinstance(op, ConvTranspose)
    return _Fold(
        transposed, op.groups, norm.callee.eps, tuple(constants[:-4]), tuple(constants[-4:])
    )


def _fold_pad(manager: FuncGraphManager, pad: CNode, owners: _Owners) -> bool:
    """Fold a zero Pad of spatial axes that only convolutions read."""
    op = pad.callee
    if not isinstance(op, Pad) or op != Pad(op.pads) or any(min(pair) < 0 for pair in op.pads):
        return False
    amounts = ((0, 0),) * (pad.tensor.rank - len(op.pads)) + op.pads
    uses = list(manager.node_users[pad])
    if any(map(any, amounts[:2])) or not all(
        isinstance(user.callee, Conv) and index == 1 and _may_absorb(user, pad, owners)
        for user, index in uses
    ):
        return False
    for conv, _ in uses:
        old = cast(Conv, conv.callee)
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(old.pads, amounts[2:], strict=True))
        args = [pad.args[0], *conv.args[1:]]
        manager.replace(conv, _absorbing(conv, pad, attrs.evolve(old, pads=pads), args, owners))
    return True


def _may_absorb(conv: CNode, other: CNode, owners: _Owners) -> bool:
    """Folding must not redo a split, change a placement or pull `conv` into a region."""
    return (
        not is_split(conv)
        and other.device in (None, conv.device)
        and (other not in owners or owners[other] is owners.get(conv))
    )


def _absorbing(
    conv: CNode, other: CNode, op: ConvBase, args: list[AnfNode], owners: _Owners
) -> CNode:
    new = conv.like(op, args, conv.abstract)
    new.origins = tuple(dict.fromkeys((*(names_of(conv) or [conv.name]), *names_of(other))))
    if conv in owners:
        owners[new] = owners[conv]
    return new
