"""What a recognition rule is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import AbstractTensor, AnfNode, as_tensor
from ...ops import Foreign, Reshape
from ...ops.base import require


class Call:
    """A call of an ATen operator. `call[name]` is an argument: a node, a plain value or a list.

    `emit(op, *operands)` makes a node, or a weight if all operands are constant. `used` holds the
    items of a tuple result that are read, and None if the whole is. What a method cannot give
    raises ShapeError, which leaves the call foreign.
    """

    def __init__(
        self,
        op: Foreign,
        operands: Sequence[AnfNode],
        used: set[int | None],
        emit: Callable[..., AnfNode],
    ) -> None:
        self.op, self.operands, self.used, self.emit = op, operands, used, emit
        args, kwargs = op.arguments(operands)
        self.arguments: dict[str, Any] = {
            formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
            for i, formal in enumerate(op.schema.arguments)
        }

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def x(self) -> AnfNode:
        """The first argument, a tensor."""
        first = next(iter(self.arguments.values()))
        require(isinstance(first, AnfNode), "the first argument is not a tensor")
        assert isinstance(first, AnfNode)
        return first

    @property
    def result(self) -> AbstractTensor:
        return as_tensor(self.op.result)

    def ints(self, name: str, count: int = 0) -> tuple[int, ...]:
        """An argument that is fixed whole numbers; a single one is repeated `count` times."""
        value = self[name]
        items = tuple(value) if isinstance(value, list) else (value,)
        require(all(isinstance(item, int) for item in items), f"{name} is not fixed")
        return items * count if count and len(items) == 1 else items

    def axis(self, name: str) -> int:
        """An argument that names an axis of the first, made non-negative."""
        require(self.x.tensor.rank, "a scalar has no axes")
        return self.ints(name)[0] % self.x.tensor.rank

    def reshaped(self, node: AnfNode, sizes: Sequence[int]) -> AnfNode:
        inner = getattr(node, "callee", None)
        if isinstance(inner, Reshape):
            node = node.args[0]  # type: ignore[attr-defined]
        same = node.tensor.shape == tuple(sizes)
        return node if same else self.emit(Reshape(tuple(sizes)), node)
