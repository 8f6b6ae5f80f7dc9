"""Running models and single operators in ONNX Runtime, on torch tensors."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from ...errors import ModelError
from ...ir import AbstractTensor, AbstractTuple, Parameter, ValueNode, items_of
from ...ops import OnnxOp
from ...ops.folding import elements_in
from .inference import inferred, node_proto
from .values import DTYPES, code_of, from_bytes, to_bytes, type_of

_NOT_IN_NUMPY = ("bfloat16", "float8")
_QUANTIZING = ("DequantizeLinear", "QuantizeLinear")
"""These stay, even on constants: runtimes look for them to pick their integer kernels."""
_MODEST = ("Compress", "NonZero", "Unique")
"""The data decides the size of their results, but it is at most a few times their operands'."""
_MOST_ELEMENTS = 1 << 22
"""The limit of a result whose size shows only once the operands are known."""


def start(
    model: str | bytes, subject: str, options: Any = None
) -> Callable[[Sequence[Any]], list[Any]]:
    """A session on the CPU, as a function from flat inputs to flat outputs."""
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its classes have no other common base
        raise ModelError(f"ONNX Runtime cannot load {subject}: {error}") from error
    names = [item.name for item in session.get_inputs()]
    raw = any(word in item.type for item in session.get_outputs() for word in _NOT_IN_NUMPY)

    def run(flat: Sequence[Any]) -> list[Any]:
        try:
            feed = {name: _fed(value, raw) for name, value in zip(names, flat, strict=True)}
            if raw:
                return [_copied(value) for value in session.run_with_ort_values(None, feed)]
            return [_fetched(value) for value in session.run(None, feed)]
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot run {subject}: {error}") from error

    return run


def _fed(value: Any, wrapped: bool) -> Any:
    if isinstance(value, list):
        return [_fed(item, False) for item in value]
    if not isinstance(value, torch.Tensor):
        return np.asarray(value) if isinstance(value, bool | int | float) else value
    if not wrapped and not any(word in str(value.dtype) for word in _NOT_IN_NUMPY):
        return value.detach().cpu().contiguous().numpy()
    data = to_bytes(value).view(f"u{value.dtype.itemsize}").reshape(value.shape)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(data, code_of(value.dtype))


def _fetched(value: Any) -> Any:
    if isinstance(value, list):
        return [_fetched(item) for item in value]
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return torch.from_numpy(value) if numeric else value


def _copied(value: Any) -> torch.Tensor:
    abstract = AbstractTensor(DTYPES[value.element_type()], tuple(value.shape()))
    data = bytearray(ctypes.string_at(value.data_ptr(), abstract.nbytes))
    return from_bytes(np.frombuffer(data, np.uint8), abstract)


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
    node = node_proto(op, operands)
    pairs = zip(node.input, operands, strict=True)
    inputs = [onnx.ValueInfoProto(name=name, type=type_of(x.abstract)) for name, x in pairs if name]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    opsets = [onnx.helper.make_opsetid(op.domain, op.version)]
    model = onnx.ModelProto(
        ir_version=10,
        opset_import=opsets,
        graph=onnx.GraphProto(name="constant", node=[node], input=inputs, output=outputs),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        run = start(model.SerializeToString(), op.type_name, options)
        values = run([arg for arg in args if arg is not None])
    except ModelError:
        return None
    return tuple(values) if isinstance(op.result, AbstractTuple) else values[0]
