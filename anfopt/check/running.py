"""Running a model for a check, within this machine's memory."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch

from .. import formats
from ..analysis.memory import peak_memory
from ..errors import AnfoptError
from ..ir import FuncGraph
from ..support.host import available_memory
from ..target import PLAIN_TORCH, Target
from .banding import in_bands
from .engines import graph_runner, own_runtime, repeatable_file
from .measure import Runner, moved

_BAND_COUNTS = (4, 16, 64)
_MARGIN = 1.5
"""Room for what a prediction leaves out: scratch space, and memory that malloc holds on to."""


class NotComparedError(AnfoptError):
    """No comparison that could have failed was made. The message is the reason."""


@attrs.frozen
class Source:
    """A model whose answer is the right one. `run` computes `graph`, and `name` says how."""

    graph: FuncGraph
    name: str
    run: Runner
    in_onnx_runtime: bool = False
    devices: frozenset[str] = frozenset()
    """Where it is to run. Its rounding there counts as its own."""

    @classmethod
    def of_file(cls, graph: FuncGraph, path: Path, *, trust: bool) -> Source:
        """The file `path` in its own runtime or, if that would not fit, its `graph` in bands."""
        found = fitting(graph)
        if found is None:
            raise NotComparedError(f"{path.name} would not fit in this machine's memory")
        count, banded = found
        if count > 1:
            how = f"{path.name} computed in {count} bands (it would not fit in memory whole)"
            return cls(graph, how, graph_runner(banded))
        run, name = repeatable_file(path, graph, trust=trust), own_runtime(path)
        return cls(graph, f"{path.name} under {name}", run, path.suffix.lower() == ".onnx")


def devices_of(graph: FuncGraph, device: str) -> frozenset[str]:
    """Those that compute, if `device` takes the nodes that have none of their own."""
    return frozenset({device, *filter(None, (node.device for node in graph.all_cnodes()))})


def memory_to_check(graph: FuncGraph, target: Target = PLAIN_TORCH) -> float:
    """The bytes that it takes to run `graph` and compare its outputs with a reference."""
    inputs = sum(parameter.abstract.nbytes for parameter in graph.parameters)
    weights = sum(weight.abstract.nbytes for weight in graph.weights())
    held = 2 * (inputs + weights + graph.output.abstract.nbytes)
    return held + _MARGIN * peak_memory(graph, target)


def fits(graph: FuncGraph, target: Target) -> bool:
    return memory_to_check(graph, target) <= available_memory()


def fitting(
    graph: FuncGraph, need: Callable[[FuncGraph], float] = memory_to_check
) -> tuple[int, FuncGraph] | None:
    """The fewest bands in which the `need` of `graph` fits in memory, and the graph in them."""
    if need(graph) <= available_memory():
        return 1, graph
    for count in _BAND_COUNTS:
        banded = in_bands(graph, count)
        if need(banded) <= available_memory():
            return count, banded
    return None


@contextmanager
def onnx_file(graph: FuncGraph) -> Iterator[Path]:
    """A temporary file of `graph`, for ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "part.onnx")
        formats.save(graph, path)
        yield path


def outputs_of(run: Runner, inputs: Sequence[Any]) -> list[Any]:
    """Call `run` on a copy of the inputs, with a fixed seed."""
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]
    torch.manual_seed(0)
    with torch.no_grad():
        return moved(run(copies), "cpu")
