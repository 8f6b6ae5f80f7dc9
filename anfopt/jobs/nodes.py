"""Short ways to make the nodes that go around a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..data.base import DType
from ..ir import AnfNode, CNode, Parameter, Primitive, ValueNode
from ..ops import Cast, Permute, Pointwise, Reshape, Slice


def call(op: Primitive, *args: Any) -> AnfNode:
    nodes = [arg if isinstance(arg, AnfNode) else ValueNode(arg) for arg in args]
    return CNode(op, nodes, name=f"data.{op.type_name.lower()}")


def apply(function: str, *args: Any) -> AnfNode:
    return call(Pointwise(function), *args)


def cast(x: AnfNode, dtype: torch.dtype) -> AnfNode:
    return x if x.tensor.dtype == dtype else call(Cast(dtype), x)


def rows(x: AnfNode, axis: int, start: int, stop: int) -> AnfNode:
    return x if stop - start == x.tensor.dims[axis] else call(Slice(axis, start, stop), x)


def along(x: AnfNode, axis: int | None, values: Sequence[float]) -> AnfNode | float:
    """An operand for `x` with one of `values` for each row of `axis`."""
    if len(set(values)) == 1:
        return values[0]
    shape = [-1 if each == axis else 1 for each in range(x.tensor.rank)]
    return Parameter.weight("data.terms", torch.tensor(values, dtype=x.tensor.dtype).view(shape))


def arranged(x: AnfNode, order: Sequence[int | None]) -> AnfNode:
    """Axis `i` is axis `order[i]` of `x`, or a new one. Those left out have one row."""
    sizes, kept = x.tensor.sizes, [axis for axis in order if axis is not None]
    shape = tuple(1 if axis is None else sizes[axis] for axis in order)
    long = [axis for axis in kept if sizes[axis] != 1]
    if long != sorted(long):
        x = call(Permute((*(a for a in range(len(sizes)) if a not in kept), *kept)), x)
    return x if x.tensor.sizes == shape else call(Reshape(shape), x)


def torch_type(dtype: DType) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.str)).dtype


def numpy_type(dtype: torch.dtype) -> DType:
    """NumPy has no bfloat16."""
    return torch.empty(0, dtype=torch.float32 if dtype == torch.bfloat16 else dtype).numpy().dtype
