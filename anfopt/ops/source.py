"""A call in a source model, as the rules that read it see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from ..ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    Dim,
    ShapeError,
    ValueNode,
    as_tensor,
    weight_of,
)
from .base import fixed, require
from .foreign import Foreign
from .foreign_onnx import OnnxOp

Source = TypeVar("Source", Foreign, OnnxOp)


class SourceCall(Generic[Source]):
    """A call of the opaque operator `op` on the nodes `args`.

    `call[name]` is an ATen argument (a node, a plain value or a list) or an ONNX attribute, and
    None if there is no such. `emit(op, *operands)` makes a node in the call's place, or a weight if
    all operands are constant. Asking for what is not fixed raises ShapeError, which declines.

    `extents` is given while an ONNX graph is converted for torch. It says which axis of which
    earlier value has each symbolic extent. `rulers` gives the operator and operands of a Ruler.
    """

    def __init__(
        self,
        op: Source,
        args: Sequence[AnfNode],
        emit: Callable[..., AnfNode],
        extents: Mapping[Dim, tuple[AnfNode, int]] | None = None,
        rulers: Callable[[Dim], Sequence[Any]] | None = None,
    ) -> None:
        self.op: Source = op
        self._rulers = rulers
        self.args, self.emit, self.extents = args, emit, extents or {}
        self.for_torch = extents is not None
        self.results = op.result.items if isinstance(op.result, AbstractTuple) else (op.result,)
        self.name: str = op.base_name if isinstance(op, Foreign) else op.op_type
        self.arguments: dict[str, Any] = (
            op.named(args) if isinstance(op, Foreign) else {a.name: a.value for a in op.attributes}
        )

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    @property
    def x(self) -> AnfNode:
        """The first argument, a tensor."""
        values = self.arguments.values() if isinstance(self.op, Foreign) else self.args
        first = next(iter(values), None)
        if not isinstance(first, AnfNode):
            raise ShapeError("the first argument is not a tensor")
        return first

    @property
    def result(self) -> AbstractTensor:
        """The result, or the first of several."""
        return as_tensor(self.results[0])

    @property
    def given(self) -> list[AnfNode]:
        """The operands that are not left out."""
        return [arg for arg in self.args if not isinstance(arg, ValueNode)]

    def has(self, index: int) -> bool:
        return index < len(self.args) and not isinstance(self.args[index], ValueNode)

    def numbers(self, index: int, default: Any = None) -> Any:
        """The elements of a constant operand, as a list."""
        if not self.has(index):
            return default
        weight = weight_of(self.args[index])
        if weight is None:
            raise ShapeError("an operand is not constant")
        return weight.load().reshape(-1).tolist()

    def ints(self, name: str, count: int = 0) -> tuple[int, ...]:
        """An argument that is fixed whole numbers; a single one is repeated `count` times."""
        value = self[name]
        items = tuple(map(fixed, value if isinstance(value, list | tuple) else [value]))
        return items * count if count and len(items) == 1 else items

    def axis(self, axis: int | str, default: int | None = None) -> int:
        """An axis of `x`, or the argument that holds one, made non-negative."""
        number = fixed(self.get(axis, default) if isinstance(axis, str) else axis)
        rank = self.x.tensor.rank
        require(-rank <= number < rank, f"has no axis {number}")
        return number % rank

    def extent(self, axis: int) -> int:
        """A fixed extent of `x`."""
        return fixed(self.x.tensor.dims[axis])

    def foreign(
        self, name: str, *args: Any, result: Abstract | None = None, domain: str = "aten"
    ) -> AnfNode:
        """Emit an opaque torch operator. It has the call's result, unless another is given."""
        op, operands = Foreign.of(domain, name, args, {}, result or self.result, AnfNode)
        return self.emit(op, *operands)

    def ruler(self, dim: Dim) -> AnfNode:
        """A vector of this symbolic length, for an operator that its operands do not tell it."""
        if self._rulers is None:
            raise ShapeError("an extent is computed at run time")
        made = self.emit(*self._rulers(dim))
        made.abstract = made.tensor.resized(0, dim)  # by the name that the graph knows it by
        return made

    def size(self, dim: Dim) -> int | AnfNode:
        """An extent as an argument of a torch operator."""
        if isinstance(dim, int):
            return dim
        if dim is None or dim not in self.extents:
            raise ShapeError("an extent is computed at run time")
        return self.foreign("sym_size.int", *self.extents[dim], result=AbstractScalar("int", dim))


AtenCall: TypeAlias = SourceCall[Foreign]
OnnxCall: TypeAlias = SourceCall[OnnxOp]
