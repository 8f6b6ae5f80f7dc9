"""The graph's text form inside a saved `.pt2`, which brings back placement, origins and loops."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

from ...ir import FuncGraph, Weight, parse, to_text, verify, weight_names
from .archive import MODEL, Archive
from .schema import Program

RECORD = "extra/anfopt.json"
VERSION = 1


def _digest(model: bytes, text: str) -> str:
    return hashlib.sha256(model + text.encode()).hexdigest()


def write(graph: FuncGraph, model: bytes, stored: Mapping[Weight, str]) -> bytes:
    text = to_text(graph)
    names = {key: stored[weight] for key, weight in weight_names(graph).items()}
    data = {"version": VERSION, "digest": _digest(model, text), "weights": names, "text": text}
    return json.dumps(data).encode()


def read(archive: Archive, program: Program) -> FuncGraph | None:
    """The embedded graph, unless there is none or the program has changed since it was saved."""
    if RECORD not in archive.records:
        return None
    data = json.loads(archive.read(RECORD))
    if data["version"] != VERSION or data["digest"] != _digest(archive.read(MODEL), data["text"]):
        return None
    weights = {key: Weight.of(program.tensors[name]) for key, name in data["weights"].items()}
    graph = parse(data["text"], weights)
    verify(graph)
    return graph
