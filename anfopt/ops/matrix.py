"""Matrix products."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    Parameter,
    Weight,
    as_tensor,
    weight_of,
)
from ..ir.abstract import dims_agree
from ..ir.size import dims_equal, product
from .base import Inputs, Layout, Need, Piece, Site, dense, passed_through, require, tensors
from .foreign import Foreign
from .foreign_onnx import OnnxOp
from .gram import gathered_product
from .pointwise import Pointwise, broadcast, broadcast_needs, pointwise
from .portable import ATEN, ATEN_AS_ONNX, ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import Permute, reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .statistics import widened
from .writer import OnnxWriter, Value


@attrs.frozen
class Linear(Portable):
    """Operands: input (..., in), weight (out, in), and optionally a bias (out)."""

    result_layout = Layout.ROW_MAJOR
    aten_names = ("linear",)
    onnx_names = ("Gemm",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, weight, *bias = tensors(inputs, 2, 3)
        require(x.rank >= 1 and weight.rank == 2, "needs an axis of features, and a matrix")
        made, read = weight.dims
        require(dims_agree(x.dims[-1], read), f"takes {read} features, not {x.dims[-1]}")
        require(all(b.shape == (made,) for b in bias), f"the bias must have {made} elements")
        require(all(t.dtype == x.dtype for t in (weight, *bias)), "the dtypes differ")
        return x.resized(x.rank - 1, made)

    def lower(self, *args: Any) -> Any:
        # On any other layout torch rounds the product before it adds the bias.
        return F.linear(dense(args[0]), *args[1:])

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis < output.rank - 1:
            return passed_through(self, axis, lo, hi, inputs)
        return Piece(self, (None, *[Need(0, lo, hi)] * (len(inputs) - 1)), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return _product_flops(as_tensor(output).numel, inputs[0])

    def scratch_at(self, site: Site) -> int:
        return site.contiguous_copy()

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        return call.emit(cls(), *call.args)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        x, matrix, *bias = call.given
        if call.get("transA") or call.get("alpha", 1) != 1 or (bias and call.get("beta", 1) != 1):
            return None
        if call.get("transB"):
            return call.emit(cls(), x, matrix, *bias)
        if not bias:
            return call.emit(MatMul(), x, matrix)
        if (stored := weight_of(matrix)) is None:
            return call.emit(cls(), x, call.emit(Permute((1, 0)), matrix), *bias)
        turned = AbstractTensor(matrix.tensor.dtype, matrix.tensor.dims[::-1])
        weight = Parameter.weight(matrix.name, Weight(turned, lambda: stored.load().T))
        return call.emit(cls(), x, weight, *bias)

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, x: Value, weight: Value, *bias: Value
    ) -> Value:
        if result.rank == 2 or out.opset >= 29:  # from then on, Gemm takes any rank
            return out.op("Gemm", x, weight, *bias, transB=1)
        y = out.op("MatMul", x, out.transposed(weight, (1, 0)))
        return out.op("Add", y, *bias) if bias else y


@attrs.frozen
class MatMul(Portable):
    """(..., n, k) times (..., k, m). The leading axes broadcast."""

    result_layout = Layout.ROW_MAJOR
    aten_names = ("mm", "bmm", "matmul", "linalg_matmul")
    onnx_names = ("MatMul",)

    def infer(self, inputs: Inputs) -> Abstract:
        a, b = tensors(inputs, 2)
        require(min(a.rank, b.rank) >= 2, "multiplies matrices")
        require(dims_agree(a.dims[-1], b.dims[-2]), f"cannot multiply {a.shape} by {b.shape}")
        require(a.dtype == b.dtype, "the dtypes differ")
        batch = broadcast([a.dims[:-2], b.dims[:-2]])
        return AbstractTensor(a.dtype, (*batch, a.dims[-2], b.dims[-1]))

    def lower(self, *args: Any) -> Any:
        return torch.matmul(*args)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        a, b = broadcast_needs(axis, lo, hi, inputs, output.rank)
        needs = (None if axis == output.rank - 1 else a, None if axis == output.rank - 2 else b)
        return Piece(self, needs, lo, hi)

    def expand(self, node: CNode) -> AnfNode | None:
        return gathered_product(node, *node.args)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return _product_flops(as_tensor(output).numel, inputs[0])

    def scratch_at(self, site: Site) -> int:
        """Each operand of a batched product is copied if it is broadcast or not dense."""
        if not all(arg.tensor.numel for arg in site.node.args):
            return 0
        batch, copies = math.prod(site.node.tensor.sizes[:-2]), 0
        for arg in site.node.args:
            *own, rows, columns = arg.tensor.sizes
            if own and not (math.prod(own) == batch and (batch == 1 or site.is_contiguous(arg))):
                copies += batch * rows * columns * arg.tensor.dtype.itemsize
        return copies + tiled_halves(site.node.args)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        return call.emit(cls(), *call.args)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        if call.for_torch:  # of a vector
            return call.foreign("matmul.default", *call.args)
        return call.emit(cls(), *call.args)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, a: Value, b: Value) -> Value:
        return out.op("MatMul", a, b)


def _product_flops(elements: int, left: Abstract) -> int:
    depth = as_tensor(left).dims[-1]
    return 2 * elements * depth if isinstance(depth, int) else 0


@rule(ATEN, "addmm baddbmm")
def _added_product(call: AtenCall) -> Found:
    alpha, beta = call["alpha"], call["beta"]
    require(isinstance(alpha, int | float) and isinstance(beta, int | float), "is not fixed")
    bias, a, b = call.args
    if (alpha, beta) == (1, 1) and b.tensor.rank == 2 and bias.tensor.shape == b.tensor.dims[1:]:
        return call.emit(Linear(), a, call.emit(Permute((1, 0)), b), bias)
    if alpha != 1 and a.tensor.dtype.itemsize == 2:  # the unscaled product could overflow
        return None
    y = call.emit(MatMul(), a, b)
    if alpha != 1:
        y = pointwise(call, "mul", y, alpha)
    add = Pointwise("add", (("alpha", beta),) if beta != 1 else ())
    return call.emit(add, y, bias) if beta else y


def _terms(call: SourceCall[Any]) -> list[str]:
    """Those of an equation's operands and result, with letters in the place of an ellipsis."""
    equation = call["equation"].replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    pairs = zip(terms, call.args, strict=False)
    count = max((x.tensor.rank - len(t.replace("...", "")) for t, x in pairs), default=0)
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    return [term.replace("...", spare[:count]) for term in terms]


@rule(ATEN, "einsum")
@rule(ONNX, "Einsum")
def _einsum(call: SourceCall[Any]) -> Found:
    """An explicit equation of two operands that is a batched matrix product."""
    if isinstance(call.op, OnnxOp) and call.result.dtype == torch.bfloat16 and not call.for_torch:
        return None  # ONNX Runtime has no such MatMul
    terms = _terms(call)
    plain = all(term.isalpha() and len(set(term)) == len(term) for term in terms)
    if not plain or len(terms) != 3 or len(call.args) != 2:
        return None
    (left, right, result), sizes = terms, dict[str, Dim]()
    for term, operand in zip(terms, call.args, strict=False):
        require(len(term) == operand.tensor.rank, "an ellipsis is broadcast")
        for letter, size in zip(term, operand.tensor.dims, strict=True):
            require(dims_equal(sizes.setdefault(letter, size), size), "an axis is broadcast")
            require(sum(letter in other for other in terms) > 1, "an axis is summed alone")
    require(set(result) <= sizes.keys(), "the result has an axis of its own")
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    depth = [c for c in left if c not in result]

    def arranged(node: AnfNode, letters: list[str], wanted: list[str]) -> AnfNode:
        order = tuple(map(letters.index, wanted))
        return node if letters == wanted else call.emit(Permute(order), node)

    def matrices(node: AnfNode, term: str, down: list[str], across: list[str]) -> AnfNode:
        groups = [*([c] for c in batch), down, across]
        shape = [product(sizes[c] for c in group) for group in groups]
        return reshaped(call, arranged(node, list(term), batch + down + across), shape)

    a, b = call.args
    multiplied = call.emit(
        MatMul(), matrices(a, left, rows, depth), matrices(b, right, depth, columns)
    )
    made = batch + rows + columns
    return arranged(reshaped(call, multiplied, [sizes[c] for c in made]), made, list(result))


@rule(ONNX_AS_ATEN, "Gemm")
def _gemm(call: OnnxCall) -> Found:
    pairs = zip(call.args, ("transA", "transB"), strict=False)
    a, b = (call.emit(Permute((1, 0)), x) if call.get(key) else x for x, key in pairs)
    y = pointwise(call, "mul", call.emit(MatMul(), a, b), call.get("alpha", 1))
    return pointwise(call, "add", y, call.args[2], alpha=call.get("beta", 1)) if call.has(2) else y


@rule(ATEN_AS_ONNX, "matmul.default bmm.default mm.default")
def _matmul(out: OnnxWriter, op: Foreign, a: Value, b: Value) -> Value:
    return out.op("MatMul", a, b)


def tiled_halves(operands: Sequence[AnfNode]) -> int:
    """oneDNN copies computed matrices of a half type into tiles, and pads them."""
    computed = (operand.tensor for operand in operands if not weight_of(operand))
    return widened(t for t in computed if t.dtype.itemsize == 2)
