"""Computing foreign operators on constants, ahead of any call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import ModelError
from ...ir import AbstractTensor, AbstractTuple, Parameter, ValueNode, items_of
from ...ops import OnnxOp
from ...ops.folding import elements_in
from .inference import inferred, node_model
from .session import lean_options, start

_QUANTIZING = ("DequantizeLinear", "QuantizeLinear")
"""These stay, even on constants: runtimes look for them to pick their integer kernels."""
_MODEST = ("Compress", "NonZero", "Unique")
"""The data decides the size of their results, but it is at most a few times their operands'."""
_MOST_ELEMENTS = 1 << 22
"""The limit of a result whose size shows only once the operands are known."""


def evaluate(op: OnnxOp, args: Sequence[Any]) -> Any:
    """The value of a pure operator on tensors, or None if it should not or cannot be computed."""
    results = items_of(op.result)
    tensors = all(isinstance(item, AbstractTensor) for item in results) and all(
        arg is None or isinstance(arg, torch.Tensor) for arg in args
    )
    if not (op.is_pure and tensors) or op.op_type in _QUANTIZING:
        return None
    operands = [ValueNode(None) if arg is None else Parameter.weight("", arg) for arg in args]
    is_bounded = elements_in(op.result) < math.inf or op.op_type in _MODEST
    if not is_bounded and elements_in(inferred(op, operands)) > _MOST_ELEMENTS:
        return None
    try:
        run = start(node_model(op, operands).SerializeToString(), op.type_name, lean_options(1))
        values = run([arg for arg in args if arg is not None])
    except ModelError:
        return None
    return tuple(values) if isinstance(op.result, AbstractTuple) else values[0]
