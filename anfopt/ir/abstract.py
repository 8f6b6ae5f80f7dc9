"""Abstracts: what is known of a node's value without computing it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import attrs
import torch

from .errors import ShapeError
from .record import Record
from .size import Dim, Size


class Abstract(Record):
    """The type of a value."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        """The bytes that the value takes; 0 where that is not known."""
        return 0


def _with_sizes(shape: tuple[int | str | None, ...] | None) -> tuple[Dim, ...] | None:
    if shape and str in map(type, shape):
        return tuple(Size(n) if isinstance(n, str) else n for n in shape)
    return shape  # type: ignore[return-value]


@attrs.frozen(cache_hash=True)
class AbstractTensor(Abstract):
    """A tensor. `shape` is None when even the rank is unknown. Text in it becomes a `Size`."""

    dtype: torch.dtype
    shape: tuple[Dim, ...] | None = attrs.field(converter=_with_sizes)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> AbstractTensor:
        return cls(tensor.dtype, tuple(n if isinstance(n, int) else str(n) for n in tensor.shape))

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The shape, where the rank must be known."""
        if self.shape is None:
            raise ShapeError("the rank of an operand is unknown")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.shape or self.dims)

    @functools.cached_property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) for n in self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, where every extent must be known."""
        if not self.is_static:
            raise ShapeError(f"the shape {self.shape} is not fixed")
        return self.shape  # type: ignore[return-value]

    @functools.cached_property
    def numel(self) -> int:
        """The number of elements; 0 where that is not known."""
        return math.prod(self.sizes) if self.is_static else 0

    @functools.cached_property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def resized(self, axis: int, extent: Dim) -> AbstractTensor:
        return AbstractTensor(self.dtype, (*self.dims[:axis], extent, *self.dims[axis + 1 :]))


@attrs.frozen
class AbstractScalar(Abstract):
    """A Python number: `kind` is "bool", "int" or "float". `symbol` names a symbolic one."""

    kind: str
    symbol: str | None = None


@attrs.frozen
class AbstractTuple(Abstract):
    items: tuple[Abstract, ...]

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


@attrs.frozen
class AbstractState(Abstract):
    """The token that orders effects."""


@attrs.frozen
class AbstractOpaque(Abstract):
    """A value that passes cannot look into: "none", "str", "function", a foreign type."""

    name: str


def compatible(a: Abstract, b: Abstract) -> bool:
    """Whether one value could have both abstracts: what both know must agree."""
    if a is b:
        return True
    if isinstance(a, AbstractTensor) and isinstance(b, AbstractTensor):
        if a.shape is None or b.shape is None:
            return a.dtype == b.dtype
        return (
            a.dtype == b.dtype
            and a.rank == b.rank
            and all(dims_agree(m, n) for m, n in zip(a.shape, b.shape, strict=True))
        )
    if isinstance(a, AbstractTuple) and isinstance(b, AbstractTuple):
        return len(a.items) == len(b.items) and all(map(compatible, a.items, b.items))
    if isinstance(a, AbstractScalar) and isinstance(b, AbstractScalar):
        return a.kind == b.kind
    return a == b


def dims_agree(a: Dim, b: Dim) -> bool:
    return not (isinstance(a, int) and isinstance(b, int)) or a == b


def items_of(abstract: Abstract) -> tuple[Abstract, ...]:
    """An abstract for each result of a node."""
    return abstract.items if isinstance(abstract, AbstractTuple) else (abstract,)


def with_extents(abstract: Abstract, new: Callable[[Size | None], int | str | None]) -> Abstract:
    """With `new(extent)` for each extent of its tensors that is not fixed."""
    if isinstance(abstract, AbstractTuple):
        return AbstractTuple(tuple(with_extents(item, new) for item in abstract.items))
    if not isinstance(abstract, AbstractTensor) or abstract.shape is None or abstract.is_static:
        return abstract
    dims = (n if isinstance(n, int) else new(n) for n in abstract.shape)
    return AbstractTensor(abstract.dtype, tuple(dims))


def as_tensor(abstract: Abstract) -> AbstractTensor:
    if not isinstance(abstract, AbstractTensor):
        raise ShapeError(f"expected a tensor, got {abstract}")
    return abstract


def described(abstract: Abstract) -> str:
    """For people to read, as in "float32 1x3x720x1280"."""
    match abstract:
        case AbstractTensor(dtype, shape):
            extents = ["?" if n is None else str(n) for n in shape or ()]
            computed = any(" " in n or "//" in n or "*" in n for n in extents)
            dims = "?" if shape is None else (" x " if computed else "x").join(extents)
            return f"{str(dtype).removeprefix('torch.')} {dims or 'scalar'}"
        case AbstractTuple(items):
            return f"({', '.join(map(described, items))})"
        case AbstractScalar(kind):
            return kind
    return str(getattr(abstract, "name", "state"))
