"""The scratch of the kernels that anfopt's own operators run on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from ...ir import AnfNode, CNode, weight_of
from ...ops import (
    Attention,
    AvgPool,
    Collective,
    Conv,
    ConvBase,
    ConvTranspose,
    Foreign,
    GroupNorm,
    LayerNorm,
    Linear,
    MatMul,
    MaxPool,
    Moments,
    OnnxOp,
    Op,
    Pad,
    PixelShuffle,
    PixelUnshuffle,
    Reduce,
    Resize,
    Softmax,
)
from ...ops.statistics import accumulator
from ...target import CPU, Target
from ...target.cost import has_convolution_kernels
from ..storage import allocates, is_constant, is_contiguous
from .kernel import convolution_scratch, widened
from .opaque import opaque_scratch


def scratch_bytes(node: CNode, target: Target = CPU) -> int:
    """What a node's kernel allocates and frees again."""
    op, result = node.callee, node.abstract.nbytes
    operand = node.args[0].abstract.nbytes if node.args else 0
    copy = 0 if not node.args or allocates(node.args[0]) else operand  # a view is made dense
    match op:
        case ConvTranspose() if target.packs_weights and not target.is_tuned:
            # ONNX Runtime unfolds it. Its arena takes that once, but scratch is counted thrice.
            columns = convolution_scratch(
                node.args[0].tensor, node.args[1].tensor, node.tensor, True, True
            )
            return max(_convolution_scratch(node, op, copy), (columns - operand - result) // 3)
        case ConvBase() if target.packs_weights or node.tensor.dtype == torch.float64:
            return _convolution_scratch(node, op, copy)
        case ConvBase():  # reordered to a blocked layout and back
            return operand + result
        case MaxPool():
            return _max_pool_scratch(node, op, target.packs_weights)
        case Moments():
            x = node.args[0].tensor  # its deviations, and before them a wider copy of a half type
            return widened([x]) * (1 if accumulator(x.dtype) == x.dtype else 2)
        case Collective() if len(node.args) > 1:  # its operand and result are laid out densely
            return max(operand, result)
        case GroupNorm():
            return operand
        case Resize() | Attention() | MatMul() if not all(a.tensor.numel for a in node.args):
            return 0  # empty, or not fixed
        case Resize():
            return max(op.working_bytes(node.args[0].tensor) - result, 0)
        case Attention():
            return _attention_scratch(node, op, target.fuses_attention)
        case MatMul():  # each operand is copied if it is broadcast or not dense
            batch = node.tensor.sizes[:-2]
            copied = (a.tensor for a in node.args if a.tensor.rank > 2 and not _suits(a, batch))
            dense = sum(math.prod((*batch, *t.sizes[-2:])) * t.dtype.itemsize for t in copied)
            return dense + _tiled_halves(node.args)
        case Softmax() if op.axis < node.tensor.rank - 1:  # from channels-last
            return operand
        case Linear() | LayerNorm() | Softmax():
            return 0 if is_contiguous(node.args[0]) else operand
        case PixelShuffle() | PixelUnshuffle():
            return copy
        case AvgPool():
            return copy if op.is_native and not any(op.uncounted) else operand + result
        case Pad(mode="circular"):
            return result
        case Pad(mode="reflect" | "replicate"):
            return copy
        case Reduce(kind="sum" | "mean") if node.args[0].tensor.dtype.itemsize < 4:
            return widened([node.args[0].tensor, node.tensor])
        case Foreign() | OnnxOp():
            return opaque_scratch(node, op)
        case Op():
            return op.scratch_bytes([arg.abstract for arg in node.args], node.abstract)
    return 0


def _tiled_halves(operands: Sequence[AnfNode]) -> int:
    """oneDNN copies computed matrices of a half type into tiles, and pads them."""
    computed = (operand.tensor for operand in operands if not weight_of(operand))
    return widened(t for t in computed if t.dtype.itemsize == 2)


def _suits(operand: AnfNode, batch: tuple[int, ...]) -> bool:
    """Whether a batched product can read its operand as it lies."""
    sizes = operand.tensor.sizes[:-2]
    return math.prod(sizes) == math.prod(batch) and (
        is_contiguous(operand) or math.prod(batch) == 1
    )


def _attention_scratch(node: CNode, op: Attention, fused: bool) -> int:
    q, k, v, *masks = (arg.tensor for arg in node.args)
    copies = sum(arg.abstract.nbytes for arg in node.args[:3] if not is_contiguous(arg))
    width = accumulator(q.dtype).itemsize
    # A boolean mask is turned into one that is added.
    flags = sum(mask.numel for mask in masks if mask.dtype == torch.bool)
    made = q.sizes[-2] * k.sizes[-2] if op.causal else 0
    copies += sum(a.abstract.nbytes for a in node.args[3:] if not (flags or is_contiguous(a)))
    masking = (flags + made) * q.dtype.itemsize + made
    if fused and node.tensor.rank <= 4 and q.sizes[-1] == v.sizes[-1]:
        return copies + masking + _tiled_halves(node.args[1:3])
    # No fused kernel applies: all scores are held before and after the softmax, with flags.
    scores = math.prod(node.tensor.sizes[:-1]) * k.sizes[-2]
    # Its operands are widened, spread over the batch and scaled.
    batch = math.prod(node.tensor.sizes[:-2])
    spread = sum(batch * math.prod(t.sizes[-2:]) for t in (q, k, v, node.tensor))
    return (
        copies + masking + scores * (2 * width + 1) + spread * width * (1 + (q.dtype.itemsize < 4))
    )


def _convolution_scratch(node: CNode, op: ConvBase, copy: int) -> int:
    """On the tuned CPU runtime, which leaves some convolutions to plain torch."""
    x, weight, y = node.args[0].tensor, node.args[1].tensor, node.tensor
    even = all(before == after for before, after in op.pads)
    ordinary = isinstance(op, Conv) or (op.groups == 1 and max(op.dilation) == 1)
    unfolded = not has_convolution_kernels(y.dtype)
    if unfolded or not (ordinary and all(map(is_constant, node.args[1:]))):
        padded = 0 if even else x.nbytes if isinstance(op, Conv) else y.nbytes
        return padded + convolution_scratch(x, weight, y, not isinstance(op, Conv), unfolded)
    plain = isinstance(op, Conv) and even
    tiles = x.nbytes if x.dtype.itemsize == 2 else 0  # for the processor's matrix unit
    return (x.nbytes if len(op.stride) == 1 else copy) + (0 if plain else y.nbytes) + tiles


def _max_pool_scratch(node: CNode, op: MaxPool, packed: bool) -> int:
    x, y, count = node.args[0].tensor, node.tensor, len(op.kernel)
    if not x.numel:
        return 0
    pads = op.floored(x.sizes[-count:]).pads
    sizes = [n + max(a, 0) + max(b, 0) for n, (a, b) in zip(x.sizes[-count:], pads, strict=True)]
    lanes = x.nbytes // math.prod(x.sizes[-count:])
    padded = lanes * math.prod(sizes) if any(map(any, pads)) else 0
    if not packed:
        return 8 * y.numel
    if max(op.kernel) >= 8 or not x.dtype.is_floating_point:  # torch's kernel, with its indices
        return max(padded, x.nbytes) + 8 * y.numel
    # One axis at a time: each stage is held until the next is made.
    stages = [padded]
    for axis in range(count):
        sizes[axis] = y.sizes[axis - count]
        stages.append(lanes * math.prod(sizes))
    return max(map(sum, itertools.pairwise(stages))) - y.nbytes
