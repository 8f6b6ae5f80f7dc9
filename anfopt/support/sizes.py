"""Sizes as people write and read them. Every figure that anfopt shows is rounded here."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Sequence
from typing import Final, Literal, TypeAlias

from ..errors import InputError
from ..ir.limits import MAX_BUDGET

Size: TypeAlias = int | float | str

AUTO: Final = "auto"
"""As a budget: what is free on the device."""

_LONGEST = 4096

_LEAST_WITHOUT_UNIT = 1 << 20
"""Text such as "512" more likely means mebibytes than bytes."""

_SIZE = re.compile(
    r"""(?P<number> [0-9]+ (\.[0-9]+)? ) \s*
    (?P<prefix> [kmgtpe]i? | (kilo|mega|giga|tera|[kmgt][ie]bi)(?=byte) )?
    (bs?|bytes?)?""",
    re.IGNORECASE | re.VERBOSE,
)


def parse_budget(size: Size | None) -> int | Literal["auto"] | None:
    if isinstance(size, str) and size.strip().lower() == AUTO:
        return AUTO
    return None if size is None else parse_size(size)


def parse_size(size: Size, what: str = "the memory budget") -> int:
    """The bytes in a number, or in text such as 300MiB, 1.5 GB or 2g (kB is 1000, KiB 1024)."""
    count = _from_text(size.strip(), what) if isinstance(size, str) else size
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not count >= 1:
        raise InputError(f"{what} must be a positive size such as 300MiB or 1.5GB, not {size!r}")
    if not count <= MAX_BUDGET:
        raise InputError(f"{what} must be at most {MAX_BUDGET >> 60} EiB")
    return int(count)


def _from_text(text: str, what: str) -> float | None:
    if len(text) > _LONGEST or not (match := _SIZE.fullmatch(text)):
        return None
    count = float(match["number"])
    if prefix := (match["prefix"] or "").lower():
        count *= (1024 if prefix.endswith("i") else 1000) ** ("kmgtpe".index(prefix[0]) + 1)
    if text[-1].isdigit() and 1 <= count < _LEAST_WITHOUT_UNIT:
        raise InputError(f"{what} {text!r} needs a unit: {text}MiB, {text}GiB or {text}B")
    return count


def format_size(count: float | None) -> str:
    """Bytes, in binary units."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(count: float | None, unit: str = "") -> str:
    return _scaled(count, 1000, [prefix + unit for prefix in ("", *"kMGTP")])


def budget_for(count: int) -> str:
    """A budget that holds `count` bytes, to be pasted after --max-memory: so it is rounded up."""
    unit, scale = ("MiB", 1 << 20) if count >= 1 << 20 else ("KiB", 1 << 10)
    return f"{math.ceil(count / scale)}{unit}"


def _scaled(count: float | None, base: int, units: Sequence[str]) -> str:
    if count is None:
        return "-"
    power = max(i for i in range(len(units)) if i == 0 or count >= base**i)
    return f"{count / base**power:.{min(power, 1)}f} {units[power]}".rstrip()
