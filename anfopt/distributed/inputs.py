"""Checking that the ranks were called alike, in one short message."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..check.compare import tolerance
from ..errors import RankError
from ..ir import FuncGraph
from .agreement import agreeing, gathered

SAMPLES = 256
"""Enough to tell another batch, or another host's stale file, without reading all of it."""


def same_inputs(graph: FuncGraph, flatten: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """The flat inputs of `graph`, if every rank gets them, with the first rank's samples.

    Those may differ by rounding, as when each rank has computed its input.
    """
    record = np.zeros(1 + len(graph.parameters) * SAMPLES)
    inputs: Sequence[Any] = ()
    failure = None
    try:
        inputs = flatten()
        for row, value in zip(record[1:].reshape(-1, SAMPLES), inputs, strict=True):
            row[:] = _sampled(value)
    except Exception as error:
        record[0], failure = 1, error
    records = gathered(torch.from_numpy(record)).numpy()
    if records[:, 0].any():
        with agreeing():
            if failure:
                raise failure
    for place, (parameter, value) in enumerate(zip(graph.parameters, inputs, strict=True)):
        samples = records[:, 1 + place * SAMPLES :][:, :SAMPLES]
        share = tolerance(value.dtype) if isinstance(value, torch.Tensor) else 0
        limit = share * np.abs(samples[0]).max(where=np.isfinite(samples[0]), initial=0)
        agree = np.isclose(samples, samples[0], rtol=0, atol=limit, equal_nan=True).all(1)
        if not agree.all():
            raise RankError(
                f"rank {agree.argmin()} was given different inputs from rank 0: "
                f"{parameter.name!r} has other values, and every rank needs the same whole input"
            )
    return inputs


def _sampled(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float) else 0
    if not value.numel():
        return 0
    value = torch.atleast_1d(value.detach())
    picked = value[_places(value.shape, value.device)].cpu()
    return (picked.real + picked.imag if picked.is_complex() else picked).double().numpy()


@functools.lru_cache(64)
def _places(shape: torch.Size, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Evenly spread, from the first element to the last."""
    flat = np.arange(SAMPLES) * (shape.numel() - 1) // (SAMPLES - 1)
    return tuple(
        torch.tensor(each, device="cpu").to(device) for each in np.unravel_index(flat, shape)
    )
