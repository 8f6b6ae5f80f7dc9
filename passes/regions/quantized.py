"""Streams quantized models so that they stay quantized.

ONNX Runtime picks an integer kernel where it finds Dequantize, an operator and Quantize in a row,
with no slice or join of a halo between them. So while a plan is made, such a row is one node: halo
rows and kept tensors are then integers, and so are the weights that a step is given. The finished
graph has the plain nodes again.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import torch

from anfopt.analysis.memory import dequantized_bytes
from anfopt.ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    Parameter,
    TupleGetItem,
    ValueNode,
    as_tensor,
    weight_of,
)
from anfopt.ops import Dequantize, Need, Op, Piece, Pointwise, Quantize, Reduce, Reduction, Refusal
from anfopt.ops.base import Inputs, Site
from anfopt.ops.folding import folded
from anfopt.ops.foreign_onnx import MICROSOFT, OnnxOp
from anfopt.ops.loop import rewritten
from anfopt.ops.portable import Portable
from anfopt.target.cost import ONNX_RUNTIME

from .ranges import Range

T = TypeVar("T")

_CLIPS = ("relu", "hardtanh", "clamp")
"""A runtime leaves these to the range of the Quantize that follows."""


@attrs.frozen
class _Unit(Op):
    """`op`, with the Dequantize of each operand that has one `before` it, and the operators that
    come `after` it. `counts` says how many of the unit's operands each of those two takes."""

    op: Op
    before: tuple[Dequantize | None, ...]
    after: tuple[Op, ...]
    counts: tuple[int, ...]

    @property
    def type_name(self) -> str:
        return self.op.type_name

    @property
    def has_queries(self) -> bool:  # type: ignore[override]
        return self.op.has_queries

    def _shared(self, operands: Sequence[T]) -> tuple[list[Any], list[Any]]:
        """Each of `before` and of `after`, paired with its operands."""
        rest: Iterator[T] = iter(operands)
        groups = [list(itertools.islice(rest, count)) for count in self.counts]
        pairs = list(zip((*self.before, *self.after), groups, strict=True))
        return pairs[: len(self.before)], pairs[len(self.before) :]

    def _floats(self, inputs: Inputs) -> list[Abstract]:
        return [op.infer(group) if op else group[0] for op, group in self._shared(inputs)[0]]

    def nodes(self, node: CNode) -> list[CNode]:
        """A call of it, as new plain nodes: those before, the call of `op`, and those after."""
        how: dict[str, Any] = {"device": node.device, "is_split": node.is_split}
        before, after = self._shared(node.args)
        args = [
            CNode(op, group, name=f"dequantized.{node.name}", **how) if op else group[0]
            for op, group in before
        ]
        made = [x for x, op in zip(args, self.before, strict=True) if op]
        made.append(node.like(self.op, args))
        for op, group in after:
            made.append(node.like(op, [made[-1], *group]))
        made[-1].abstract = node.abstract
        return made

    def infer(self, inputs: Inputs) -> Abstract:
        result = self.op.infer(self._floats(inputs))
        for op, group in self._shared(inputs)[1]:
            result = op.infer([result, *group])
        return result

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        floats, (before, after) = self._floats(inputs), self._shared(inputs)
        result = as_tensor(self.op.infer(floats))
        piece = self.op.region(axis, lo, hi, floats, result)
        needs: list[Need | None] = []
        for need, x, (op, group) in zip(piece.needs, floats, before, strict=True):
            if need and need.lo == need.hi:
                raise Refusal(f"{self.type_name} joins quantized tensors along axis {axis}")
            needs += op.region(*need, group, x).needs if need and op else [need] * len(group)
        for op, group in after:
            needs += op.region(axis, piece.lo, piece.hi, [result, *group], result).needs[1:]
        return piece._replace(op=attrs.evolve(self, op=piece.op), needs=tuple(needs))

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return self.op.named_axes(output)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return self.op.flops(self._floats(inputs), output)

    def scratch_at(self, site: Site) -> int:
        """The floats count, since no runtime promises to do without them."""
        nodes, most = self.nodes(site.node), 0
        held: dict[AnfNode, int] = {}
        for node in nodes:
            assert isinstance(node.callee, Op)
            if site.is_constant(node) and (site.is_tuned or site.packs_weights):
                resident = dequantized_bytes(node, is_tuned=site.is_tuned)
                held[node] = math.ceil(resident / ONNX_RUNTIME.heap_slack)  # as scratch is scaled
                continue
            held[node] = node.abstract.nbytes
            most = max(most, sum(held.values()) + node.callee.scratch_at(site._replace(node=node)))
            held = {value: size for value, size in held.items() if value not in node.args}
        return max(most - site.node.abstract.nbytes, 0)


def plain(graph: FuncGraph) -> FuncGraph:
    """The graph with no unit left in it."""

    def spelt(node: CNode, _: FuncGraph) -> CNode | None:
        return node.callee.nodes(node)[-1] if isinstance(node.callee, _Unit) else None

    has_any = any(isinstance(node.callee, _Unit) for node in graph.all_cnodes())
    return rewritten(graph, spelt) if has_any else graph


class Quantization:
    """Spells the nodes of `source` that have `regions` for the planner, one after the other."""

    def __init__(self, source: FuncGraph, regions: Mapping[CNode, object]) -> None:
        self._source, self._regions = source, regions
        self._range = functools.cache(Range)

    @functools.cached_property
    def _users(self) -> Mapping[AnfNode, list[CNode]]:
        users = collections.defaultdict(list)
        for node in (*self._source.cnodes(), self._source.return_node):
            for arg in node.args:
                users[arg].append(node)
        return users

    def spelt(self, node: CNode, copy: CNode) -> AnfNode | None:
        """What stands for `node`, given a copy of it that reads what stands for its operands."""
        op = node.callee
        if isinstance(op, TupleGetItem) and self._quantizes_for_convolution(node.args[0]):
            return self._range(copy.args[0]).result(op.index)
        if node.type_name == f"{MICROSOFT}.QLinearGlobalAveragePool":
            return _averaged(copy)
        if isinstance(op, Quantize):
            if weight := folded(copy, lambda _: True):
                return weight
            if node.tensor.dtype == torch.int8 and self._is_shifted(node):
                copy = _unsigned(copy)
            return self._appended(node, copy) or copy
        if isinstance(op, Dequantize):
            was_shifted = copy.args[0].tensor.dtype != node.args[0].tensor.dtype
            return _unsigned(copy) if was_shifted else None
        if isinstance(op, Pointwise) and op.fn in _CLIPS and (longer := self._appended(node, copy)):
            return longer
        if isinstance(op, Reduction):  # a sweep gathers it from the strips of its very operand
            return None
        return _unit(op, copy) if isinstance(op, Portable) else None

    def _quantizes_for_convolution(self, node: AnfNode) -> bool:
        """One that a matrix product reads stays as it is, for ONNX Runtime to fuse."""
        if not isinstance(node, CNode) or node.type_name != "onnx.DynamicQuantizeLinear":
            return False
        readers = (reader for item in self._users[node] for reader in self._users[item])
        return any(reader.type_name == "onnx.ConvInteger" for reader in readers)

    def _is_shifted(self, quantize: CNode) -> bool:
        """Whether ONNX Runtime turns its int8 into uint8, which its kernels for x86 need. It does
        so where one Dequantize has one reader, but cannot across the join of a halo. Shifting
        more would pick other kernels than the source gets, and they round otherwise."""
        user, *others = self._users[quantize]
        if others or not isinstance(user.callee, Dequantize) or len(self._users[user]) > 1:
            return False
        has_zeros = all(len(n.args) == 3 and weight_of(n.args[2]) for n in (quantize, user))
        return has_zeros and user in self._regions

    def _appended(self, node: CNode, copy: CNode) -> CNode | None:
        """The unit that makes the first operand, with this node at its end."""
        source, (made, *others) = node.args[0], copy.args
        if not (isinstance(made, CNode) and isinstance(unit := made.callee, _Unit)):
            return None
        assert isinstance(source, CNode) and isinstance(copy.callee, Op)
        is_alone = self._users[source] == [node] and self._regions[source] is self._regions[node]
        has_settings = all(isinstance(x, ValueNode) or weight_of(x) for x in others)
        if not (is_alone and has_settings and made.tensor.shape == copy.tensor.shape):
            return None
        after, counts = (*unit.after, copy.callee), (*unit.counts, len(others))
        longer = attrs.evolve(unit, after=after, counts=counts)
        whole = made.like(longer, [*made.args, *others], copy.abstract)
        whole.origins += copy.origins
        return whole


def _unit(op: Op, node: CNode) -> CNode | None:
    before = [_dequantize(x) for x in node.args]
    if not any(before) or not isinstance(node.abstract, AbstractTensor):
        return None
    pairs = zip(node.args, before, strict=True)
    groups = [x.args if step and isinstance(x, CNode) else [x] for x, step in pairs]
    unit = _Unit(op, tuple(before), (), tuple(map(len, groups)))
    return node.like(unit, itertools.chain(*groups), node.abstract)


def _dequantize(node: AnfNode) -> Dequantize | None:
    """Its operator, if it dequantizes a weight or bytes: there are no kernels for wider steps."""
    if not (isinstance(node, CNode) and isinstance(op := node.callee, Dequantize)):
        return None
    return op if weight_of(node.args[0]) or node.args[0].tensor.dtype.itemsize == 1 else None


def _averaged(node: CNode) -> CNode | None:
    """A quantized global pool, with a mean that a sweep can gather from strips."""
    op, (x, *terms) = node.callee, node.args
    assert isinstance(op, OnnxOp)
    is_plain = all(isinstance(t.abstract, AbstractTensor) and t.tensor.numel == 1 for t in terms)
    if len(terms) != 4 or not is_plain or getattr(x.abstract, "shape", None) is None:
        return None
    rank = x.tensor.rank
    axes = range(1, rank - 1) if op.has_channels_last else range(2, rank)
    floats = node.like(Dequantize(), [x, *terms[:2]])
    mean = node.like(Reduce(tuple(axes), "mean"), [floats])
    return node.like(Quantize(), [mean, *terms[2:]])


def _unsigned(node: CNode) -> CNode:
    """A Quantize or Dequantize of int8, for the same floats as uint8."""
    x, scale, zero = node.args
    weight = weight_of(zero)
    assert weight is not None
    shifted = Parameter.weight(f"{zero.name}.unsigned", (weight.load().short() + 128).byte())
    return node.like(node.callee, [x, scale, shifted])
