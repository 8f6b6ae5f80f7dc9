"""From scopes to protobuf: every value gets a name of its own, and every initializer a graph."""

from __future__ import annotations

from collections.abc import Container, Mapping

import attrs
import onnx

from ...ir import AbstractTensor
from ...ops.writer import Node, Value
from ...support.names import Names
from .emitter import Initializer, Scope
from .values import type_of


def close(root: Scope) -> None:
    """Make each output of each graph the result of one of its own nodes, and of no other output."""
    for scope in root.scopes():
        free = {value for node in scope.nodes for value in node.outputs}
        if scope is not root:  # before opset 14, Identity takes only tensors
            free.update(x for x in scope.inputs if not isinstance(x.abstract, AbstractTensor))
        for index, value in enumerate(scope.outputs):
            if value in free:
                free.remove(value)
            else:
                scope.shared.place = f"{value.name}_copy"
                (scope.outputs[index],) = scope.add("Identity", [value], [value.abstract])


@attrs.define
class Serializer:
    """`names` starts with the names that are fixed. `notes` are what source nodes carried."""

    names: dict[Value, str]
    symbols: Container[str]
    notes: Mapping[str, onnx.NodeProto]
    placed: list[tuple[onnx.TensorProto, Initializer]] = attrs.Factory(list)
    _values: Names = attrs.Factory(lambda self: Names(self.names.values()), takes_self=True)
    _nodes: Names = attrs.Factory(Names)
    _homes: dict[Scope, list[Initializer]] = attrs.Factory(dict)

    def write(self, root: Scope, proto: onnx.GraphProto) -> None:
        """Fill in all of the root graph but its inputs, its outputs and the data of `placed`."""
        homes: dict[Initializer, Scope] = {}
        for scope in root.scopes():
            for value in (*(x for node in scope.nodes for x in node.inputs), *scope.outputs):
                if isinstance(value, Initializer):
                    alone = homes.get(value, scope) is scope and not value.is_input
                    homes[value] = scope if alone else root
        homes |= {value: root for value in self.names if isinstance(value, Initializer)}
        for initializer, scope in homes.items():
            self._homes.setdefault(scope, []).append(initializer)
        self._body(root, proto)

    def name(self, value: Value | None) -> str:
        if value is not None and value not in self.names:
            self.names[value] = self._values.new(value.name)
        return "" if value is None else self.names[value]

    def info(self, value: Value) -> onnx.ValueInfoProto:
        kind = type_of(value.abstract, self.symbols)
        return onnx.ValueInfoProto(name=self.name(value), type=kind if kind.ListFields() else None)

    def _body(self, scope: Scope, proto: onnx.GraphProto) -> None:
        for value in self._homes.get(scope, ()):
            if isinstance(value.proto, onnx.SparseTensorProto):
                proto.sparse_initializer.append(value.proto)
                proto.sparse_initializer[-1].values.name = self.name(value)
            else:
                proto.initializer.append(value.proto)
                proto.initializer[-1].name = self.name(value)
                self.placed.append((proto.initializer[-1], value))
        outputs = set(scope.outputs)
        for node in scope.nodes:
            self._node(node, proto.node.add())
            for made in node.outputs:
                if (
                    made
                    and made.declared
                    and made not in outputs
                    and isinstance(made.abstract, AbstractTensor)
                ):
                    proto.value_info.append(self.info(made))

    def _node(self, node: Node, proto: onnx.NodeProto) -> None:
        name = self._nodes.new(node.name or node.op_type)
        if name in self.notes:
            proto.CopyFrom(self.notes[name])
        proto.name, proto.op_type = name, node.op_type
        proto.MergeFrom(onnx.NodeProto(domain=node.domain or None, overload=node.overload or None))
        proto.input.extend(map(self.name, node.inputs))
        proto.output.extend(map(self.name, node.outputs))
        for key, value in node.attributes.items():
            if isinstance(value, Scope):
                graph = proto.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
                graph.name = value.name
                graph.input.extend(map(self.info, value.inputs))
                self._body(value, graph)
                graph.output.extend(map(self.info, value.outputs))
            elif isinstance(value, onnx.AttributeProto):
                proto.attribute.append(value)
            else:
                proto.attribute.append(onnx.helper.make_attribute(key, value))
