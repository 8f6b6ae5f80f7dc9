"""`.anf` files: the text form, with the weights beside it in `NAME.anf.safetensors`.

Two files cannot be replaced in one step. So new weights first take a staged name made from the
new text; then the text is replaced; then the weights take their final name. A reader prefers
the weights staged for the text that it finds, and so sees a whole pair at every moment.
"""

from __future__ import annotations

import functools
import glob
import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .. import ops  # noqa: F401  (the parser finds operators once they are imported)
from ..errors import InputError, ModelError
from ..files import Check, read_at_most, replacing
from ..ir import AbstractTensor, FuncGraph, ParseError, Weight, parse, to_text, weight_names
from ..ir.limits import MAX_TEXT
from ..ir.syntax import DTYPES, dtype_name

__all__ = ["read", "write"]

_NATIVE = {
    name.upper(): DTYPES[name]
    for name in ("f16", "bf16", "f32", "f64", "u8", "i8", "i16", "i32", "i64", "bool")
}
"""Other dtypes are stored as bytes along an extra axis, and named in the metadata."""


def read(path: str | os.PathLike[str]) -> FuncGraph:
    """Read a graph. Its weights are mapped from their file when they are first used."""
    source = Path(os.path.realpath(path))
    try:
        data = read_at_most(source, MAX_TEXT)
        if data is None:
            raise ModelError(f"{path} is larger than {MAX_TEXT >> 20} MiB")
        text = data.decode()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text (at byte {error.start})") from error
    staged = _staged_path(source, data)
    stored = staged if os.path.exists(staged) else _weights_path(source)
    found = os.path.exists(stored)
    try:
        return parse(text, _open_weights(stored) if found else {})
    except ParseError as error:
        lost = not found and "stored weights" in str(error)
        note = f": {stored} is missing" if lost else ""
        raise ModelError(f"{path}, {error}{note}") from error


def write(graph: FuncGraph, path: str | os.PathLike[str], check: Check | None = None) -> None:
    """Write a graph and its weights. If that fails, the files already there still match."""
    data, weights = to_text(graph).encode(), weight_names(graph)
    if len(data) > MAX_TEXT:
        raise ModelError(f"cannot write {path}: the text is over {MAX_TEXT >> 20} MiB")
    target = Path(os.path.realpath(path))
    staged, final = _staged_path(target, data), _weights_path(target)
    try:
        with replacing(path) as text_file:
            text_file.write_bytes(data)
            if weights:
                _save_weights(weights, _weights_path(text_file))
            if check:
                check(text_file)
            if weights:
                _weights_path(text_file).replace(text_file.with_name(staged.name))
        if weights:
            staged.replace(final)
        else:
            final.unlink(missing_ok=True)
        for stale in target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 16}.staged"):
            stale.unlink()
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {final}: {error}") from error


def _weights_path(path: Path) -> Path:
    return Path(f"{path}.safetensors")


def _staged_path(path: Path, text: bytes) -> Path:
    return Path(f"{path}.{hashlib.sha256(text).hexdigest()[:16]}.staged")


def _save_weights(weights: dict[str, Weight], path: Path) -> None:
    tensors, metadata, storages = {}, {}, set()
    for name, weight in weights.items():
        key = quote(name, safe="/@", errors="surrogatepass").replace("__meta", "%5F_meta")
        tensor = weight.load().detach().cpu().resolve_conj().resolve_neg().contiguous()
        if tensor.untyped_storage().data_ptr() in storages:  # safetensors refuses shared memory
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        if tensor.dtype not in _NATIVE.values():
            metadata[key] = dtype_name(tensor.dtype)
            tensor = tensor.unsqueeze(-1).view(torch.uint8)
        tensors[key] = tensor
    save_file(tensors, path, metadata or None)


def _open_weights(path: Path) -> dict[str, Weight]:
    try:
        file: Any = safe_open(path, framework="pt")
        recast = file.metadata() or {}
        return {
            unquote(key, errors="surrogatepass"): _weight(file, key, recast.get(key))
            for key in file.keys()  # noqa: SIM118
        }
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot read the weights in {path}: {error}") from error


def _weight(file: Any, key: str, recast: str | None) -> Weight:
    header = file.get_slice(key)
    stored, shape = header.get_dtype(), tuple(header.get_shape())
    dtype = _NATIVE.get(stored) if recast is None else DTYPES.get(recast)
    if dtype is None or (recast and (stored, shape[-1:]) != ("U8", (dtype.itemsize,))):
        raise ValueError(f"{key!r} has the unsupported dtype {recast or stored}")

    @functools.cache
    def load() -> torch.Tensor:
        tensor: torch.Tensor = file.get_tensor(key)
        return tensor.clone().view(dtype).squeeze(-1) if recast else tensor

    return Weight(AbstractTensor(dtype, shape[:-1] if recast else shape), load)
