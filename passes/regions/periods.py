"""After how many rows the sizes that follow from one extent repeat, but for a steady growth."""

from __future__ import annotations

import math
from typing import NamedTuple

from anfopt.ops.base import require
from anfopt.ops.measures import Measure


class _Trend(NamedTuple):
    """Far from 0, a size grows by `growth` whenever the extent grows by `period`."""

    period: int
    growth: int


def period_of(sizes: Measure) -> int:
    """Raises ShapeError unless they grow in proportion to their one extent, or not at all."""
    trends = map(_trend, sizes.values([_Trend(1, 1)], _applied))
    return math.lcm(*(trend.period for trend in trends))


def _trend(size: _Trend | int) -> _Trend:
    return size if isinstance(size, _Trend) else _Trend(1, 0)


def _applied(name: str, a: _Trend | int, b: _Trend | int) -> _Trend:
    """An operation of `ir.size.ARITHMETIC`, of which at least one operand is a trend."""
    if name == "Mult" and isinstance(a, int):
        a, b = b, a
    left, right = _trend(a), _trend(b)
    if isinstance(b, int) and name == "Mult":
        return _Trend(left.period, left.growth * b)
    if isinstance(b, int) and name in ("FloorDiv", "Mod"):
        turns = abs(b) // math.gcd(b, left.growth)
        return _Trend(left.period * turns, left.growth * turns // b if name == "FloorDiv" else 0)
    period = math.lcm(left.period, right.period)
    x, y = (trend.growth * period // trend.period for trend in (left, right))
    growths = {"Add": x + y, "Sub": x - y, "Max": max(x, y), "Min": min(x, y)}
    require(name in growths or x == y == 0, "keeps no pace")
    return _Trend(period, growths.get(name, 0))
