"""A graph's text form inside a saved model, which brings back placement, origins and loops."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

from ..ir import FuncGraph, Weight, parse, to_text, verify, weight_names
from ..ir.limits import MAX_TEXT

VERSION = 1


def _digest(model: bytes, text: str) -> str:
    return hashlib.sha256(model + text.encode()).hexdigest()


def record(graph: FuncGraph, model: bytes, stored: Callable[[Weight], Any]) -> bytes | None:
    """`model` is what the file computes; `stored` says, as JSON, where it keeps a weight.

    None if the record would be too long to read back.
    """
    text = to_text(graph)
    places = {key: stored(weight) for key, weight in weight_names(graph).items()}
    data = {"version": VERSION, "digest": _digest(model, text), "weights": places, "text": text}
    encoded = json.dumps(data).encode()
    return encoded if len(encoded) <= MAX_TEXT else None


def restored(record: bytes, model: bytes, weight: Callable[[Any], Weight]) -> FuncGraph | None:
    """The graph in a record, unless the model has changed since it was saved."""
    data = json.loads(record)
    if data["version"] != VERSION or data["digest"] != _digest(model, data["text"]):
        return None
    graph = parse(data["text"], {key: weight(place) for key, place in data["weights"].items()})
    verify(graph)
    return graph
