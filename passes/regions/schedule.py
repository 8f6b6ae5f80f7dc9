"""The sequence of a sweep's steps, as runs of equal ones. Its cost does not grow with the input."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anfopt.errors import StrategyError
from anfopt.ir.limits import MAX_NODES

from .steps import Progress, Recipe, Step, Stream
from .sweep import Sweep

RAMP = 4
"""At most this many steps fill a stream before its first strip, and as many drain it.

Each differs from the others and so adds a graph; fewer would each need more memory.
"""

MAX_UNEQUAL_STEPS = 64
"""Steps that are out of phase with a stride each need their own graph."""

Advance = Callable[[Progress, int, int], tuple[Step, Progress]]
"""From a state, the step that makes rows `[lo, hi)` of the lead, and the state after it."""


class Run(NamedTuple):
    """`times` steps of one recipe, whose windows move by `strides`."""

    recipe: Recipe
    starts: tuple[int, ...]
    strides: tuple[int, ...]
    times: int = 1

    def starts_at(self, step: int) -> tuple[int, ...]:
        return tuple(a + step * d for a, d in zip(self.starts, self.strides, strict=True))


def schedule(
    sweep: Sweep, label: str, borders: Sequence[int], end: int, keep: bool, overshoot: float = 0
) -> list[Run]:
    """The steps that make the lead's rows up to `end`, in strips that start at `borders`.

    With `keep`, halo rows pass from step to step; without, each step recomputes them. A `range`
    of borders says that only the size of strips matters, so the last few may be merged. The first
    step may be taller by `overshoot` of a strip, if that spares one to fill the stream.
    """
    first = borders[1] if len(borders) > 1 else end
    tile = first - borders[0]
    runs: list[Run] = []
    if not keep:

        def alone(progress: Progress, lo: int, hi: int) -> tuple[Step, Progress]:
            # The goals tell equal steps from those between which a coarser output gets a row.
            stream = Stream(sweep, label, lo, hi, tile)
            return stream.step(stream.start, goals := stream.goals(hi))[0], Progress(goals, {})

        _walk(runs, alone, Progress({}, {}), borders, end)
        return runs

    stream = Stream(sweep, label, borders[0], end, tile)
    progress = stream.start
    filled = stream.step(progress, stream.goals(first))[1].done
    stride = {node: tile * stream.scale[node] for node in filled}
    ahead = max((row - progress.done[n]) / stride[n] for n, row in filled.items())
    depth = 1 if ahead <= 1 + overshoot else math.ceil(ahead)
    leap = math.ceil(depth / RAMP)
    for back in reversed(range(leap, depth, leap)) if len(borders) > 1 else ():
        goals = {node: row - math.ceil(back * stride[node]) for node, row in filled.items()}
        step, progress = stream.step(progress, goals)
        _append(runs, step)

    def onward(progress: Progress, lo: int, hi: int) -> tuple[Step, Progress]:
        return stream.step(progress, stream.goals(hi))

    if isinstance(borders, range) and leap > 1 and len(borders) > RAMP + 1:
        steady = max(1, len(borders) - depth)
        progress = _walk(runs, onward, progress, borders[:steady], borders[steady])
        borders = borders[steady::leap]
    _walk(runs, onward, progress, borders, end)
    return runs


def _walk(
    runs: list[Run], advance: Advance, progress: Progress, borders: Sequence[int], end: int
) -> Progress:
    def strip(index: int) -> tuple[int, int]:
        return borders[index], borders[index + 1] if index + 1 < len(borders) else end

    index = calls = 0
    while index < len(borders):
        earlier = progress
        step, progress = advance(earlier, *strip(index))
        index += 1
        if (calls := calls + len(step.recipe.parts)) > MAX_NODES:
            raise StrategyError(
                f"the strips that end at {step.recipe.parts[-1].node.name!r} all differ, and "
                f"would take more than {MAX_NODES:,} nodes; use larger strips, or `halo: keep`"
            )
        if not _append(runs, step) or not isinstance(borders, range):
            continue

        def differs(
            ahead: int, index: int = index, now: Progress = progress, earlier: Progress = earlier
        ) -> bool:
            state = now.extrapolated(earlier, ahead)
            step, after = advance(state, *strip(index + ahead))
            expected = Step(runs[-1].recipe, runs[-1].starts_at(runs[-1].times + ahead))
            return step != expected or after != now.extrapolated(earlier, ahead + 1)

        equal = _first(differs, len(borders) - index)
        runs[-1] = runs[-1]._replace(times=runs[-1].times + equal)
        progress = progress.extrapolated(earlier, equal)
        index += equal
    return progress


def _first(differs: Callable[[int], bool], count: int) -> int:
    """The first of `count` steps that differs, where all after it do. It is usually late."""
    if not count or differs(0):
        return 0
    hi = count
    for back in itertools.count():
        lo = max(0, count - 2**back)
        if not lo or not differs(lo):
            break
        hi = lo
    return bisect.bisect_left(range(count), True, lo + 1, hi, key=differs)


def _append(runs: list[Run], step: Step) -> bool:
    """Add a step, and say whether it continues the last run."""
    if not step.recipe.parts:
        return False
    if runs and runs[-1].recipe == step.recipe:
        run = runs[-1]
        if run.times == 1:
            strides = (b - a for a, b in zip(run.starts, step.starts, strict=True))
            run = run._replace(strides=tuple(max(0, stride) for stride in strides))
        if run.starts_at(run.times) == step.starts:
            runs[-1] = run._replace(times=run.times + 1)
            return True
    runs.append(Run(step.recipe, step.starts, (0,) * len(step.starts)))
    return False
