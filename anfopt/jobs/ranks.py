"""One file on all the ranks of the default process group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ..data import Sink, create_sink, join_sink, open_source
from ..distributed.agreement import agreeing
from ..distributed.files import RankStreamer, shared_sink
from ..errors import InputError
from ..ir import FuncGraph
from ..ops.groups import world
from ..report.model import Report
from .entry import require_outputs
from .events import Listener
from .runner import Computed, Runner, Written
from .safety import is_folder
from .targets import archived, is_archive, sink_for


def run_on_ranks(
    runner: Runner,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    guarded: Sequence[Any],
    listener: Listener,
    streamer_for: Callable[[FuncGraph], RankStreamer],
) -> tuple[Sequence[Written], Report]:
    """As `run_with`. The first rank alone makes the outputs appear, and says what they are."""
    is_first = world()[0] == 0
    with ExitStack() as stack:
        with agreeing() as facts:
            inputs = runner.named(inputs)
            if folder := next(filter(is_folder, inputs.values()), None):
                raise InputError(
                    f"ranks split one input, and {folder} is a folder of them: run it without ranks"
                )
            if is_first:
                require_outputs(outputs, [*guarded, *inputs.values()])
            sources = {name: stack.enter_context(open_source(x)) for name, x in inputs.items()}
            runner.model(sources)
            targets: Mapping[int, Any]
            if not is_archive(archive := outputs.get("")):
                targets = runner.targets(sources, outputs)
            elif is_first:
                targets = stack.enter_context(archived(archive, runner.output_names))
            else:  # which they cannot join
                targets = {place: f"{place}.npy" for place in range(len(runner.output_names))}
            job = runner.adapted(sources, targets)
            streamer = streamer_for(job.graph)
            facts["different outputs"] = repr(list(job.products))
            facts["inputs of different shapes"] = repr([p.abstract for p in job.graph.parameters])
        label = next((source.name for source in sources.values()), "")
        for note in job.notes:
            listener.note(note if len(sources) > 1 else f"{label}: {note}")
        sinks: dict[int, Sink] = {}
        for index, (place, product) in enumerate(job.products.items()):
            if getattr(product.node.abstract, "is_static", False):
                create, join = (
                    functools.partial(sink_for, targets[place], product, begin)
                    for begin in (create_sink, join_sink)
                )
                if sink := shared_sink(targets[place], create, join, stack):
                    sinks[index] = sink
        values = streamer.run(job.inputs, sinks, lambda share: listener.advance(label, share, 1))
        with agreeing():  # no output appears unless all have written theirs
            if is_first:
                computed = runner.completed(job, targets, sinks, values, stack)
            else:
                (computed := Computed(list(sinks.values()), ())).commit()
        if is_first:
            computed.commit()
    return computed.written, streamer.report
