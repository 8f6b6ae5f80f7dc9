"""Operators that say themselves how they are read and written, so that one class is all of them.

The formats find every subclass of Portable. The protocols are what they hand to its methods.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from ..ir import AbstractTensor, AnfNode, Record
from .base import Op


class SourceCall(Protocol):
    """A call in a source model. Asking for what is not fixed raises ShapeError, which declines."""

    @property
    def x(self) -> AnfNode:
        """The first operand."""

    @property
    def emit(self) -> Callable[..., AnfNode]:
        """`emit(op, *operands)` makes a node in the place of the call."""


class AtenCall(SourceCall, Protocol):
    def __getitem__(self, name: str) -> Any:
        """An argument, by its name in the schema: a node, a plain value or None."""

    def ints(self, name: str) -> tuple[int, ...]:
        """An argument that is whole numbers."""


class OnnxCall(SourceCall, Protocol):
    @property
    def given(self) -> list[AnfNode]:
        """The operands that are not left out."""

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute."""

    def axis(self, axis: int) -> int:
        """An axis of the first operand, made non-negative."""


class OnnxWriter(Protocol):
    """Writes nodes at the file's opset. Its values have a `dtype`."""

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> Any:
        """A node with one result. An operand that is a number becomes a constant."""

    def cast(self, x: Any, dtype: Any) -> Any: ...

    def reduce(self, kind: str, x: Any, axes: Sequence[int]) -> Any:
        """`Reduce{kind}`, keeping the axes."""

    def used(self, op_type: str) -> bool:
        """Whether the source had this operator, and so its runtime knows it."""


class Portable(Op):
    """Stands for the ATen operators `aten_names`, of any overload, and ONNX's `onnx_names`.

    A `.pt2` is written from `lower`, so there is no method for that.
    """

    __slots__ = ()

    aten_names: ClassVar[tuple[str, ...]] = ()
    onnx_names: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_aten(cls, call: AtenCall) -> AnfNode | None:
        """The node for a call, or None to leave it foreign."""
        raise NotImplementedError

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> AnfNode | None:
        """The node for a call, or None to leave it opaque."""
        raise NotImplementedError

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Any) -> Any:
        """The value of the result. Without this method, a graph that holds it has no ONNX form."""
        raise NotImplementedError


def portable_operators() -> list[type[Portable]]:
    return [kind for kind in Record.registry.values() if issubclass(kind, Portable)]
