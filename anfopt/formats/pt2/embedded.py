"""The record of a saved `.pt2` that holds the graph's text form."""

from __future__ import annotations

from collections.abc import Mapping

from ...ir import FuncGraph, Weight
from .. import embedding
from .archive import MODEL, Archive
from .schema import Program

RECORD = "extra/anfopt.json"


def write(graph: FuncGraph, model: bytes, stored: Mapping[Weight, str]) -> dict[str, bytes]:
    record = embedding.record(graph, model, stored.__getitem__)
    return {RECORD: record} if record else {}


def read(archive: Archive, program: Program) -> FuncGraph | None:
    """The embedded graph, unless there is none or the program has changed since it was saved."""
    if RECORD not in archive.records:
        return None
    record, model = archive.read(RECORD), archive.read(MODEL)
    return embedding.restored(record, model, lambda name: Weight.of(program.tensors[name]))
