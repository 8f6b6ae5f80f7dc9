"""Spells a graph's nodes so that regions can pass through them, and with less work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph, Parameter, toposort, weight_of
from anfopt.ir.variables import Recipe, derived, passes
from anfopt.ops import Conv, ConvTranspose, Op, Upsample
from anfopt.ops.onnx_local import localized
from anfopt.ops.window import padded

from .emit import Made
from .quantized import Quantization

Region = TypeVar("Region")


def copied(node: CNode, made: Made) -> CNode:
    """The node anew, on the arguments that `made` has for its own. New nodes run in the order in
    which they are made."""
    return node.like(node.callee, [made.get(arg, arg) for arg in node.args], node.abstract)


def respelt(
    source: FuncGraph, regions: Mapping[CNode, Region], may_merge: Callable[[CNode], bool]
) -> tuple[FuncGraph, dict[CNode, Region]]:
    """A copy with the nodes of `regions` expanded, and the region of each of its nodes.

    An upsampling joins the convolution after it if `may_merge` says so of both.
    """
    made: Made = {}
    fresh: dict[CNode, Region] = {}
    quantization = Quantization(source, regions)
    for node in source.cnodes():
        copy = made[node] = copied(node, made)
        if node not in regions:
            continue
        spelt = node.callee.expand(copy) if isinstance(node.callee, Op) else None
        if may_merge(node) and all(may_merge(a) for a in node.args[:1] if isinstance(a, CNode)):
            spelt = spelt or _transposed(copy)
        made[node] = spelt or localized(copy) or quantization.spelt(node, copy) or copy
        fresh[copy], stack = regions[node], [made[node]]
        while stack:
            if isinstance(new := stack.pop(), CNode) and new.serial > copy.serial:
                fresh[new] = regions[node]
                stack += new.args
    output = made.get(source.output, source.output)
    used = {node: fresh[node] for node in toposort([output]) if node in fresh}
    return FuncGraph(source.name, source.parameters, output), used


def _transposed(node: CNode) -> AnfNode | None:
    """A convolution of a nearest upsampling, as one transposed convolution.

    Taps that read copies of the same row are added up: 3x3 after a doubling takes 4/9 of the work.
    """
    conv = node.callee
    if not isinstance(conv, Conv) or not isinstance(x := node.args[0], CNode):
        return None
    up, stored = x.callee, weight_of(node.args[1])
    if not isinstance(up, Upsample) or stored is None or not node.tensor.is_static:
        return None
    kernel = stored.abstract.sizes[2:]
    plain = max(*conv.stride, *conv.dilation, conv.groups) == 1 and min(map(min, conv.pads)) >= 0
    fills = all((k - 1) % f == 0 for k, f in zip(kernel, up.factors, strict=True))
    if not plain or not fills or max(kernel) == 1:
        return None
    if not passes(_has_finite_sums, stored):
        return None
    outputs, inputs = stored.abstract.sizes[:2]
    taps = (k + f - 1 for k, f in zip(kernel, up.factors, strict=True))
    summed = AbstractTensor(stored.abstract.dtype, (inputs, outputs, *taps))
    weight = derived(summed, Recipe(_summed_taps, up.factors), [stored])
    pads = tuple((k - 1 - a, k - 1 - b) for k, (a, b) in zip(kernel, conv.pads, strict=True))
    args = [x.args[0], Parameter.weight(f"{node.args[1].name}.upsampled", weight), *node.args[2:]]
    merged = node.like(ConvTranspose(up.factors, pads, conv.dilation), args)
    merged.origins += x.origins
    return merged


def _has_finite_sums(kernel: torch.Tensor) -> bool:
    return bool(kernel.flatten(2).abs().sum(2).isfinite().all())


def _summed_taps(factors: tuple[int, ...], kernel: torch.Tensor) -> torch.Tensor:
    weight = kernel.float().transpose(0, 1).flip(list(range(2, kernel.dim())))
    for axis, factor in enumerate(factors):
        after = [(0, 0)] * (len(factors) - 1 - axis)
        shifted = [padded(weight, [(i, factor - 1 - i), *after]) for i in range(factor)]
        weight = torch.stack(shifted).sum(0)
    return weight.to(kernel.dtype)
