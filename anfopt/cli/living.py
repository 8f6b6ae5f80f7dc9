"""`anfopt optimize --live`: the step of a stream, and its check."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import formats
from ..check.engines import own_runtime
from ..check.reference import compared
from ..check.running import Source
from ..check.samples import Sample
from ..errors import InputError, MismatchError, ModelError
from ..ir import AbstractTensor, FuncGraph
from ..live.layers import refused
from ..live.lengths import Lengths
from ..live.models import Model
from ..live.saved import recording_through, remainders, saved_step
from ..pipeline.arguments import Shapes, unfixed_inputs, with_shapes
from ..report.differences import failure_of
from ..report.model import Report
from ..signature.model import Signature
from ..support.suggest import did_you_mean


class LiveStep:
    """`flags` has AXIS:CHUNK by the name of an input, or by "" for all that have that axis. `shape`
    gives extents that the model leaves open; the one along time does not count."""

    def __init__(self, source: FuncGraph, flags: Mapping[str, str], shape: Shapes) -> None:
        self.source, self._cuts = source, _cuts(source, flags)
        example = _example(with_shapes(source, shape), self._cuts)
        axes = [self._cuts.get(p.name, [None])[0] for p in source.parameters]
        self._model = Model(source, example, axes)
        lengths = Lengths(self._model)
        if node := lengths.odd_when_short:
            raise ModelError(f"{refused(node)} in a saved step: it differs in short recordings")
        self._timeline = lengths.timeline
        chunks, units = [chunk for _, chunk in self._cuts.values()], [*self._model.units.values()]
        if any(chunk * units[0] != chunks[0] * n for chunk, n in zip(chunks, units, strict=True)):
            rows = " to ".join(map(str, units))
            raise InputError(f"--live: the chunks must be as {rows}; give NAME=AXIS:CHUNK for each")
        period, self._unit = self._timeline.period, units[0]
        self._allowed = [self._timeline.length % period]
        self._allowed = remainders(self._timeline) if lengths.is_regular else self._allowed
        self.graph = saved_step(self._timeline, chunks[0], self._allowed)

    @property
    def notes(self) -> list[str]:
        count = len(self.graph.parameters) - len(self.source.parameters) - 1
        notes = [f"The step takes the model's inputs, a clock and {count} tensors of state."]
        if len(self._allowed) < (period := self._timeline.period):
            rests = " or ".join(str(rest * self._unit) for rest in self._allowed)
            notes += [
                f"A recording's length must leave {rests} when divided by {period * self._unit}."
            ]
        return notes

    def check(
        self,
        source_path: Path,
        saved_path: Path,
        report: Report,
        given: Sample | None,
        trust: bool,
        progress: Callable[[str], None],
    ) -> None:
        """Drive the file over a whole recording. Raises MismatchError, as `check_saved` does."""
        step = formats.source_runner(saved_path, trust=trust)
        name = f"{saved_path.name} in a loop under {own_runtime(saved_path)}"

        def run(inputs: Sequence[Any]) -> list[Any]:
            return recording_through(step, self.graph, self._timeline, inputs)

        original = Source.of_file(self._recording(given), source_path, trust=trust)
        (check,), notes = compared(original, {name: lambda: run}, given, progress=progress)
        report.checks, report.notes, report.failure = (
            [check],
            report.notes + notes,
            failure_of(check),
        )
        if report.failure:
            raise MismatchError(report.failure.message)

    def _recording(self, given: Sample | None) -> FuncGraph:
        """The source at the user's length; else at one with a few steps that meet neither end."""
        if given:
            return self._model.fixed([getattr(x, "shape", None) for x in given.inputs])
        timeline, period = self._timeline, self._timeline.period
        chunk = next(iter(self._cuts.values()))[1] // self._unit
        turns = -(-(2 * timeline.settled + 3 * chunk) // period)
        if unfixed_inputs(self.source):
            with contextlib.suppress(InputError):
                length = (turns + 1) * period + self._allowed[-1]
                return self._model.fixed(self._model.shapes(length))
        return self._model.fixed(self._model.shapes(timeline.length))


def _cuts(graph: FuncGraph, flags: Mapping[str, str]) -> dict[str, tuple[int, int]]:
    """The axis and the chunk of each streamed input, in the model's order."""
    tensors = (p for p in graph.parameters if isinstance(p.abstract, AbstractTensor))
    ranks = {p.name: len(p.tensor.shape or ()) for p in tensors}
    for name in flags.keys() - {"", *ranks}:
        raise InputError(f"--live: the model has no input {name!r}{did_you_mean(name, ranks)}")
    cuts = {}
    for name, rank in ranks.items():
        if (text := flags.get(name, flags.get(""))) is None:
            continue
        if not (found := re.fullmatch(r"(-?[0-9]{1,2}):([1-9][0-9]{0,8})", text)):
            raise InputError(f"--live takes AXIS:CHUNK, such as 2:160, not {text!r}")
        axis, chunk = map(int, found.groups())
        if -rank <= axis < rank:
            cuts[name] = axis % rank, chunk
        elif name in flags or len(ranks) == 1:
            raise InputError(f"--live: input {name!r} has no axis {axis}")
    if not cuts:
        raise InputError("--live: no input has that axis")
    return cuts


def _example(graph: FuncGraph, cuts: Mapping[str, tuple[int, int]]) -> list[Any]:
    """Inputs without values. A batch that is left open is one."""
    example, constants = [], Signature.of(graph).constants
    for p in graph.parameters:
        if not isinstance(p.abstract, AbstractTensor):
            example.append(constants.get(p.name))
            continue
        known = {0: 1} | dict([cuts[p.name]] if p.name in cuts else [])
        sizes = [n if isinstance(n, int) else known.get(i) for i, n in enumerate(p.tensor.dims)]
        if None in sizes:
            wanted = "x".join(str(n or "?") for n in sizes)
            raise InputError(f"--live needs the other extents: pass --shape {p.name}={wanted}")
        example.append(torch.empty([n or 0 for n in sizes], dtype=p.tensor.dtype, device="meta"))
    return example
