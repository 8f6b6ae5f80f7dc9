"""A source's own rounding: how far it is from itself when it is computed in another way.

Both sides of each pair come from anfopt's graph of the source, and neither from its file.
Otherwise an operator that anfopt had misread would pass for rounding, and excuse itself.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch.utils._pytree import tree_map

from .. import formats
from ..ir import AbstractTensor, FuncGraph, Primitive
from ..ops import Cast, ConvBase, Foreign, OnnxOp, Quantize, Resize, evaluate
from ..ops.base import put
from ..ops.evaluate import lowering
from ..ops.foreign import mapped
from ..target.precision import AsTf32, tf32_operands
from .compare import chunks, differences
from .engines import graph_runner
from .running import NotComparedError, Source, fitting, memory_to_check, onnx_file, outputs_of

TIMES = 4
"""A result may be this many spreads away from its source."""

_HALFWAY = 1e-5
"""A value is halfway between two steps if it is within this share of its tensor's largest."""
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear")


def with_spreads(
    graph: FuncGraph, inputs: Sequence[Any], source: Source
) -> tuple[list[Any], list[float]]:
    """The tuple that `graph`, a part of `source`, returns; and the spread of each item as a
    relative error."""
    found = fitting(graph)
    if found is None:
        raise NotComparedError("measuring it would not fit in this machine's memory")
    count, banded = found
    runs, twins = [], []
    if source.in_onnx_runtime and count == 1:
        with onnx_file(graph) as path:
            runs.append(outputs_of(formats.source_runner(path), inputs))
            twins.append(outputs_of(formats.runner_without_rewrites(path), inputs))
    # ONNX Runtime computes half types in float32, which hides the rounding that they ask for.
    runs.append(outputs_of(graph_runner(banded), inputs))
    twins += (coarse := _in_tf32(banded, inputs, source.devices))
    if not coarse or _narrowest(graph) < 4:  # beside TF32, float32's own rounding is slight
        twins += _in_float64(graph, inputs)
    twins += _with_other_steps(banded, inputs)
    pairs = [(run, twin) for run in runs for twin in twins]
    spreads = [
        max((_distance(run[i], twin[i]) for run, twin in pairs), default=0.0)
        for i in range(len(runs[0]))
    ]
    return runs[0], spreads


def _distance(value: Any, twin: Any) -> float:
    """The relative error where both are finite: an overflow is no measure of rounding."""
    if not isinstance(value, torch.Tensor) or value.shape != twin.shape:
        return 0.0
    worst = scale = 0.0
    for _, a, b in chunks(twin, value):
        errors, magnitude = differences(a, b)
        worst, scale = max(worst, errors.nan_to_num(posinf=0).max().item()), max(scale, magnitude)
    return worst / scale if scale else 0.0


def _in_tf32(graph: FuncGraph, inputs: Sequence[Any], devices: Iterable[str]) -> list[list[Any]]:
    """The outputs as these devices may round them; or nothing, if they have no use for TF32."""
    if not (operands := tf32_operands(devices)):
        return []
    run = graph_runner(graph)
    with AsTf32(operands) as rounding:
        outputs = outputs_of(run, inputs)
    return [outputs] if rounding.has_rounded else []


def _with_other_steps(graph: FuncGraph, inputs: Sequence[Any]) -> list[list[Any]]:
    """The outputs with each value that lies halfway between two steps rounded up, and then down.

    One such value moves an output by far more than the tolerance, and whether two ways to compute
    part at it is chance. So the other twins may show no spread at all.
    """
    if not any(_quantizes(node.callee) for node in graph.all_cnodes()):
        return []
    graph = formats.for_torch(formats.seeded(graph))

    def nudging(share: float, op: Primitive) -> Callable[..., Any]:
        compute = lowering(op)
        if not _quantizes(op):
            return compute

        def nudged(*args: Any) -> Any:
            place = next(i for i, x in enumerate(args) if isinstance(x, torch.Tensor))
            x = args[place]
            reach = x.abs().nan_to_num(0, 0).max() if x.numel() else 0
            return compute(*put(args, place, (x + share * reach).to(x.dtype)))

        return nudged

    lowerings = (functools.partial(nudging, share) for share in (_HALFWAY, -_HALFWAY))
    runs = (functools.partial(evaluate, graph, lower=each) for each in lowerings)
    return [outputs_of(run, inputs) for run in runs]


def _quantizes(op: Primitive | FuncGraph) -> bool:
    return isinstance(op, Quantize) or (isinstance(op, OnnxOp) and op.op_type in _QUANTIZING)


def _narrowest(graph: FuncGraph) -> int:
    """The bytes of its narrowest float, and at most 4."""
    types = (n.abstract.dtype for n in graph.all_cnodes() if isinstance(n.abstract, AbstractTensor))
    return min([4, *(dtype.itemsize for dtype in types if dtype.is_floating_point)])


def _in_float64(graph: FuncGraph, inputs: Sequence[Any]) -> list[list[Any]]:
    """The outputs with every float widened; or nothing, where that cannot be computed."""
    found = fitting(formats.for_torch(formats.seeded(graph)), _memory_in_float64)
    if found is None:
        return []

    def run(flat: list[Any]) -> Any:
        wide = tree_map(_widened, flat)
        return evaluate(found[1], wide, load=lambda w: _widened(w.load()), lower=_wide_lowering)

    with contextlib.suppress(RuntimeError):  # an operator has no kernel for float64
        return [outputs_of(run, inputs)]
    return []


def _memory_in_float64(graph: FuncGraph) -> float:
    """Torch unfolds the whole input of a convolution in float64, once for each tap."""
    unfolded = 0
    for node in graph.all_cnodes():
        if isinstance(op := node.callee, ConvBase):
            products = op.flops([arg.abstract for arg in node.args], node.abstract) // 2
            unfolded = max(unfolded, products // min(op.channels(node.args[1].tensor)))
    return 8 * (memory_to_check(graph) / _narrowest(graph) + unfolded)


def _wide_lowering(op: Primitive) -> Callable[..., Any]:
    if isinstance(op, Cast):
        op = Cast(_widened(op.dtype))
    elif isinstance(op, Foreign):
        op = attrs.evolve(op, args=mapped(op.args, _widened), kwargs=mapped(op.kwargs, _widened))
    elif isinstance(op, Resize) and op.mode == "nearest":  # in float64 it may pick other rows
        pick = op.lower
        return lambda x: _widened(pick(x.float() if x.is_floating_point() else x))
    compute = lowering(op)
    return lambda *args: tree_map(_widened, compute(*args))


def _widened(value: Any) -> Any:
    """A float tensor or dtype at its widest, and anything else as it is."""
    if isinstance(value, torch.Tensor):
        return value.to(_widened(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value
