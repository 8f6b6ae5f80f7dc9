"""Runs a graph from sources to sinks, by windows and within a budget."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import torch

from .. import formats
from ..data import Sink, Source
from ..ir import Abstract, FuncGraph, items_of
from ..ir.variables import settled
from ..runtime import TunedModule
from ..strategy.file import load_strategy
from ..support.sizes import Size, parse_size
from .arguments import default_device, with_shapes
from .orders import Orders
from .sized import Sized

Progress: TypeAlias = Callable[[float], None]
"""Is told the share of a run that is done, from 0 to 1."""


class Streamer:
    """One model for any number of files. Each size is planned once.

    The graph takes and gives the sources' and sinks' own types and axis order. Without a strategy
    or a budget it follows those that the graph records. `inputs` are flat: a `Source` or a plain
    value for each of the graph's parameters.
    """

    def __init__(
        self,
        graph: FuncGraph,
        *,
        strategy: Any = None,
        max_memory: Size | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        orders = Orders.of(graph)
        if strategy is not None or max_memory is not None:
            orders = Orders(
                None if strategy is None else load_strategy(strategy),
                None if max_memory is None else parse_size(max_memory),
            )
        orders, device = attrs.evolve(orders, mapped_outputs=True), default_device(device)
        self._sized = Sized(settled(graph), device=device, orders=orders)
        self._module = TunedModule(self._sized.graph, device, None, self._sized.planned)

    def outputs(self, inputs: Sequence[Any]) -> Sequence[Abstract]:
        """The types of the flat outputs. Nothing is planned or read.

        Raises InputError for sizes that the model refuses.
        """
        graph = self._sized.graph
        given = dict(zip((p.name for p in graph.parameters), inputs, strict=True))
        shapes = {name: tuple(given[name].shape) for name in self._sized.inputs}
        return items_of(formats.for_torch(with_shapes(graph, shapes)).output.abstract)

    def run(
        self, inputs: Sequence[Any], sinks: Mapping[int, Sink], progress: Progress | None = None
    ) -> list[Any]:
        """Fill `sinks[i]` with output `i`. The caller commits or aborts them, and closes sources.

        Returns the outputs that have no sink, with None in the places of the others.
        """
        values = [
            torch.from_numpy(np.array(x.read())) if isinstance(x, Source) else x for x in inputs
        ]
        outputs = self._module.run_flat(values)
        for place, sink in sinks.items():
            sink.write((), outputs[place].numpy(force=True))
            outputs[place] = None
        if progress:
            progress(1.0)
        return outputs
