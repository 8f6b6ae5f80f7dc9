"""What an operator writes its saved forms with. A format supplies all that needs onnx itself."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch

from ..ir import Abstract, AbstractTensor, as_tensor
from ..ir.errors import ModelError
from .base import Inputs

END = (1 << 63) - 1


@attrs.define(eq=False)
class Value:
    """`name` is a wish until the file is written. A `declared` value has its type written too."""

    name: str
    abstract: Abstract
    maker: Node | None = None
    declared: bool = False

    @property
    def tensor(self) -> AbstractTensor:
        return as_tensor(self.abstract)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def data(self) -> torch.Tensor | None:
        """The elements, if it is a weight."""
        return None


@attrs.define(eq=False)
class Node:
    """An attribute is a Python value, an AttributeProto or a subgraph. `notes` are for `tidy`."""

    op_type: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any]
    name: str
    domain: str = ""
    overload: str = ""
    notes: Any = None


class AtenWriter(Protocol):
    """Adds calls to a torch program. Its values have an `abstract`."""

    def call(
        self,
        domain: str,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Abstract,
    ) -> Any: ...


class OnnxWriter(abc.ABC):
    """Adds nodes to one graph, at the file's opset."""

    @property
    @abc.abstractmethod
    def opset(self) -> int: ...

    @property
    @abc.abstractmethod
    def floors(self) -> Mapping[str, int]:
        """Quotients of sizes that the runtime never lets fall below a number."""

    @abc.abstractmethod
    def has(self, op_type: str, attribute: str = "") -> bool:
        """Whether the opset has this operator, and with this attribute if one is named."""

    @abc.abstractmethod
    def used(self, op_type: str) -> bool:
        """Whether the source had this operator, and so its runtime knows it."""

    @abc.abstractmethod
    def add(
        self, op_type: str, inputs: Sequence[Value | None], results: Inputs, **fields: Any
    ) -> list[Value]:
        """A node with these results, and these further fields of Node."""

    @abc.abstractmethod
    def once(self, key: object, make: Callable[[], Value]) -> Value:
        """The value that was first made for this key in this graph."""

    @abc.abstractmethod
    def table(self, tensor: torch.Tensor) -> Value: ...

    @abc.abstractmethod
    def constant(self, data: Any, dtype: torch.dtype) -> Value: ...

    @abc.abstractmethod
    def cast(self, x: Value, dtype: torch.dtype) -> Value: ...

    @abc.abstractmethod
    def shaped(self, x: Value, sizes: Sequence[int]) -> Value:
        """A vector in another shape. A weight is stored in that shape, which takes no node."""

    @abc.abstractmethod
    def own(self, x: Value) -> Value:
        """A weight that ONNX Runtime will treat as this graph's, and so pack."""

    @abc.abstractmethod
    def asserted(self, test: Any, message: str) -> Value:
        """A scalar 1 that cannot be computed unless `test` is true."""

    def op(
        self, op_type: str, *operands: Any, dtype: Any = None, notes: Any = None, **given: Any
    ) -> Value:
        """A node with one result, of the dtype of the first operand unless `dtype` is given.

        An operand that is a number takes that operand's dtype; a list is a vector of int64.
        """
        if not self.has(op_type):
            raise ModelError(f"opset {self.opset} has no {op_type}")
        tensors = [x for x in operands[op_type == "Where" :] if isinstance(x, Value)]
        like = tensors[0].dtype if tensors else dtype or torch.int64
        inputs = [
            x
            if x is None or isinstance(x, Value)
            else self.constant(x, torch.int64 if isinstance(x, list | tuple) else like)
            for x in operands
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {key: value for key, value in given.items() if value is not None}
        result = AbstractTensor(dtype or like, None)
        return self.add(op_type, inputs, [result], attributes=attributes, notes=notes)[0]

    def with_axes(self, op_type: str, x: Value, axes: Sequence[int], **given: Any) -> Value:
        """An operator whose axes were an attribute in early opsets."""
        since = 13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18
        if self.opset < since:
            return self.op(op_type, x, axes=list(axes), **given)
        return self.op(op_type, x, list(axes), **given)

    def reduce(self, kind: str, x: Value, axes: Sequence[int]) -> Value:
        return self.with_axes(f"Reduce{kind}", x, axes, keepdims=1, notes=tuple(axes))

    def rows(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        return self.cut(x, {axis: (start, stop, step)})

    def cut(self, x: Value, ranges: dict[int, tuple[int, int, int]]) -> Value:
        starts, stops, steps = zip(*ranges.values(), strict=True)
        strided = steps if set(steps) != {1} else None
        return self.op("Slice", x, starts, stops, list(ranges), strided, notes=ranges)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def transposed(self, x: Value, order: Sequence[int]) -> Value:
        return self.op("Transpose", x, perm=list(order), notes=tuple(order))

    def shape(self, x: Value) -> Value:
        return self.op("Shape", x, dtype=torch.int64)

    def size(self, x: Value, axis: int) -> Value:
        """An extent. Like every size that is computed at run time, it is a tensor of rank 0."""
        shape = self.once(("shape", x), lambda: self.shape(x))
        return self.once(("size", x, axis), lambda: self._scalar("Gather", shape, axis))

    def _scalar(self, op_type: str, *operands: Value | int) -> Value:
        made = self.once((op_type, *operands), lambda: self.op(op_type, *operands))
        made.abstract = AbstractTensor(torch.int64, ())
        return made

    def extent(self, x: Value, axis: int) -> Value | int:
        """An extent, as a number if it is fixed."""
        size = x.tensor.dims[axis]
        return size if isinstance(size, int) else self.size(x, axis)

    def arithmetic(self, name: str, a: Value | int, b: Value | int) -> Value:
        """An operation of `ir.size.ARITHMETIC`, on numbers and computed sizes."""
        op = self._scalar
        if name in ("Max", "Min"):  # early opsets have neither for integers
            apart = op("Abs", op("Sub", a, b))
            return op("Div", op("Add" if name == "Max" else "Sub", op("Add", a, b), apart), 2)
        if name == "FloorDiv":  # ONNX rounds towards zero
            return op("Div", op("Sub", a, op("Mod", a, b)), b)
        return op("Mul" if name == "Mult" else name, a, b)

    def _item(self, size: Value) -> Value:
        return self.once(("item", size), lambda: self.with_axes("Unsqueeze", size, [0]))

    def vector(self, sizes: Sequence[Any]) -> Value:
        """Numbers and computed sizes, joined."""
        parts: list[Value] = []
        for computed, group in itertools.groupby(sizes, lambda size: isinstance(size, Value)):
            if computed:
                parts += map(self._item, group)
            else:
                parts.append(self.constant(list(group), torch.int64))
        return self.concat(parts, 0) if parts else self.constant([], torch.int64)
