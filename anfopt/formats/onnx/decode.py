"""From a ModelProto to a graph in which every node is an OnnxOp."""

from __future__ import annotations

import functools
import graphlib
import math
from collections.abc import Iterator, Mapping, MutableMapping

import attrs
import onnx
import torch

from ...errors import ModelError
from ...ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    ValueNode,
    Weight,
    weight_of,
)
from ...ops.foreign_onnx import RANDOM, Attribute, OnnxOp
from ...support.names import Names
from .external import Store, byte_count
from .header import opsets_of, own_domain, without
from .values import ABSENT, DTYPES, UNKNOWN, abstract_of, attribute_of, from_bytes, packed

OWN = "anfopt"
"""The domain of three operators that stand for initializers. "Packed" has the bytes of a type
that torch lacks, "Literal" strings or a sparse tensor, and "Default" the value of an input that a
caller may leave out."""

_STANDARD = ("", "ai.onnx.ml")
_LITERALS = {
    "value_float": torch.float32,
    "value_floats": torch.float32,
    "value_int": torch.int64,
    "value_ints": torch.int64,
}


def decode(model: onnx.ModelProto, store: Store) -> FuncGraph:
    return _Decoder(model, store).graph(model.graph, {}, root=True)


class _Decoder:
    def __init__(self, model: onnx.ModelProto, store: Store) -> None:
        self.store, self.opsets = store, opsets_of(model)
        self.overridable = model.ir_version > 3
        self.names = Names(mark="@", first=2)

    def graph(
        self, proto: onnx.GraphProto, outer: Mapping[str, AnfNode], root: bool = False
    ) -> FuncGraph:
        """`outer` holds the values that the graph may read; its inputs become parameters."""
        scope = dict(outer)
        for tensor in proto.initializer:
            scope[tensor.name] = self.constant(tensor, tensor.name)
        for sparse in proto.sparse_initializer:
            scope[sparse.values.name] = self.sparse(sparse, sparse.values.name)
        parameters = []
        for info in proto.input:
            if not root or info.name not in scope:
                scope[info.name] = Parameter(info.name, abstract_of(info.type))
                parameters.append(scope[info.name])
            elif self.overridable:
                name = Attribute("name", "string", info.name)
                op = OnnxOp(OWN, "Default", 1, (name,), abstract_of(info.type), is_pure=False)
                scope[info.name] = CNode(op, [scope[info.name]], name=info.name)
        declared = {
            info.name: abstract_of(info.type) for info in (*proto.value_info, *proto.output)
        }
        for node in _ordered(proto):
            self.node(node, scope, declared)
        outputs = [_lookup(scope, info.name, f"graph {proto.name!r}") for info in proto.output]
        parameters += [value for value in outer.values() if not weight_of(value)]
        inputs = [p for p in parameters if isinstance(p, Parameter)]
        return FuncGraph(proto.name or "main", inputs, CNode(MakeTuple(), outputs))

    def node(
        self,
        proto: onnx.NodeProto,
        scope: MutableMapping[str, AnfNode],
        declared: Mapping[str, Abstract],
    ) -> None:
        domain = own_domain(proto.domain)
        name = self.names.new(proto.name or "".join(proto.output[:1]) or proto.op_type)
        place = f"{proto.op_type} node {name!r}"
        if domain not in self.opsets:
            raise ModelError(f"{place} is of the domain {domain!r}, for which there is no opset")
        if not domain and proto.op_type == "Constant" and (value := self.literal(proto)):
            scope[proto.output[0]] = value
            return
        args = [_lookup(scope, item, place) if item else ValueNode(None) for item in proto.input]
        read = {item: _lookup(scope, item, place) for item in _captured(proto)}
        attributes, pure = [], domain in _STANDARD and proto.op_type not in RANDOM
        for attribute in proto.attribute:
            if attribute.graphs:
                raise ModelError(f"{place} has a list of graphs, which anfopt does not read")
            if attribute.HasField("g"):
                inner = {k: v if weight_of(v) else Parameter(k, UNKNOWN) for k, v in read.items()}
                body = self.graph(attribute.g, inner)
                pure &= all(getattr(node.callee, "is_pure", True) for node in body.cnodes())
                attributes.append(Attribute(attribute.name, "graph", len(args)))
                args.append(ValueNode(body))
            else:
                self.store.inline(attribute)
                attributes.append(attribute_of(attribute))
        if proto.op_type == "Dropout" and any(proto.input[2:]):
            pure = False
        args += [value for value in read.values() if not weight_of(value)]
        items = tuple(declared.get(item, UNKNOWN) if item else ABSENT for item in proto.output)
        result = items[0] if len(items) == 1 else AbstractTuple(items)
        version = self.opsets[domain]
        op = OnnxOp(domain, proto.op_type, version, tuple(attributes), result, pure, proto.overload)
        made = CNode(op, args, origins=(name,))
        for index, item in enumerate(proto.output):
            scope[item] = made if len(items) == 1 else CNode(TupleGetItem(index), [made], name=item)

    def literal(self, proto: onnx.NodeProto) -> AnfNode | None:
        if len(proto.attribute) != 1 or len(proto.output) != 1:
            raise ModelError(f"Constant node {proto.name!r} needs one value and one output")
        attribute, name = proto.attribute[0], proto.output[0]
        if attribute.name in _LITERALS:
            value = onnx.helper.get_attribute_value(attribute)
            return Parameter.weight(name, torch.tensor(value, dtype=_LITERALS[attribute.name]))
        return self.constant(attribute.t, name) if attribute.name == "value" else None

    def constant(self, tensor: onnx.TensorProto, name: str) -> AnfNode:
        result = abstract_of(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        if tensor.data_type == onnx.TensorProto.STRING:
            value = Attribute("tensor", "string", packed(tensor))
            return CNode(OnnxOp(OWN, "Literal", 1, (value,), result, False), [], name=name)
        weight = stored_weight(tensor, self.store)
        if tensor.data_type in DTYPES:
            return Parameter.weight(name, weight)
        op = OnnxOp(OWN, "Packed", 1, (), result, is_pure=False)
        return CNode(op, [Parameter.weight(name, weight)], name=name)

    def sparse(self, tensor: onnx.SparseTensorProto, name: str) -> AnfNode:
        self.store.inline(tensor)
        kind = onnx.helper.make_tensor_type_proto(tensor.values.data_type, tensor.dims)
        value = Attribute("sparse", "string", packed(tensor))
        return CNode(OnnxOp(OWN, "Literal", 1, (value,), abstract_of(kind), False), [], name=name)


def stored_weight(tensor: onnx.TensorProto, store: Store) -> Weight:
    """A tensor, read when first used. One of a type that torch lacks comes as its bytes."""
    load = store.bytes_of(tensor)
    abstract = AbstractTensor(torch.uint8, (byte_count(tensor),))
    if tensor.data_type in DTYPES:
        abstract = attrs.evolve(abstract, dtype=DTYPES[tensor.data_type], shape=tuple(tensor.dims))
    return Weight(abstract, functools.cache(lambda: from_bytes(load(), abstract)))


def _lookup(scope: Mapping[str, AnfNode], name: str, reader: str) -> AnfNode:
    if name not in scope:
        raise ModelError(f"{reader} reads {name!r}, which nothing defines")
    return scope[name]


def _captured(node: onnx.NodeProto) -> list[str]:
    """The names that the subgraphs of a node read from outside."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return list(dict.fromkeys(name for graph in graphs for name in _free(graph)))


def _free(graph: onnx.GraphProto) -> Iterator[str]:
    own = {"", *(info.name for info in graph.input), *(t.name for t in graph.initializer)}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in (*node.input, *_captured(node))]
    return (name for name in (*read, *(info.name for info in graph.output)) if name not in own)


def _ordered(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes, producers first. ONNX Runtime accepts any order, so such files exist."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise ModelError(f"two nodes define {name!r}")
    needs = {
        index: [makers[name] for name in (*node.input, *_captured(node)) if name in makers]
        for index, node in enumerate(nodes)
    }
    if all(maker < index for index, found in needs.items() for maker in found):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise ModelError(f"node {node.name or node.output[0]!r} depends on itself") from error


def declare_types(model: onnx.ModelProto) -> None:
    """Add the types that ONNX infers, for the functions and subgraphs that need a whole model."""
    if not model.functions and not any(
        a.HasField("g") for n in model.graph.node for a in n.attribute
    ):
        return
    light = without(model, "graph")
    light.graph.CopyFrom(without(model.graph, "initializer"))
    inputs = {info.name for info in model.graph.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= 64 and not tensor.external_data:
            light.graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(info)
    try:
        inferred = onnx.shape_inference.infer_shapes(light).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    for field in ("node", "value_info"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(inferred, field))
