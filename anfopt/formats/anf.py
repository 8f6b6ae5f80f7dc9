"""`.anf` files: the text form, with the weights beside it in a safetensors file.

The first line of the text is a comment that names that file and gives a tag, which the file
carries too. A weights file is never replaced, so a text and its copies keep their own weights,
and one rename takes a reader from the old pair to the new.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .. import ops  # noqa: F401  (the parser finds operators once they are imported)
from ..errors import InputError, ModelError
from ..ir import AbstractTensor, FuncGraph, ParseError, Weight, parse, to_text, weight_names
from ..ir.limits import MAX_TEXT
from ..ir.syntax import DTYPES, dtype_name
from ..support.files import Check, keep_beside, read_at_most, replacing

_NATIVE = {
    name.upper(): DTYPES[name]
    for name in ("f16", "bf16", "f32", "f64", "u8", "i8", "i16", "i32", "i64", "bool")
}
"""Other dtypes are stored as bytes along an extra axis, and named in the metadata."""

_HEADER = re.compile(r'(?m)^# weights: ("(?:[^"\\\n]|\\.)*") ([0-9a-f]+)\s')
_TAG = "anfopt tag"
"""The metadata entry for the tag. No weight's key has a space."""
_DIGITS = 12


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
    header = _HEADER.search(text)
    stored = _named_weights(source, *header.groups()) if header else _implied_weights(source, data)
    found = os.path.exists(stored)
    try:
        return parse(text, _open_weights(stored) if found else {})
    except ParseError as error:
        lost = not found and "stored weights" in str(error)
        note = f": {stored} is missing" if lost else ""
        raise ModelError(f"{path}, {error}{note}") from error


def write(graph: FuncGraph, path: str | os.PathLike[str], check: Check | None = None) -> None:
    """Write a graph and its weights. If that fails, the files already there still match."""
    text, weights = to_text(graph), weight_names(graph)
    with replacing(path) as text_file:
        if weights:
            stored = _weights_path(text_file)
            try:
                tag = _save_weights(weights, stored)
            except SafetensorError as error:
                raise InputError(f"cannot write the weights of {path}: {error}") from error
            name = keep_beside(stored, Path(os.path.realpath(path)), tag, "safetensors", plain=True)
            text = f"# weights: {json.dumps(name)} {tag}\n{text}"
        if len(data := text.encode()) > MAX_TEXT:
            raise ModelError(f"cannot write {path}: the text is over {MAX_TEXT >> 20} MiB")
        text_file.write_bytes(data)
        if check:
            check(text_file)


def _weights_path(path: Path) -> Path:
    return Path(f"{path}.safetensors")


def _implied_weights(source: Path, text: bytes) -> Path:
    """For a text that names no file. A killed save of 0.1.0 leaves them under a staged name."""
    staged = Path(f"{source}.{hashlib.sha256(text).hexdigest()[:16]}.staged")
    return staged if os.path.exists(staged) else _weights_path(source)


def _named_weights(source: Path, quoted: str, tag: str) -> Path:
    """The file that the text names or, if the two were copied or renamed together, its twin.

    A file with another tag belongs to another save. One with none was written by another tool.
    """
    try:
        named = source.with_name(json.loads(quoted))
    except ValueError as error:
        raise ModelError(f"{source}: its weights, {quoted}, are not the name of a file") from error
    moved = not named.name.startswith(f"{source.name}.")
    places = [_weights_path(source), named] if moved else [named]
    tags = {place: _tag_of(place) for place in places if os.path.exists(place)}
    fitting = [place for place, found in tags.items() if found in (tag, None)]
    advice = f"to use {source.name}.safetensors as it is, remove the line '# weights:'"
    if len(fitting) > 1 and tags[fitting[0]] is None:
        raise ModelError(f"{source} has two weights files, {places[0]} and {named}; {advice}")
    if named in tags and not fitting:
        raise ModelError(f"{named} holds other weights than {source} was saved with; {advice}")
    return fitting[0] if fitting else named


def _tag_of(path: Path) -> str | None:
    with _reading(path):
        file: Any = safe_open(path, framework="pt")
        tag: str | None = (file.metadata() or {}).get(_TAG)
        return tag


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot read the weights in {path}: {error}") from error


def _save_weights(weights: dict[str, Weight], path: Path) -> str:
    """Write the weights, and return their tag: a digest of their keys, types and values."""
    tensors, metadata, storages, digest = {}, {}, set(), hashlib.sha256()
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
        digest.update(f"{key} {weight.abstract.dtype} {weight.abstract.sizes}".encode())
        digest.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    metadata[_TAG] = digest.hexdigest()[:_DIGITS]
    save_file(tensors, path, metadata)
    return metadata[_TAG]


def _open_weights(path: Path) -> dict[str, Weight]:
    with _reading(path):
        file: Any = safe_open(path, framework="pt")
        recast = file.metadata() or {}
        return {
            unquote(key, errors="surrogatepass"): _weight(file, key, recast.get(key))
            for key in file.keys()  # noqa: SIM118
        }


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
