"""The Primitive base class, and the primitives that give a graph its structure."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import attrs

from .abstract import Abstract, AbstractTuple
from .errors import ShapeError
from .record import Record


class Shares(enum.Enum):
    """Whose memory a result may lie in."""

    NONE = enum.auto()
    """It is a new buffer."""
    PART = enum.auto()
    """It is a part of a new buffer, and so may not be dense."""
    FIRST = enum.auto()
    """It may be a view of the first operand, unless the two differ in dtype."""
    ANY = enum.auto()
    """It may be a view of any operand, or of something that outlives the call."""


class Primitive(Record):
    """An operator and its attributes, which are the fields of a frozen attrs subclass."""

    __slots__ = ()

    @property
    def type_name(self) -> str:
        """The type that `show` prints and that strategies select by."""
        return type(self).__name__

    @property
    def shares(self) -> Shares:
        return Shares.ANY

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        """The shape rule. Raises ShapeError for operands that the operator cannot take."""
        raise NotImplementedError

    def check(self, args: Sequence[Any]) -> None:
        """Raise IRError if the argument nodes break a rule that their abstracts do not show."""


@attrs.frozen
class Return(Primitive):
    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        if len(inputs) != 1:
            raise ShapeError(f"Return takes one operand, not {len(inputs)}")
        return inputs[0]


@attrs.frozen
class MakeTuple(Primitive):
    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        return AbstractTuple(tuple(inputs))


@attrs.frozen
class TupleGetItem(Primitive):
    index: int

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        if len(inputs) != 1 or not isinstance(inputs[0], AbstractTuple):
            raise ShapeError("TupleGetItem takes one tuple")
        if not 0 <= self.index < len(inputs[0].items):
            raise ShapeError(f"no item {self.index} in a tuple of {len(inputs[0].items)}")
        return inputs[0].items[self.index]


@attrs.frozen
class Depend(Primitive):
    """The first operand, once the others have been computed. It keeps checks and effects alive."""

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        if not inputs:
            raise ShapeError("Depend takes a value, then what it waits for")
        return inputs[0]
