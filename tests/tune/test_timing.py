import math

import pytest

from anfopt.tune import timing


@pytest.fixture
def race(monkeypatch):
    """Races entrants whose calls take the given seconds; returns the winner and the turns."""
    now = [0.0]
    monkeypatch.setattr(timing, "clock", lambda: now[0])

    def run(deadline=math.inf, **seconds):
        turns = []

        def entrant(name):
            def call():
                now[0] += seconds[name][turns.count(name)]
                turns.append(name)

            return timing.Entrant(call)

        first, *rest = entrants = [entrant(name) for name in seconds]
        winner = timing.race(first, rest, deadline)
        return list(seconds)[entrants.index(winner)], "".join(turns)

    return run


def test_entrants_take_turns_and_the_hopeless_drop_out(race):
    assert race(a=[2, 2, 2], b=[1.8, 1.8, 1.8], c=[9], d=[1.5, 1.6, 3]) == ("d", "abcdabdabd")
    assert race(a=[1], b=[2]) == ("a", "ab")


def test_the_incumbent_stays_within_the_margin(race):
    assert race(a=[1, 1, 1], b=[0.96, 0.96, 0.96])[0] == "a"
    assert race(a=[1, 1, 1], b=[0.94, 0.94, 0.94])[0] == "b"


def test_neither_one_lucky_call_nor_a_slow_spell_of_the_incumbent_wins(race):
    assert race(a=[1, 1, 1], b=[1.1, 0.7, 1.1])[0] == "a"
    assert race(a=[1.3, 1.3, 1], b=[1, 1, 1])[0] == "a"


def test_the_deadline_leaves_two_rounds(race):
    assert race(deadline=0, a=[2, 2], b=[1, 1]) == ("b", "abab")


def test_a_quick_call_is_repeated(race):
    assert race(deadline=0, a=[0.02] * 6, b=[0.027] * 4) == ("a", "aaabbaaabb")
