"""The spellings that the printer and the parser share."""

from __future__ import annotations

import torch

VERSION = 2
"""Version 1 has no keyword `split`: there, a node's name says that a split made it."""

BARE_NAME = r"[A-Za-z0-9_.][A-Za-z0-9_.@/]*"

SHORT_DTYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def dtype_name(dtype: torch.dtype) -> str:
    return SHORT_DTYPES.get(dtype) or str(dtype).removeprefix("torch.")


DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    for name in (dtype_name(dtype), str(dtype).removeprefix("torch."))
}


def weight_key(name: str, count: int) -> str:
    """The key of the weight labelled `@name~count`."""
    return name if count == 1 else f"{name}~{count}"
