"""A fused group on the CPU: torch operators on blocks that stay in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...analysis.storage import Storage
from ...ir import AnfNode, CNode, ValueNode
from ...ops import Expand
from ...ops.composite import BLOCK, Fusion, as_sum, is_sum
from ...ops.statistics import accumulator
from ..buffers import memory_order
from . import kernels, pages

Box = list[tuple[int, int, int]]
"""The axes that are cut, each with a start and a length."""


class _Step(NamedTuple):
    node: CNode
    function: Callable[..., torch.Tensor] | None
    """None for a broadcast, whose shape is the block's."""
    dying: tuple[AnfNode, ...]


class BlockRunner:
    """Keeps nothing between calls. Blocks follow one another, so every run gives the same bits."""

    def __init__(self, fusion: Fusion, block: int = BLOCK) -> None:
        self.fusion, self.block = fusion, block
        storage = Storage(fusion.graph)
        last = {arg: node for node in fusion.steps for arg in (node, *node.args)}
        self._constants: dict[AnfNode, Any] = {a: a.value for a in last if isinstance(a, ValueNode)}
        self._steps = [
            _Step(
                node,
                self._function(node, storage),
                tuple(each for each in {node, *node.args} if last[each] is node),
            )
            for node in fusion.steps
        ]

    def _function(self, node: CNode, storage: Storage) -> Callable[..., torch.Tensor] | None:
        if is_sum(node):
            axes, wide = self.fusion.axes, accumulator(node.args[0].tensor.dtype)
            return lambda x: x.sum(axes, True, dtype=wide)
        if isinstance(node.callee, Expand):
            return None
        return kernels.select(node, storage.overwritten(node))

    def __call__(self, *args: torch.Tensor) -> Any:
        fusion = self.fusion
        inputs: dict[AnfNode, torch.Tensor] = dict(zip(fusion.graph.parameters, args, strict=True))
        totals = {value: inputs.pop(buffer) for buffer, value in fusion.added}
        order = memory_order(fusion.shape, list(inputs.values()))
        results: dict[AnfNode, torch.Tensor] = {}
        for node in fusion.outputs:
            if isinstance(node, CNode) and is_sum(node):
                wide = accumulator(node.args[0].tensor.dtype)
                totals[node] = _empty(node, order, wide).zero_()
            else:
                results[node] = _empty(node, order, node.tensor.dtype)
        for box in _boxes(fusion.shape, order, self.block):
            self._run(box, inputs, results, totals)
        for node in fusion.outputs:
            if isinstance(node, CNode) and is_sum(node):
                divisor = as_sum(node).divisor
                total = totals[node].div_(divisor) if divisor else totals[node]
                results[node] = total.to(node.tensor.dtype)
        outputs = tuple(results[node] for node in fusion.outputs)
        return outputs if fusion.is_tuple else outputs[0]

    def _run(
        self,
        box: Box,
        inputs: dict[AnfNode, torch.Tensor],
        results: dict[AnfNode, torch.Tensor],
        totals: dict[AnfNode, torch.Tensor],
    ) -> None:
        shape = list(self.fusion.shape)
        for axis, _, length in box:
            shape[axis] = length
        values: dict[AnfNode, Any] = {p: _cut(x, box, len(shape)) for p, x in inputs.items()}
        for given in totals.keys() & inputs.keys():
            _cut(totals[given], box, len(shape)).add_(values[given])
        values.update(self._constants)
        for node, function, dying in self._steps:
            if function is None:
                values[node] = values[node.args[0]].expand(shape)
            else:
                values[node] = function(*[values[arg] for arg in node.args])
            if node in totals:
                _cut(totals[node], box, len(shape)).add_(values[node])
            elif node in results:
                _cut(results[node], box, len(shape)).copy_(values[node])
            for each in dying:
                del values[each]


def _empty(node: AnfNode, order: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    dense = pages.empty([node.tensor.sizes[axis] for axis in order], dtype)
    return dense.permute([order.index(a) for a in range(len(order))])


def _cut(x: torch.Tensor, box: Box, rank: int) -> torch.Tensor:
    """The part of a tensor that meets the box. An axis that it lacks, or reduces, stays whole."""
    for axis, start, length in box:
        own = axis - rank + x.dim()
        if own >= 0 and x.shape[own] > 1:
            x = x.narrow(own, start, length)
    return x


def _boxes(shape: Sequence[int], order: Sequence[int], block: int) -> Iterator[Box]:
    """Boxes of at most `block` elements that cover `shape`, in the order of memory."""
    cuts: list[Box] = []
    inner = math.prod(shape)
    for axis in order:
        if inner <= block:
            break
        size = shape[axis]
        inner //= size
        count = -(-size // max(block // inner, 1))
        step = -(-size // count)
        cuts.append([(axis, start, min(step, size - start)) for start in range(0, size, step)])
    return map(list, itertools.product(*cuts))
