"""Recognition of matrix products and attention."""

from __future__ import annotations

import math

from ...ir import AbstractTuple, AnfNode, ValueNode
from ...ops import Attention, Linear, MatMul, Permute, Pointwise
from ...ops.base import require
from .call import Call
from .rules import Found, rule


@rule("linear")
def _linear(call: Call) -> Found:
    return call.emit(Linear(), *call.operands)


@rule("mm bmm matmul linalg_matmul")
def _product(call: Call) -> Found:
    return call.emit(MatMul(), *call.operands)


@rule("addmm baddbmm")
def _added_product(call: Call) -> Found:
    alpha, beta = call["alpha"], call["beta"]
    require(isinstance(alpha, int | float) and isinstance(beta, int | float), "is not fixed")
    bias, a, b = call.operands
    if (alpha, beta) == (1, 1) and b.tensor.rank == 2 and bias.tensor.shape == b.tensor.dims[1:]:
        return call.emit(Linear(), a, call.emit(Permute((1, 0)), b), bias)
    if alpha != 1 and a.tensor.dtype.itemsize == 2:  # the unscaled product could overflow
        return None
    product = call.emit(MatMul(), a, b)
    if alpha != 1:
        product = call.emit(Pointwise("mul"), product, ValueNode(alpha))
    add = Pointwise("add", (("alpha", beta),) if beta != 1 else ())
    return call.emit(add, product, bias) if beta else product


@rule("einsum")
def _einsum(call: Call) -> Found:
    """An explicit equation of two operands that is a batched matrix product."""
    terms = call["equation"].replace(" ", "").replace("->", ",").split(",")
    plain = all(term.isalpha() and len(set(term)) == len(term) for term in terms)
    if not plain or len(terms) != 3 or len(call["tensors"]) != 2:
        return None
    (left, right, result), sizes = terms, dict[str, int]()
    for term, operand in zip(terms, call["tensors"], strict=False):
        for letter, size in zip(term, operand.tensor.sizes, strict=True):
            require(sizes.setdefault(letter, size) == size, "an axis is broadcast")
            require(sum(letter in other for other in terms) > 1, "an axis is summed alone")
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    depth = [c for c in left if c not in result]

    def arranged(node: AnfNode, letters: list[str], wanted: list[str]) -> AnfNode:
        order = tuple(map(letters.index, wanted))
        return node if letters == wanted else call.emit(Permute(order), node)

    def matrices(node: AnfNode, term: str, down: list[str], across: list[str]) -> AnfNode:
        groups = [*([c] for c in batch), down, across]
        shape = [math.prod(sizes[c] for c in group) for group in groups]
        return call.reshaped(arranged(node, list(term), batch + down + across), shape)

    a, b = call["tensors"]
    product = call.emit(
        MatMul(), matrices(a, left, rows, depth), matrices(b, right, depth, columns)
    )
    made = batch + rows + columns
    return arranged(call.reshaped(product, [sizes[c] for c in made]), made, list(result))


@rule("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
def _attention(call: Call) -> Found:
    if call["dropout_p"] or not isinstance(call["scale"], int | float | None):
        return None
    require(isinstance(call["is_causal"], bool), "is not fixed")
    y = call.emit(Attention(call["scale"], 0 if call["is_causal"] else None), *call.operands)
    return [y] if isinstance(call.op.result, AbstractTuple) else y
