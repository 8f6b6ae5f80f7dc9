"""The nearest match to a misspelt word, for messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str:
    """The clause "; did you mean 'x'?", or "" if no choice is near enough. Case is ignored."""
    spellings = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:200], spellings, 1, cutoff)
    return f"; did you mean {spellings[near[0]]!r}?" if near else ""
