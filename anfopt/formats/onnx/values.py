"""ONNX's types and tensors, as abstracts and torch tensors."""

from __future__ import annotations

import base64
import functools
from collections.abc import Container
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from google.protobuf import text_format
from google.protobuf.message import Message
from onnx import TensorProto, numpy_helper

from ...errors import ModelError
from ...ir import Abstract, AbstractOpaque, AbstractTensor
from ...ops.foreign_onnx import Attribute

UNKNOWN, ABSENT = AbstractOpaque("unknown"), AbstractOpaque("none")

DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
ORDINARY = FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
"""The types that torch computes with. Primitives take no others."""

_KINDS = {
    onnx.AttributeProto.INT: ("int", "i"),
    onnx.AttributeProto.FLOAT: ("float", "f"),
    onnx.AttributeProto.STRING: ("string", "s"),
    onnx.AttributeProto.INTS: ("ints", "ints"),
    onnx.AttributeProto.FLOATS: ("floats", "floats"),
    onnx.AttributeProto.STRINGS: ("strings", "strings"),
}
_TYPES = {kind: code for code, (kind, _) in _KINDS.items()}

M = TypeVar("M", bound=Message)


def packed(message: Message) -> str:
    return base64.b64encode(message.SerializeToString()).decode()


def unpacked(kind: type[M], text: str) -> M:
    return kind.FromString(base64.b64decode(text))


def code_of(dtype: torch.dtype) -> int:
    if dtype not in _CODES:
        raise ModelError(f"ONNX has no type for {dtype}")
    return _CODES[dtype]


def abstract_of(proto: onnx.TypeProto) -> Abstract:
    """What torch has no tensor for, such as a sequence, is opaque and named by its type's text."""
    kind, tensor = proto.WhichOneof("value"), proto.tensor_type
    if kind is None or (kind == "tensor_type" and not tensor.elem_type):
        return UNKNOWN
    if kind != "tensor_type" or tensor.elem_type not in DTYPES:
        return AbstractOpaque(text_format.MessageToString(proto, as_one_line=True))
    dims = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return AbstractTensor(DTYPES[tensor.elem_type], dims)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
    )


def type_of(abstract: Abstract, symbols: Container[str] | None = None) -> onnx.TypeProto:
    """The inverse of `abstract_of`. Where `symbols` are given, other symbols become unknown."""
    if isinstance(abstract, AbstractTensor):
        dims = abstract.shape and [
            None if isinstance(n, str) and symbols is not None and n not in symbols else n
            for n in abstract.shape
        ]
        return onnx.helper.make_tensor_type_proto(code_of(abstract.dtype), dims)
    if isinstance(abstract, AbstractOpaque) and "{" in abstract.name:
        return _parsed_type(abstract.name)
    return onnx.TypeProto()


@functools.lru_cache(maxsize=256)
def _parsed_type(text: str) -> onnx.TypeProto:
    return text_format.Parse(text, onnx.TypeProto())


def attribute_of(proto: onnx.AttributeProto) -> Attribute:
    if proto.type not in _KINDS:
        return Attribute(proto.name, "proto", packed(proto))
    kind, field = _KINDS[proto.type]
    items = getattr(proto, field) if kind.endswith("s") else [getattr(proto, field)]
    values = tuple(v.decode(errors="surrogateescape") if isinstance(v, bytes) else v for v in items)
    return Attribute(proto.name, kind, values if kind.endswith("s") else values[0])


def attribute_proto(attribute: Attribute) -> onnx.AttributeProto:
    """Any attribute but a graph."""
    name, kind, value = attribute.name, attribute.kind, attribute.value
    if kind == "proto":
        return unpacked(onnx.AttributeProto, value)
    if kind == "string":
        value = value.encode(errors="surrogateescape")
    elif kind == "strings":
        value = [item.encode(errors="surrogateescape") for item in value]
    return onnx.AttributeProto(name=name, type=_TYPES[kind], **{_KINDS[_TYPES[kind]][1]: value})


def raw_bytes(proto: TensorProto) -> np.ndarray[Any, Any]:
    """The elements of a tensor that holds them itself, packed as ONNX's `raw_data` is."""
    data = proto.raw_data or numpy_helper.from_array(numpy_helper.to_array(proto)).raw_data
    return np.frombuffer(bytearray(data), np.uint8)


def from_bytes(data: np.ndarray[Any, Any], abstract: AbstractTensor) -> torch.Tensor:
    if not data.size:
        return torch.empty(abstract.sizes, dtype=abstract.dtype)
    if data.ctypes.data % abstract.dtype.itemsize:
        data = data.copy()
    return torch.from_numpy(data).view(abstract.dtype).reshape(abstract.sizes)


def to_bytes(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def tensor_proto(tensor: torch.Tensor, name: str = "") -> TensorProto:
    data = to_bytes(tensor).tobytes()
    return TensorProto(name=name, data_type=code_of(tensor.dtype), dims=tensor.shape, raw_data=data)
