"""How a Resize is written as ONNX."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch

from ..ir import AbstractTensor, Dim
from .sampling import Sampler, Sampling
from .writer import OnnxWriter, Value


def written(op: Sampler, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
    """ONNX's own operator on the axes where that reads the same rows, else tables."""
    given = [n for n in x.tensor.dims[2:] if isinstance(n, int)]
    axes = list(zip(op.axes, given, strict=True))
    options = [
        [_native(op, out, s, n, scaled, x.dtype) for s, n in axes] for scaled in (True, False)
    ]
    plans = min(options, key=lambda plans: plans.count(None))
    for axis, (s, plan) in enumerate(zip(op.axes, plans, strict=True), 2):
        if plan is None:
            x = _by_tables(op, out, x, axis, s, given[axis - 2], result)
    x = out.cast(x, result.dtype)
    pairs = zip(plans, op.axes, strict=True)
    whole = [plan[0] if plan else Sampling(s.rows, s.rows, 1.0) for plan, s in pairs]
    if any(s.size != s.resized for s in whole):
        how = op.mode, op.coordinates, op.rounding, float(op.cubic_a)
        if plans is options[0]:
            x = resized(out, x, [s.scale or 1 for s in whole], None, *how)
        else:
            sizes = _sizes(out, x, result.dims, [s.resized for s in whole])
            x = resized(out, x, None, sizes, *how)
    ranges = {
        axis: (plan[1], plan[1] + s.rows, 1)
        for axis, (s, plan) in enumerate(zip(op.axes, plans, strict=True), 2)
        if plan and plan[0].resized != s.rows
    }
    return out.cut(x, ranges) if ranges else x


def _native(
    op: Sampler, out: OnnxWriter, s: Sampling, given: int, scaled: bool, dtype: torch.dtype
) -> tuple[Sampling, int] | None:
    """How ONNX's operator, told scales or sizes, makes the rows; and how many come before."""
    if op.coordinates == "half_pixel_symmetric" and out.opset < 19:
        return None
    if op.mode == "cubic" and len(op.axes) != 2:
        return None
    start, _, offset = s.bounds
    scale = float(np.float32(s.scale or s.resized / s.size))
    resized = math.floor(np.float32(given) * np.float32(scale)) if scaled or s.window else s.resized
    if scaled and resized != math.floor(given * scale):
        return None  # shape inference, in float64, would disagree with the runtime
    skip = round(start - offset * scale)
    if skip < 0 or skip + s.rows > resized or (resized == given and scale != 1):
        return None
    plan = Sampling(given, resized, scale if scaled else None)
    part = attrs.evolve(plan, window=(skip, skip + s.rows, 0))
    cpu = torch.device("cpu")
    rows, fractions = attrs.evolve(op, divided=True).positions(part, dtype, cpu)
    wanted, shares = op.positions(s, dtype, cpu)
    if op.mode == "nearest":
        same = torch.equal(rows.clamp(0, given - 1), (wanted - offset).clamp(0, given - 1))
    else:
        same = bool(((rows - wanted + offset) + (fractions - shares)).abs().max() <= 1e-5)
    return (plan, skip) if same else None


def _by_tables(
    op: Sampler,
    out: OnnxWriter,
    x: Value,
    axis: int,
    s: Sampling,
    given: int,
    result: AbstractTensor,
) -> Value:
    total = None
    for rows, share in op.taps(s, given, result.dtype, torch.device("cpu")):
        term = out.op("Gather", x, out.table(rows), axis=axis)
        if share is not None:
            share = share.reshape(-1, *[1] * (result.rank - axis - 1))
            term = out.op("Mul", out.cast(term, share.dtype), out.table(share))
        total = term if total is None else out.op("Add", total, term)
    assert total is not None
    return total


def resized(
    out: OnnxWriter,
    x: Value,
    scales: Any,
    sizes: Any,
    mode: str,
    coordinates: str,
    rounding: str = "floor",
    cubic_a: float | None = None,
) -> Value:
    """ONNX's operator, told the `scales` of the spatial axes or else the `sizes` of all."""
    how = {
        "mode": mode,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": rounding if mode == "nearest" else None,
        "cubic_coeff_a": cubic_a if mode == "cubic" else None,
    }
    unused = out.constant([], torch.float32) if out.opset < 13 else None
    factors = out.constant([1, 1, *scales], torch.float32) if scales else unused
    return out.op("Resize", x, unused, factors, sizes, **how)


def _sizes(out: OnnxWriter, x: Value, dims: Sequence[Dim], spatial: list[int]) -> Value | list[int]:
    leading = [n for n in dims[:2] if isinstance(n, int)]
    if len(leading) == 2:
        return leading + spatial
    return out.op("Concat", out.rows(out.shape(x), 0, 0, 2), spatial, axis=0)
