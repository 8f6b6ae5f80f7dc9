"""Immutable values that the text form can print and parse."""

from __future__ import annotations

from typing import ClassVar


class Record:
    """Base of primitives, abstracts and their nested attributes.

    A subclass is a frozen attrs class. Each field holds None, a bool, int, float or str, a
    `torch.dtype`, a Record, or a tuple of these. The text form finds the class by its name.
    """

    __slots__ = ()
    registry: ClassVar[dict[str, type[Record]]] = {}

    def __init_subclass__(cls) -> None:
        Record.registry[cls.__name__] = cls
