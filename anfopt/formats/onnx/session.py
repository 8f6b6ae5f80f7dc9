"""Running models and single operators in ONNX Runtime, on torch tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

from ...errors import ModelError
from ...ir import Abstract, AbstractTensor
from .values import DTYPES, abstract_of, code_of, from_bytes, to_bytes

_NOT_IN_NUMPY = ("bfloat16", "float8", "float6", "float4", "int4", "int2")


def _loaded(model: str | bytes, subject: str, options: Any) -> Any:
    options.log_severity_level = 4  # its errors come as exceptions too
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its classes have no other common base
        raise ModelError(f"ONNX Runtime cannot load {subject}: {error}") from error


def start(model: str | bytes, subject: str, options: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """A session on the CPU, as a function from flat inputs to flat outputs."""
    session = _loaded(model, subject, options)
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


def lean_options(threads: int) -> Any:
    """For one node among torch's. Between its calls, the session holds no memory and no core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _fed(value: Any, wrapped: bool) -> Any:
    if isinstance(value, list):
        return [_fed(item, False) for item in value]
    if isinstance(value, np.ndarray) and any(word in str(value.dtype) for word in _NOT_IN_NUMPY):
        proto = numpy_helper.from_array(value)
        return value_of(proto.raw_data, value.shape, proto.data_type)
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


def value_of(data: bytes, shape: Sequence[int], code: int) -> Any:
    """A tensor of ONNX Runtime's, from its elements as `raw_data` packs them."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(shape), code)
    if size := min(len(data), value.tensor_size_in_bytes()):
        ctypes.memmove(value.data_ptr(), data, size)
    return value


def _copied(value: Any) -> Any:
    """A tensor of a type that torch lacks, such as int4, comes as numpy's."""
    code, shape = value.element_type(), tuple(value.shape())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    if code not in DTYPES:
        return numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=shape, raw_data=data))
    return from_bytes(np.frombuffer(bytearray(data), np.uint8), AbstractTensor(DTYPES[code], shape))


def output_types(model: onnx.ModelProto) -> dict[str, Abstract]:
    """Those of the tensors that ONNX Runtime infers for it; none if it cannot load the model."""
    try:
        session = _loaded(model.SerializeToString(), "it", lean_options(1))
    except ModelError:
        return {}
    found = {}
    for output in session.get_outputs():
        name = output.type.removeprefix("tensor(").removesuffix(")").upper()
        if name in onnx.TensorProto.DataType.keys():  # noqa: SIM118
            code = onnx.TensorProto.DataType.Value(name)
            shape = output.shape or None  # it lists no extents for an unknown rank either
            found[output.name] = abstract_of(onnx.helper.make_tensor_type_proto(code, shape))
    return found
