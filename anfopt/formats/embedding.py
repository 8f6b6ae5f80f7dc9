"""A graph's text form inside a saved model, which brings back placement, origins and loops."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

import attrs

from ..ir import FuncGraph, Weight, parse, to_text, verify, weight_names
from ..ir.limits import MAX_TEXT

VERSION = 5
"""It rises with the text's and with new operators: an earlier release passes over such a record."""


@attrs.frozen
class Record:
    """A text, and where the model keeps each of its `weights`, as JSON.

    The digest ties both to an outline of the model: bytes that change whenever it does.
    """

    version: int
    text: str
    weights: dict[str, Any]
    digest: str = ""

    @classmethod
    def of(cls, graph: FuncGraph, stored: Callable[[Weight], Any]) -> Record:
        places = {key: stored(weight) for key, weight in weight_names(graph).items()}
        return cls(VERSION, to_text(graph), places)

    @classmethod
    def decoded(cls, data: bytes) -> Record | None:
        """None for a record that is damaged, or of a later version."""
        try:
            self = cls(**json.loads(data))
        except (TypeError, ValueError):
            return None
        return self if self.version in range(1, VERSION + 1) else None

    def encoded(self, outline: bytes) -> bytes | None:
        """None if the record would be too long to read back."""
        data = json.dumps(attrs.asdict(self) | {"digest": self._digest(outline)}).encode()
        return data if len(data) <= MAX_TEXT else None

    def describes(self, outline: bytes) -> bool:
        """Whether the model is as it was saved."""
        return self.digest == self._digest(outline)

    def graph(self, weight: Callable[[Any], Weight]) -> FuncGraph:
        graph = parse(self.text, {key: weight(place) for key, place in self.weights.items()})
        verify(graph)
        return graph

    def _digest(self, outline: bytes) -> str:
        places = json.dumps(self.weights) if self.version > 1 else ""
        return hashlib.sha256(outline + (self.text + places).encode()).hexdigest()
