"""Matrix products that sum over the positions of a map, as in attention between channels."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, as_tensor, weight_of
from .base import Inputs, Op, Piece, Refusal, fixed, part_of, require
from .cast import Cast
from .layout import Concat
from .reshape import Permute, Reshape
from .statistics import Reduce, Reduction, accumulator, is_positions, widened
from .writer import OnnxWriter, Value


@attrs.frozen
class Gram(Reduction):
    """Sums over the last axis but one the products of two sets of features.

    The last axis holds the first `split` features and then the others. Their matrix replaces it.
    """

    split: int

    def infer(self, inputs: Inputs) -> Abstract:
        x = self._reduced(inputs)
        require(self.axes == (x.rank - 2,), "sums over the last axis but one")
        require(x.dtype.is_floating_point, "needs floats")
        others = fixed(x.dims[-1]) - self.split
        require(min(self.split, others) > 0, "needs features on both sides of the split")
        return AbstractTensor(accumulator(x.dtype), (*x.dims[:-1], self.split, others))

    def lower(self, x: torch.Tensor) -> Any:
        wide = x.to(accumulator(x.dtype))
        return torch.matmul(wide[..., : self.split].mT, wide[..., self.split :]).unsqueeze(-3)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis == output.rank - 2:
            raise Refusal("Gram is not cut between its features")
        return super().region(axis, lo, hi, inputs, output)

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        return self, Reduce(self.axes)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        rows = as_tensor(inputs[0]).dims[-2]
        return 2 * as_tensor(output).numel * rows if isinstance(rows, int) else 0

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        x = as_tensor(inputs[0])  # dense copies of both sets, after a wider one of a half type
        return widened([x]) * (1 if accumulator(x.dtype) == x.dtype else 2)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        (axis,), wide = self.axes, out.cast(x, result.dtype)
        first = out.rows(wide, axis + 1, 0, self.split)
        second = out.rows(wide, axis + 1, self.split, fixed(x.tensor.dims[-1]))
        product = out.op("MatMul", out.transposed(first, _swapped(axis + 2)), second)
        return out.with_axes("Unsqueeze", product, [axis])


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def transposed(node: CNode, x: AnfNode) -> AnfNode:
    """`x` with its last two axes swapped, as a part of what stands for `node`."""
    return part_of(node, "transposed", Permute(_swapped(x.tensor.rank)), x)


def gathered_product(node: CNode, a: AnfNode, b: AnfNode) -> AnfNode | None:
    """`a @ b` as a reduction, if it sums over positions. Then neither operand has to be whole."""
    left, right = a.tensor, b.tensor
    if not (left.is_static and right.is_static and left.numel and right.numel):
        return None
    *batch, rows, depth = left.sizes
    columns = right.sizes[-1]
    alike = left.sizes[:-2] == right.sizes[:-2] and left.dtype.is_floating_point
    if not alike or weight_of(a) or weight_of(b) or not is_positions(depth, (rows, columns)):
        return None
    features = part_of(node, "features", Concat(left.rank - 1), transposed(node, a), b)
    sums = part_of(node, "sums", Gram((left.rank - 2,), rows), features)
    if sums.tensor.dtype != left.dtype:
        sums = part_of(node, "narrowed", Cast(left.dtype), sums)
    return node.like(Reshape((*batch, rows, columns)), [sums])
