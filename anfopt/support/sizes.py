"""Memory budgets as people write them."""

from __future__ import annotations

import math
import numbers
import re
from typing import TypeAlias

from ..errors import InputError
from ..ir.limits import MAX_BUDGET

Size: TypeAlias = int | float | str

_LEAST_WITHOUT_UNIT = 1 << 20
"""Text such as "512" more likely means mebibytes than bytes."""

_SIZE = re.compile(
    r"[0-9.]+\s*(?:[kmgtpe]i?|(?:kilo|mega|giga|tera|[kmgt][ie]bi)(?=byte))?(?:bs?|bytes?)?",
    re.IGNORECASE,
)
"""The library reads only a unit's first letter, and would take "5 minutes" for megabytes."""


def parse_size(size: Size, what: str = "the memory budget") -> int:
    """The bytes in a number, or in text such as 300MiB, 1.5 GB or 2g (kB is 1000, KiB 1024)."""
    count = _from_text(size.strip(), what) if isinstance(size, str) else size
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= count < math.inf:
        raise InputError(f"{what} must be a positive size such as 300MiB or 1.5GB, not {size!r}")
    if not count <= MAX_BUDGET:
        raise InputError(f"{what} must be at most {MAX_BUDGET >> 60} EiB")
    return int(count)


def _from_text(text: str, what: str) -> int | None:
    import humanfriendly

    if not _SIZE.fullmatch(text):
        return None
    try:
        count = humanfriendly.parse_size(f"{text}B" if text[-1] in "iI" else text)
    except (humanfriendly.InvalidSize, ValueError, OverflowError):
        return None
    if text[-1].isdigit() and 0 < count < _LEAST_WITHOUT_UNIT:
        raise InputError(f"{what} {text!r} needs a unit: {text}MiB, {text}GiB or {text}B")
    return count
