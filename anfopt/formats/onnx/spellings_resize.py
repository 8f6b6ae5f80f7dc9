"""Resizing in ONNX: its own operator on the axes where that reads the same rows, else tables."""

from __future__ import annotations

import math

import attrs
import numpy as np
import torch

from ... import ops
from ...ir import AbstractTensor
from .emitter import Scope, Value
from .spellings import spells


def _resized(
    out: Scope, x: Value, scales: list[float] | None, sizes: Value | list[int] | None, **how: object
) -> Value:
    unused = out.constant([], torch.float32) if out.opset < 13 else None
    factors = out.constant([1, 1, *scales], torch.float32) if scales else unused
    return out.op("Resize", x, unused, factors, sizes, **how)


@spells(ops.Upsample)
def _upsample(out: Scope, op: ops.Upsample, result: AbstractTensor, x: Value) -> Value:
    how = {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    return _resized(out, x, list(op.factors), None, **how)


@spells(ops.Resize)
def _resize(out: Scope, op: ops.Resize, result: AbstractTensor, x: Value) -> Value:
    given = [n for n in x.tensor.dims[2:] if isinstance(n, int)]
    options = [
        [_native(out, op, s, n, scaled, x.dtype) for s, n in zip(op.axes, given, strict=True)]
        for scaled in (True, False)
    ]
    plans = min(options, key=lambda plans: plans.count(None))
    for axis, (s, plan) in enumerate(zip(op.axes, plans, strict=True), 2):
        if plan is None:
            x = _gathered(out, op, x, axis, s, given[axis - 2], result)
    x = out.cast(x, result.dtype)
    pairs = zip(plans, op.axes, strict=True)
    whole = [plan[0] if plan else ops.Sampling(s.rows, s.rows, 1.0) for plan, s in pairs]
    if any(s.size != s.resized for s in whole):
        how = {
            "mode": op.mode,
            "coordinate_transformation_mode": op.coordinates,
            "nearest_mode": op.rounding if op.mode == "nearest" else None,
            "cubic_coeff_a": float(op.cubic_a) if op.mode == "cubic" else None,
        }
        if plans is options[0]:
            x = _resized(out, x, [s.scale or 1 for s in whole], None, **how)
        else:
            x = _resized(out, x, None, _sizes(out, x, result, [s.resized for s in whole]), **how)
    ranges = {
        axis: (plan[1], plan[1] + s.rows, 1)
        for axis, (s, plan) in enumerate(zip(op.axes, plans, strict=True), 2)
        if plan and plan[0].resized != s.rows
    }
    return out.cut(x, ranges) if ranges else x


def _sizes(out: Scope, x: Value, result: AbstractTensor, spatial: list[int]) -> Value | list[int]:
    leading = [n for n in result.dims[:2] if isinstance(n, int)]
    if len(leading) == 2:
        return leading + spatial
    shape = out.rows(out.op("Shape", x, dtype=torch.int64), 0, 0, 2)
    return out.op("Concat", shape, spatial, axis=0)


def _native(
    out: Scope, op: ops.Resize, s: ops.Sampling, given: int, scaled: bool, dtype: torch.dtype
) -> tuple[ops.Sampling, int] | None:
    """How ONNX's operator, told scales or else sizes, makes the rows; and how many come before."""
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
    plan = ops.Sampling(given, resized, scale if scaled else None)
    part = attrs.evolve(plan, window=(skip, skip + s.rows, 0))
    cpu = torch.device("cpu")
    rows, fractions = attrs.evolve(op, divided=True).positions(part, dtype, cpu)
    wanted, shares = op.positions(s, dtype, cpu)
    if op.mode == "nearest":
        same = torch.equal(rows.clamp(0, given - 1), (wanted - offset).clamp(0, given - 1))
    else:
        same = bool(((rows - wanted + offset) + (fractions - shares)).abs().max() <= 1e-5)
    return (plan, skip) if same else None


def _gathered(
    out: Scope,
    op: ops.Resize,
    x: Value,
    axis: int,
    s: ops.Sampling,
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
