"""A bound on the scratch of one kernel, from the types of what it reads and makes.

The rule is that a kernel may copy each operand, in the widest type that it works in, and make its
results once more in another layout. The lists refine it for kernels that need less or more.
Names in lower case are ATen's, and the others are ONNX's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...ir import AbstractTensor
from ...ops.statistics import accumulator, widened

_DIRECT = frozenset(
    """
    _to_copy alias_copy arange clone constant_pad_nd copy copy_ embedding empty empty_like fill_
    flip full full_like new_empty new_zeros ones ones_like repeat select_scatter
    slice_scatter zero_ zeros zeros_like
    Abs Add And ArgMax ArgMin BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Cos
    DepthToSpace DequantizeLinear Div Elu Equal Erf Exp Expand Floor Gather GatherElements Greater
    HardSigmoid LeakyRelu Less Log Max Min Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range
    Reciprocal Relu Round Shape Sigmoid Sin Size Slice SpaceToDepth Split Sqrt Sub Tanh Tile
    Transpose Where Xor
    """.split()  # noqa: SIM905
)
"""These read their operands as they lie, and write straight into their results."""

_WORKSPACES = tuple(
    """
    linalg_ _linalg_ unique _unique isin multinomial hist lstm gru rnn_ mkldnn_rnn
    associative_scan auto_functionalized Unique LSTM GRU RNN DFT STFT Det NonMaxSuppression
    """.split()  # noqa: SIM905
)
"""Factorizations, hash tables and recurrent layers, by how their names start."""

_NOT_FACTORIZATIONS = ("linalg_vector_norm", "linalg_cross")

WORKSPACE = 8
"""How many copies of its operands and results such a kernel is given."""

_PAIR = 16
"""The bytes of a value with its index, as kernels that sort or select hold them."""


class KernelCall(NamedTuple):
    """`operands` are computed. `weights` are dense already, so few kernels copy them."""

    name: str
    operands: Sequence[AbstractTensor]
    weights: Sequence[AbstractTensor]
    results: Sequence[AbstractTensor]

    def scratch(self) -> int:
        if self.name in _DIRECT:
            return 0
        if self.name.startswith(_WORKSPACES) and self.name not in _NOT_FACTORIZATIONS:
            return self.workspace()
        if len(self.results) > 1 and any(t.dtype == torch.int64 for t in self.results):
            return widened(self.operands) + widened(self.operands, _PAIR)
        widest = max(map(_width, self.results), default=1)
        copies = widened(self.operands, widest) + widened(self.results)
        return copies + self._half_resized() + self._mask_indices()

    def workspace(self) -> int:
        """The generous bound, which is also that of a kernel of which nothing is known."""
        return WORKSPACE * widened([*self.operands, *self.weights, *self.results])

    def _mask_indices(self) -> int:
        """A mask that indexes is first turned into the coordinates of its elements."""
        masks = (t for t in (*self.operands, *self.weights) if t.dtype == torch.bool)
        return sum(8 * t.rank * t.numel for t in masks) if "index" in self.name else 0

    def _half_resized(self) -> int:
        """Resizing one axis at a time may pass through the larger extent of each."""
        if not (self.name.endswith("_aa") or self.name == "Resize"):
            return 0
        pairs = zip(self.operands[:1], self.results, strict=False)
        return sum(math.prod(map(max, x.sizes, y.sizes)) * _width(y) for x, y in pairs)


def scores_scratch(tensors: Sequence[AbstractTensor], heads: int = 1) -> int:
    """Attention that holds all its scores: before a mask, after it, and after the softmax.

    The first tensor has the queries. There are no more keys than the longest of any has rows.
    """
    keys = max((n for t in tensors for n in t.sizes[:-1]), default=0)
    return sum(3 * math.prod(q.sizes[:-1]) * heads * keys * _width(q) for q in tensors[:1])


def _width(tensor: AbstractTensor) -> int:
    return accumulator(tensor.dtype).itemsize
