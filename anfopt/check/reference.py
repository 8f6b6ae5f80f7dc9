"""A source's answer on one input, which judges other answers by the rules of "same answer"."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from .. import formats
from ..errors import AnfoptError, ModelError
from ..report.differences import checked
from ..report.model import Check, OutputCheck
from ..signature.model import Signature
from .compare import relative_error, tolerance
from .contrast import FEW, contrast_of
from .decisions import Cut, cut_at_scores
from .engines import graph_runner
from .measure import Runner, moved
from .running import NotComparedError, Source, onnx_file, outputs_of
from .samples import Sample, samples, sized_for
from .spread import TIMES, with_spreads
from .ties import Ties

_MOST_OF_A_STEP = 0.25
"""The widest tolerance that is still a comparison, as a share of an output's largest step
between rows."""

_WIDE = 1e-2
"""A spread that allows more than this could hide a faint seam, so other inputs are tried too."""

_MOST_TIED = 0.75
"""The largest share of an output that ties may leave open."""


@attrs.frozen
class _Ruling:
    """What a rule makes of an output that is not within the tolerance of its dtype: `got`, with
    the source's value wherever a difference is excused, and the `fields` of its OutputCheck."""

    got: torch.Tensor
    fields: dict[str, Any]


class Reference:
    """What `source` gives for `sample`.

    Its spread and its ties take more runs of the source, so they are found only for an answer
    that needs them, and only once.
    """

    def __init__(self, source: Source, sample: Sample) -> None:
        self.source, self.sample = source, sample
        try:
            self.want = outputs_of(source.run, sample.inputs)
        except (ModelError, ArithmeticError, LookupError, RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise NotComparedError(f"the source does not run on {sample.name}: {cause}") from error
        self._names = Signature.of(source.graph).output_names
        self._contrasts = [contrast_of(value) for value in self.want]

    @property
    def grade(self) -> float:
        """1 if the source is well behaved on this input, and less the less a check can show."""
        return statistics.fmean([each.grade for each in self._contrasts] or [1])

    @property
    def blind_spots(self) -> list[str]:
        """A clause for each output in which no wrong halo could show."""
        pairs = zip(self._names, self._contrasts, strict=True)
        return [
            f"output {name!r} {each.blindness} on {self.sample.name}"
            for name, each in pairs
            if each.blindness
        ]

    @property
    def is_blind(self) -> bool:
        return 0 < len(self.blind_spots) >= sum(isinstance(x, torch.Tensor) for x in self.want)

    def judge(self, got: Sequence[Any], subject: str, *, pictures: bool = False) -> Check:
        """Compare the flat outputs that `subject` gave for the same input."""

        def compare(values: Sequence[Any]) -> Check:
            name = self.source.name
            check = checked(values, self.want, self._names, subject, name, pictures=pictures)
            return attrs.evolve(check, input=self.sample.name)

        check = compare(got)
        if check.ok or len(got) != len(self.want):
            return check
        rulings = {
            i: self._ruling(i, got[i])
            for i, output in enumerate(check.outputs)
            if not output.ok and _same_type(got[i], self.want[i])
        }
        check = compare([rulings[i].got if i in rulings else x for i, x in enumerate(got)])
        outputs = [
            _amended(output, rulings[i].fields) if i in rulings else output
            for i, output in enumerate(check.outputs)
        ]
        return attrs.evolve(check, ok=all(each.ok for each in outputs), outputs=tuple(outputs))

    def _ruling(self, place: int, got: torch.Tensor) -> _Ruling:
        want = self.want[place]
        ruling = self._by_infinities(got, want)
        try:
            if place in self._cut.decided:
                return self._by_ties(place, ruling.got)
            if 0 < tolerance(want.dtype) < relative_error(ruling.got, want) < math.inf:
                return _Ruling(ruling.got, ruling.fields | self._by_spread(place, ruling.got))
        except AnfoptError as error:
            problem = f"it is over the tolerance, and the source's spread is unknown: {error}"
            return _Ruling(got, {"problem": problem})
        return ruling

    def _by_infinities(self, got: torch.Tensor, want: torch.Tensor) -> _Ruling:
        """The order of a sum decides whether infinities make an infinity or a NaN."""
        excused = got.isnan() & want.isinf()
        tensors = (x for x in (*self.sample.inputs, want) if isinstance(x, torch.Tensor))
        if any(x.isinf().any() for x in tensors):
            excused |= got.isinf() & want.isnan()
        if not excused.any():
            return _Ruling(got, {})
        fields = {"rule": "infinities", "excused": int(excused.sum())}
        return _Ruling(want.where(excused, got), fields)

    def _by_spread(self, place: int, got: torch.Tensor) -> dict[str, Any]:
        want, spread = self.want[place], self._measured[1][place]
        limit = TIMES * spread
        if limit <= tolerance(want.dtype):
            return {"spread": spread}
        most = _MOST_OF_A_STEP * min(self._contrasts[place].largest, 1)
        if limit > most and relative_error(got, want) <= limit:
            return _undecided(f"the source's own spread is {spread:.1e}") | {"spread": spread}
        return {"rule": "spread", "spread": spread, "tolerance": limit}

    def _by_ties(self, place: int, got: torch.Tensor) -> _Ruling:
        want, index = self.want[place], self._cut.decided.index(place)
        labels = place in self._cut.labels
        excused = self._ties.excused(index, got, want, labels=labels)
        rest = want.where(excused, got)
        if relative_error(rest, want) <= tolerance(want.dtype):
            if (slack := max(self._slack.values(), default=0)) > _MOST_OF_A_STEP:
                return _Ruling(got, _undecided(f"its scores' own spread is {slack / TIMES:.1e}"))
            share = self._ties.share(index, labels=labels)
            if share > _MOST_TIED and want.numel() > FEW:
                return _Ruling(got, _undecided(f"its scores tie in {share:.0%} of it"))
        return _Ruling(rest, {"rule": "ties", "excused": int(excused.sum())})

    @functools.cached_property
    def _cut(self) -> Cut:
        return cut_at_scores(sized_for(self.source.graph, self.sample))

    @functools.cached_property
    def _measured(self) -> tuple[list[Any], list[float]]:
        """The operands of the tail; and the spread of each output, and then of each of those."""
        inputs = moved(self.sample.inputs, "cpu")
        values, spreads = with_spreads(self._cut.head, inputs, self.source)
        return values[len(self.want) :], spreads

    @functools.cached_property
    def _slack(self) -> dict[int, float]:
        """The tolerance of each score, by its place among the operands of the tail."""
        operands, spreads = self._measured
        return {
            i: max(tolerance(operands[i].dtype), TIMES * spreads[len(self.want) + i])
            for i in self._cut.scores
        }

    @functools.cached_property
    def _ties(self) -> Ties:
        operands, slack = self._measured[0], self._slack
        if not self.source.in_onnx_runtime:
            return Ties(graph_runner(self._cut.tail), operands, slack)
        with onnx_file(self._cut.tail) as path:
            return Ties(formats.source_runner(path), operands, slack)


def _undecided(cause: str) -> dict[str, Any]:
    return {"rule": "undecided", "problem": f"{cause}, so anything would pass"}


def _same_type(got: Any, want: Any) -> bool:
    tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    return tensors and (got.shape, got.dtype) == (want.shape, want.dtype)


def _amended(output: OutputCheck, fields: Mapping[str, Any]) -> OutputCheck:
    output = attrs.evolve(output, **fields)
    return attrs.evolve(output, ok=output.error <= output.tolerance)


def references(source: Source, given: Sample | None = None) -> Iterator[Reference]:
    """References for `given`, or else for test inputs.

    They are those on which the source is well behaved or, if there is none, the best of the rest.
    Raises NotComparedError if there is none on which a check could fail.
    """
    best, any_good, failure = None, False, None
    for sample in [given] if given else samples(source.graph):
        try:
            reference = Reference(source, sample)
        except NotComparedError as error:
            failure = failure or error
            continue
        if reference.grade == 1:
            best, any_good = None, True
            yield reference
        elif not any_good and (best is None or _merit(reference) > _merit(best)):
            best = reference
        del reference
    if any_good:
        return
    if best is None:
        assert failure is not None
        raise failure
    if best.is_blind:
        others = "" if given else ", and no other test input does better"
        raise NotComparedError(f"a wrong result would pass, as {best.blind_spots[0]}{others}")
    yield best


def _merit(reference: Reference) -> tuple[bool, float]:
    return not reference.is_blind, reference.grade


def compared(
    source: Source,
    subjects: Mapping[str, Callable[[], Runner]],
    given: Sample | None,
    *,
    progress: Callable[[str], None],
    pictures: bool = False,
) -> tuple[list[Check], list[str]]:
    """Load each subject in turn and judge it; return the checks, and notes on their blind spots.

    An input on which the source's own rounding is large gives way to the next, and the clearest
    comparison is returned. A difference on any of them is final.
    """
    tried: list[tuple[list[Check], list[str]]] = []
    progress(f"Running {source.name}")
    for reference in references(source, given):
        checks = []
        for name, load in subjects.items():
            progress(f"Running {name}")
            got = outputs_of(load(), reference.sample.inputs)
            checks.append(reference.judge(got, name, pictures=pictures))
            del got
        tried.append((checks, [f"The check shows little, as {x}." for x in reference.blind_spots]))
        if _doubt(checks) <= _WIDE:
            break
    return min(tried, key=lambda each: _doubt(each[0]))


def _doubt(checks: Sequence[Check]) -> float:
    """How large an error the source's own rounding could be hiding. A difference leaves none."""
    outputs = [output for check in checks for output in check.outputs]
    failed = {output.rule for output in outputs if not output.ok}
    if failed:
        return math.inf if failed == {"undecided"} else 0.0
    return max((output.tolerance for output in outputs if output.rule == "spread"), default=0.0)
