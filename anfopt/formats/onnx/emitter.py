"""ONNX graphs under construction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import onnx
import torch

from ...errors import ModelError
from ...ir import Abstract, AbstractTensor, Parameter, Weight, as_tensor
from .external import Bytes
from .values import code_of, to_bytes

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


@attrs.define(eq=False, kw_only=True)
class Initializer(Value):
    """`proto` has the type and shape; the data too if there is nothing to `load`.

    `inspected` says that a spelling has looked at the elements, and so may depend on them.
    """

    proto: onnx.TensorProto | onnx.SparseTensorProto
    load: Bytes | None = None
    weight: Weight | None = None
    is_input: bool = False
    inspected: bool = False


@attrs.define(eq=False)
class Node:
    """An attribute is a Python value, an AttributeProto or a Scope. `notes` are for `tidy`."""

    op_type: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any]
    name: str
    domain: str = ""
    overload: str = ""
    notes: Any = None


@attrs.define(eq=False)
class Shared:
    """What the graphs of a model have in common. `operators` are those that its source used."""

    opset: int
    operators: frozenset[str]
    weights: dict[tuple[Weight, tuple[int, ...]], Initializer] = attrs.Factory(dict)
    place: str = ""


@attrs.define(eq=False)
class Scope:
    """One graph. `is_step` marks the body of a streamed loop."""

    shared: Shared
    name: str
    inputs: list[Value] = attrs.Factory(list)
    outputs: list[Value] = attrs.Factory(list)
    nodes: list[Node] = attrs.Factory(list)
    is_step: bool = False
    cache: dict[object, Value] = attrs.Factory(dict)

    @property
    def opset(self) -> int:
        return self.shared.opset

    def has(self, op_type: str) -> bool:
        return bool(onnx.defs.has(op_type, self.opset))

    def attributes_of(self, op_type: str) -> list[str]:
        return list(onnx.defs.get_schema(op_type, self.opset).attributes)

    def used(self, op_type: str) -> bool:
        """Whether the source had this operator, and so its runtime knows it."""
        return op_type in self.shared.operators and self.has(op_type)

    def input(self, name: str, abstract: Abstract) -> Value:
        self.inputs.append(Value(name, abstract))
        return self.inputs[-1]

    def add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        results: Sequence[Abstract],
        **fields: Any,
    ) -> list[Value]:
        place = self.shared.place
        node = Node(op_type, list(inputs), [], fields.pop("attributes", {}), place, **fields)
        made = [Value(f"{place}_output", result, node) for result in results]
        node.outputs = list(made)
        self.nodes.append(node)
        return made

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

    def constant(self, data: Any, dtype: torch.dtype) -> Value:
        key = (repr(data), dtype)
        if key not in self.cache:
            wide = torch.tensor(
                data, dtype=torch.float64 if dtype.is_floating_point else torch.int64
            )
            self.cache[key] = self.table(wide.to(dtype))
        return self.cache[key]

    def table(self, tensor: torch.Tensor) -> Value:
        proto = onnx.TensorProto(data_type=code_of(tensor.dtype), dims=tensor.shape)
        abstract = AbstractTensor.of(tensor)
        return Initializer("constant", abstract, proto=proto, load=lambda: to_bytes(tensor))

    def weight(self, node: Parameter) -> Value:
        assert node.default is not None
        return self._stored(node.default, node.name, node.tensor.sizes)

    def _stored(self, weight: Weight, name: str, sizes: tuple[int, ...]) -> Value:
        if (weight, sizes) not in self.shared.weights:
            dtype = weight.abstract.dtype
            self.shared.weights[weight, sizes] = Initializer(
                name,
                AbstractTensor(dtype, sizes),
                proto=onnx.TensorProto(data_type=code_of(dtype), dims=sizes),
                load=lambda: to_bytes(weight.load()),
                weight=weight,
            )
        return self.shared.weights[weight, sizes]

    def shaped(self, x: Value, sizes: Sequence[int]) -> Value:
        """A vector in another shape. A weight is stored in that shape, which takes no node."""
        if x.tensor.shape == tuple(sizes):
            return x
        if isinstance(x, Initializer) and x.weight and not x.is_input:
            return self._stored(x.weight, x.name, tuple(sizes))
        return self.op("Reshape", x, list(sizes))

    def own(self, x: Value) -> Value:
        """A weight that ONNX Runtime will treat as this graph's.

        It packs the weights of a convolution only where they lie in the convolution's own graph,
        and it puts there whatever it computes from constants.
        """
        if not (self.is_step and isinstance(x, Initializer)):
            return x
        if x not in self.cache:
            self.cache[x] = self.op("Reshape", x, list(x.tensor.sizes))
            self.cache[x].abstract = x.abstract
        return self.cache[x]

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        made = self.op("Cast", x, to=code_of(dtype), dtype=dtype)
        made.abstract = AbstractTensor(dtype, x.tensor.shape)
        return made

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

    def scopes(self) -> list[Scope]:
        """This graph and those within it, outer ones first."""
        found = [self]
        for scope in found:
            found += [a for n in scope.nodes for a in n.attributes.values() if isinstance(a, Scope)]
        return found


def data_of(value: Value) -> torch.Tensor | None:
    """The elements of a weight."""
    if not isinstance(value, Initializer) or value.weight is None or value.is_input:
        return None
    value.inspected = True
    return value.weight.load()
