"""Runs a graph from sources to sinks, by windows and within a budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

from .. import formats
from ..analysis.bounds import worst_case
from ..analysis.memory import peaks
from ..data import Sink, Source
from ..data.base import nbytes
from ..data.scratch import Scratch
from ..data.staging import FileSink
from ..errors import BudgetError
from ..ir import Abstract, AbstractTensor, FuncGraph, items_of
from ..ir.variables import settled
from ..report.model import Report
from ..runtime.compiler import Compiler
from ..runtime.devices import HOST, device_named
from ..runtime.module import MAX_SIZES
from ..runtime.program import Program
from ..runtime.weights import Store, Weights
from ..strategy.file import load_strategy
from ..support.collector import uncollected
from ..support.progress import doing
from ..support.recent import Recent
from ..support.sizes import AUTO, Size, budget_for, format_size, parse_budget
from ..target import Target
from ..target.files import Files
from .arguments import default_device
from .budgets import automatic_budget
from .orders import Orders
from .sized import Planned, Searches, Sized
from .sizes import Sizes
from .transfer import LEAST_ROOM, MOST_ROOM, Progress, Transfer, held_by, is_held_whole

_DISK_SHARE = 0.8
"""Of the scratch folder's free space: the outputs may go to the same disk."""

_HARMLESS = 1 << 28
"""Without a budget, a plan that takes more is held to what the machine has free."""


class Ready(NamedTuple):
    """A plan and its program. `spare` bytes of the budget, if any, are left for the files."""

    graph: FuncGraph
    program: Program
    weights: Weights
    spare: int | None
    report: Report


class Streamer:
    """One model for any number of files. Each size is planned once.

    The graph takes and gives the sources' and sinks' own types and axis order. Without a strategy
    or a budget it follows those that the graph records. `inputs` are flat: a `Source` or a plain
    value for each of the graph's parameters. `report` is that of the latest run's plan.

    One that is `like` another, for the same model at another fixed size, shares its packed weights
    and its searches.
    """

    def __init__(
        self,
        graph: FuncGraph,
        *,
        strategy: Any = None,
        max_memory: Size | None = None,
        device: str | torch.device | None = None,
        like: Streamer | None = None,
    ) -> None:
        orders, budget = Orders.of(graph), parse_budget(max_memory)
        if strategy is not None or budget is not None:
            given = None if strategy is None else load_strategy(strategy)
            orders = Orders(given, budget if isinstance(budget, int) else None)
        self._is_automatic = budget == AUTO
        self._orders = attrs.evolve(orders, mapped_outputs=True)
        self._target = Target(default_device(device))
        self._device = device_named(self._target.device)
        self._searched: Searches = like._searched if like else {}
        self._store: Store = like._store if like else Store()
        self._sized = Sized(
            settled(graph), device=device, orders=self._orders, searched=self._searched
        )
        self._plans = Recent[Ready](MAX_SIZES)
        self._outputs = Recent[Sequence[Abstract]](MAX_SIZES)
        self.report = Report()

    def outputs(self, inputs: Sequence[Any]) -> Sequence[Abstract]:
        """The types of the flat outputs. Nothing is planned or read.

        Raises InputError for sizes that the model refuses.
        """
        sizes = self._sizes(inputs)

        def inferred() -> Sequence[Abstract]:
            return items_of(self._sized.converted(sizes).output.abstract)

        return self._outputs.get(tuple(sizes.values()), inferred)

    def run(
        self, inputs: Sequence[Any], sinks: Mapping[int, Sink], progress: Progress | None = None
    ) -> list[Any]:
        """Fill `sinks[i]` with output `i`. The caller commits or aborts them, and closes sources.

        Returns the outputs that have no sink, with None in the places of the others.
        """
        scratch, outputs = scratch_for(sinks), self.outputs(inputs)
        files = self._files(inputs, sinks, scratch)
        ready = self._ready(inputs, sinks, files)
        buffers = {place: HOST.allocate(like) for place, like in in_memory(outputs, sinks).items()}
        with self._transfer(ready, files, len(inputs) + len(sinks), scratch, progress) as transfer:
            places = {place: transfer.writing(sink) for place, sink in sinks.items()}
            values = transfer.run(ready.program, inputs, buffers | places)
        return [buffers.get(place, value) for place, value in enumerate(values)]

    def _files(self, inputs: Sequence[Any], sinks: Mapping[int, Sink], scratch: Scratch) -> Files:
        outputs = self.outputs(inputs)
        returned = sum(like.nbytes for like in in_memory(outputs, sinks).values())
        return Files(
            self._held(inputs, sinks) + returned,
            int(_DISK_SHARE * scratch.free_bytes()),
            tuple(sinks[i].chunks if i in sinks else None for i in range(len(outputs))),
        )

    def _sizes(self, inputs: Sequence[Any]) -> Sizes:
        given = dict(zip((p.name for p in self._sized.graph.parameters), inputs, strict=True))
        return {name: tuple(given[name].shape) for name in self._sized.inputs}

    def _held(self, inputs: Sequence[Any], sinks: Mapping[int, Sink]) -> int:
        """What the files take throughout. Raises BudgetError if one alone is over the budget."""
        sources = [x for x in inputs if isinstance(x, Source)]
        budget = self._orders.max_memory if not self._target.has_own_memory else None
        decoded = 0
        for source in filter(is_held_whole, sources):  # these are read before anything else
            size = nbytes(source.shape, source.dtype)
            if (
                budget
                and size > LEAST_ROOM
                and budget < (most := decoded + size + source.held_bytes)
            ):
                raise BudgetError(
                    f"{source.name} can only be decoded whole, which takes {budget_for(most)}, "
                    f"and the budget is {format_size(budget)}. Raise it, or convert the input to "
                    "a format with windows, such as a tiled TIFF or Zarr",
                    most,
                    source.name,
                )
            decoded += size
        return sum(held_by(data) for data in _opened(inputs, sinks))

    def _ready(self, inputs: Sequence[Any], sinks: Mapping[int, Sink], files: Files) -> Ready:
        """Files of one size share a plan, unless one takes more memory than that leaves."""
        sizes = self._sizes(inputs)
        key = tuple(sizes.values()), files.chunks
        try:
            ready = self._plans.get(key, lambda: self._made(sizes, files))
            if ready.spare is not None and ready.spare < files.held:
                ready = self._plans.get((key, files.held), lambda: self._made(sizes, files))
        except BudgetError as error:
            largest = max(_opened(inputs, sinks), key=held_by, default=None)
            if (
                largest
                and not self._target.has_own_memory
                and held_by(largest) > error.smallest / 4 > 0
            ):
                verb = "Writing" if isinstance(largest, Sink) else "Reading"
                share = f"{verb} {largest.name} takes {format_size(held_by(largest))} of that."
                error.args = (f"{error} {share}", *error.args[1:])
            raise
        self.report = ready.report
        return ready

    def _made(self, sizes: Sizes, files: Files) -> Ready:
        with uncollected(), doing("Planning"), torch.inference_mode(False), torch.no_grad():
            graph, context = self._planned(sizes, self._target.with_files(files))
            spare = None
            if context.max_memory and context.target.parks_on_disk:
                peak = max((rank.memory for rank in context.report.ranks), default=0)
                peak = peak or _peak(worst_case(graph, formats.largest_result), context.target)
                spare = context.max_memory - peak + files.held
            weights = Weights(self._store)
            program = Compiler(graph, weights).program(graph, self._device, "root")
        HOST.warm()
        return Ready(graph, program, weights, spare, context.report)

    def _planned(self, sizes: Sizes, target: Target) -> Planned:
        fixed, orders = self._sized.fixed(sizes), self._orders
        if not self._is_automatic:
            planned = self._sized.planned_for(fixed, sizes, orders, target)
            if orders.max_memory or (peak := _peak(planned.graph, target)) < _HARMLESS:
                return planned
        budget = automatic_budget(fixed, target.device, orders.strategy)
        if not self._is_automatic and peak <= budget:
            return planned
        return self._sized.planned_for(
            fixed, sizes, attrs.evolve(orders, max_memory=budget), target
        )

    def _transfer(
        self, ready: Ready, files: Files, count: int, scratch: Scratch, progress: Progress | None
    ) -> Transfer:
        """The `count` files share half of what the plan leaves of the budget."""
        room = MOST_ROOM
        if ready.spare is not None:
            room = min(room, LEAST_ROOM + max(0, ready.spare - files.held) // (2 * max(1, count)))
        return Transfer(ready.graph, scratch, room, progress, on_host=self._target.has_own_memory)


def scratch_for(sinks: Mapping[int, Sink]) -> Scratch:
    files = (sink for sink in sinks.values() if isinstance(sink, FileSink))
    return Scratch(Path(sink.name).expanduser().absolute() for sink in files)


def in_memory(outputs: Sequence[Abstract], sinks: Mapping[int, Sink]) -> dict[int, AbstractTensor]:
    """The outputs of known size that have no sink."""
    return {
        place: like
        for place, like in enumerate(outputs)
        if place not in sinks and isinstance(like, AbstractTensor) and like.is_static
    }


def _opened(inputs: Sequence[Any], sinks: Mapping[int, Sink]) -> list[Source | Sink]:
    return [*(x for x in inputs if isinstance(x, Source)), *sinks.values()]


def _peak(graph: FuncGraph, target: Target) -> int:
    return max((peak.size for peak in peaks(graph, target, outputs_given=True).values()), default=0)
