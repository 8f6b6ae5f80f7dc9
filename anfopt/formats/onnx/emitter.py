"""ONNX graphs under construction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import onnx
import torch

from ...ir import Abstract, AbstractTensor, Parameter, Weight
from ...ops.base import Inputs
from ...ops.writer import Node, OnnxWriter, Value
from .external import Bytes
from .values import code_of, to_bytes

_LARGE = 256 << 10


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

    def data(self) -> torch.Tensor | None:
        if self.weight is None or self.is_input:
            return None
        self.inspected = True
        return self.weight.load()


@attrs.define(eq=False)
class Shared:
    """What the graphs of a model have in common. `operators` are those that its source used."""

    opset: int
    operators: frozenset[str]
    floors: Mapping[str, int] = attrs.Factory(dict)
    weights: dict[tuple[Weight, tuple[int, ...]], Initializer] = attrs.Factory(dict)
    place: str = ""


@attrs.define(eq=False)
class Scope(OnnxWriter):
    """One graph. `is_step` marks the body of a streamed loop, and `is_steady` one that repeats,
    within others that do."""

    shared: Shared
    name: str
    inputs: list[Value] = attrs.Factory(list)
    outputs: list[Value] = attrs.Factory(list)
    nodes: list[Node] = attrs.Factory(list)
    is_step: bool = False
    is_steady: bool = True
    cache: dict[object, Value] = attrs.Factory(dict)

    @property
    def opset(self) -> int:
        return self.shared.opset

    @property
    def floors(self) -> Mapping[str, int]:
        return self.shared.floors

    def has(self, op_type: str, attribute: str = "") -> bool:
        if not onnx.defs.has(op_type, self.opset):
            return False
        return not attribute or attribute in onnx.defs.get_schema(op_type, self.opset).attributes

    def used(self, op_type: str) -> bool:
        return op_type in self.shared.operators and self.has(op_type)

    def input(self, name: str, abstract: Abstract) -> Value:
        self.inputs.append(Value(name, abstract))
        return self.inputs[-1]

    def add(
        self, op_type: str, inputs: Sequence[Value | None], results: Inputs, **fields: Any
    ) -> list[Value]:
        place = self.shared.place
        node = Node(op_type, list(inputs), [], fields.pop("attributes", {}), place, **fields)
        made = [Value(f"{place}_output", result, node) for result in results]
        node.outputs = list(made)
        self.nodes.append(node)
        return made

    def once(self, key: object, make: Callable[[], Value]) -> Value:
        if key not in self.cache:
            self.cache[key] = make()
        return self.cache[key]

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
        if x.tensor.shape == tuple(sizes):
            return x
        if isinstance(x, Initializer) and x.weight and not x.is_input:
            return self._stored(x.weight, x.name, tuple(sizes))
        return self.op("Reshape", x, list(sizes))

    def own(self, x: Value) -> Value:
        """ONNX Runtime packs the weights of a convolution only where they lie in its own graph,
        and it puts there whatever it computes from constants. That is a copy for each step, so of
        large weights, which gain least, only the steady step gets one."""
        if not (self.is_step and isinstance(x, Initializer)):
            return x
        if not self.is_steady and x.abstract.nbytes > _LARGE:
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

    def asserted(self, test: Any, message: str) -> Value:
        test = test if isinstance(test, Value) else self.constant(bool(test), torch.bool)
        failed = self.cast(self.op("Not", self.cast(test, torch.bool)), torch.int64)
        if test.tensor.shape:
            failed = self.op("Reshape", failed, [])
        place, self.shared.place = self.shared.place, message
        one = self.op("Gather", self.constant([1], torch.int64), failed)
        self.shared.place = place
        return one

    def scopes(self) -> list[Scope]:
        """This graph and those within it, outer ones first."""
        found = [self]
        for scope in found:
            found += [a for n in scope.nodes for a in n.attributes.values() if isinstance(a, Scope)]
        return found
