"""The record of a saved `.pt2` that holds the graph's text form."""

from __future__ import annotations

from collections.abc import Mapping

from ...ir import FuncGraph, Weight
from ..embedding import Record
from .archive import MODEL, Archive
from .schema import Program

RECORD = "extra/anfopt.json"


def write(graph: FuncGraph, model: bytes, stored: Mapping[Weight, str]) -> dict[str, bytes]:
    record = Record.of(graph, stored.__getitem__).encoded(model)
    return {RECORD: record} if record else {}


def read(archive: Archive, program: Program) -> FuncGraph | None:
    """The embedded graph, unless there is none or the program has changed since it was saved.

    Both read each weight from the same place, and neither holds anything derived from one.
    """
    record = Record.decoded(archive.read(RECORD)) if RECORD in archive.records else None
    if record is None or not record.describes(archive.read(MODEL)):
        return None
    buffers = [item["buffer"] for item in program.specs["input_specs"] if "buffer" in item]
    if list(record.weights.values()) != [buffer["buffer_name"] for buffer in buffers]:
        return None  # the digest of version 1 leaves out where the weights are
    return record.graph(lambda name: Weight.of(program.tensors[name]))
