"""Times rival ways to compute one answer, on a machine whose speed drifts."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import attrs

ROUNDS = 3
MARGIN = 0.05
"""A rival must save this share of the incumbent's best time."""

_HOPELESS = 1.5
"""A rival that is this many times slower than the leader is not timed again."""

_SHORTEST_TURN, _MOST_CALLS = 0.05, 50
"""A quick call is repeated for this many seconds in each round."""

clock: Callable[[], float] = time.perf_counter


@attrs.define(eq=False)
class Entrant:
    """`call` returns once its work is done. `times` has the best call of each round."""

    call: Callable[[], object]
    times: list[float] = attrs.Factory(list)

    @property
    def best(self) -> float:
        return min(self.times)

    def take_turn(self) -> None:
        taken: list[float] = []
        while sum(taken) < _SHORTEST_TURN and len(taken) < _MOST_CALLS:
            start = clock()
            self.call()
            taken.append(clock() - start)
        self.times.append(min(taken))


def race(incumbent: Entrant, rivals: Sequence[Entrant], deadline: float) -> Entrant:
    """The fastest of those that beat the incumbent, if any does. All take turns, round by round.

    Past the `deadline` of the clock, no round starts after the second.
    """
    running = list(rivals)
    for number in range(ROUNDS):
        if not running or (number > 1 and clock() > deadline):
            break
        for entrant in (incumbent, *running):
            entrant.take_turn()
        leader = min(entrant.best for entrant in (incumbent, *running))
        running = [rival for rival in running if rival.best <= _HOPELESS * leader]
    better = (rival for rival in running if _beats(rival, incumbent))
    return min(better, key=lambda rival: rival.best, default=incumbent)


def _beats(rival: Entrant, incumbent: Entrant) -> bool:
    """By the margin, both at its best and in most rounds: one lucky call is not enough."""
    pairs = zip(rival.times, incumbent.times, strict=True)
    wins = sum(mine < (1 - MARGIN) * theirs for mine, theirs in pairs)
    return rival.best < (1 - MARGIN) * incumbent.best and 2 * wins > len(rival.times)
