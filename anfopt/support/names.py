"""Making names distinct, and fit for Python."""

from __future__ import annotations

import collections
import keyword
import re
import unicodedata
from collections.abc import Iterable


class Names:
    """Gives each name once. A wish that is taken gets `mark` and a number, from `first` on."""

    def __init__(self, taken: Iterable[str] = (), mark: str = "_", first: int = 1) -> None:
        self._taken, self._mark = {"", *taken}, mark
        self._numbers: dict[str, int] = collections.defaultdict(lambda: first)

    def new(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}{self._mark}{self._numbers[wish]}"
            self._numbers[wish] += 1
        self._taken.add(name)
        return name


def identifier(text: str) -> str:
    """The nearest name that Python reads back unchanged."""
    name = unicodedata.normalize("NFKC", text)
    if not name.isidentifier():
        name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return f"{name}_1" if keyword.iskeyword(name) else name
