"""A serialized functional program as a graph of foreign operators."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from ...errors import ModelError
from ...ir import (
    Abstract,
    AbstractOpaque,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    Parameter,
    Shares,
    TupleGetItem,
    ValueNode,
)
from ...ir.symbolic import solve
from ...ops import Foreign, Permute, inline
from ...ops.foreign import SNAPSHOT, Literal, Operand
from .expressions import from_sympy, substituted
from .inplace import twin
from .schema import (
    DTYPES,
    ENUMS,
    KEYWORD,
    Json,
    Program,
    operator_of,
    tensor_names,
    value_name,
    variant,
)

NONE = AbstractOpaque("none")
_DEEPEST = 32


def snapshot(node: AnfNode, origins: tuple[str, ...] = ()) -> CNode:
    op = Foreign("aten", SNAPSHOT, (Operand(0),), (), node.abstract)
    return CNode(op, [node], origins=origins)


def with_effects(outputs: Sequence[AnfNode], effects: Sequence[AnfNode]) -> AnfNode:
    """The tuple of `outputs`, the first of which waits for `effects`."""
    if not effects:
        return CNode(MakeTuple(), outputs)
    if not outputs:
        return CNode(Depend(), [CNode(MakeTuple(), []), *effects])
    return CNode(MakeTuple(), [CNode(Depend(), [outputs[0], *effects]), *outputs[1:]])


def decode(program: Program) -> tuple[FuncGraph, dict[str, Any], dict[str, int]]:
    """The graph, the inputs that were fixed at export, and the symbols' values at export.

    The origin of each call is the path of its module, and its name tells that module's calls apart.
    """
    reader = _Reader(program.graph, 0)
    outputs = [variant(spec) for spec in program.specs["output_specs"]]
    writes = {
        spec[f"{tag.removesuffix('_mutation')}_name"]: spec["arg"]["name"]
        for tag, spec in outputs
        if tag.endswith("_mutation")
    }
    if any(tag.startswith(("loss", "gradient")) for tag, _ in outputs):
        raise ModelError("it is a training program; anfopt takes inference programs")
    parameters, constants = [], {}
    weights: dict[object, Parameter] = {}
    states: list[tuple[Parameter, AnfNode, str]] = []
    for item, given in zip(program.specs["input_specs"], program.graph["inputs"], strict=True):
        tag, spec = variant(item)
        if tag == "token":
            continue
        if tag == "constant_input":
            value = constants[spec["name"]] = reader.value(spec["value"])
            parameters.append(Parameter(spec["name"], ValueNode(value).abstract))
            continue
        if tag == "user_input":
            node = reader.parameter(given)
            parameters.append(node)
            name = key = node.name
        else:
            name, key = spec[f"{tag}_name"], spec["arg"]["name"]
            data = program.tensors[name]
            if AbstractTensor.of(data) != reader.abstract(given):
                raise ModelError(
                    f"the stored tensor {name!r} is not of the type that it is used as"
                )
            place = (data.data_ptr(), data.dtype, data.shape, data.stride())
            node = weights.setdefault(place, Parameter.weight(name, data))
            reader.values[key] = node = (
                Parameter.weight(name, data.clone()) if name in writes else node
            )
        if name in writes:
            reader.values[key] = snapshot(node)
            states.append((node, reader.values[key], writes[name]))
    reader.read_nodes()
    results = [reader.node(spec["arg"]) for tag, spec in outputs if tag == "user_output"]
    for target, old, new in states:
        op = Foreign("aten", "copy_.default", (Operand(0), Operand(1)), (), target.abstract)
        reader.effects.append(CNode(op, [CNode(Depend(), [target, old]), reader.values[new]]))
    graph = FuncGraph("main", parameters, with_effects(results, reader.effects))
    return graph, constants, reader.hints()


class _Reader:
    """Reads one graph."""

    def __init__(self, graph: Json, depth: int) -> None:
        if depth > _DEEPEST:
            raise ModelError(f"its graphs are nested more than {_DEEPEST} deep")
        self.graph, self.depth = graph, depth
        self.values: dict[str, AnfNode] = {}
        self.effects: list[AnfNode] = []
        self._view_of: dict[str, str] = {}

    def hints(self) -> dict[str, int]:
        sizes = [n for meta in self.graph["tensor_values"].values() for n in meta["sizes"]]
        known: dict[str, int] = {}
        for size in (*sizes, *self.graph["sym_int_values"].values()):
            if (
                "as_expr" in size
                and size["as_expr"].get("hint")
                and isinstance(d := _dim(size), str)
            ):
                solve(d, size["as_expr"]["hint"]["as_int"], known)
        return known

    def abstract(self, argument: Json) -> Abstract:
        tag, value = variant(argument)
        if tag == "as_tensor":
            meta = self.graph["tensor_values"][value["name"]]
            return AbstractTensor(DTYPES[meta["dtype"]], tuple(map(_dim, meta["sizes"])))
        if tag.endswith("s"):
            return AbstractTuple(tuple(self.abstract({tag[:-1]: item}) for item in value))
        if tag.startswith("as_sym_") and "as_name" in value:
            kind = tag.removeprefix("as_sym_")
            symbol = _dim(self.graph[f"sym_{kind}_values"][value["as_name"]])
            return AbstractScalar(kind, None if symbol is None else str(symbol))
        return ValueNode(self.value(argument)).abstract

    def parameter(self, argument: Json) -> Parameter:
        name = value_name(argument)
        node = Parameter(name or "constant", self.abstract(argument))
        self.values[node.name] = node
        return node

    def node(self, argument: Json) -> AnfNode:
        value = self.value(argument)
        return value if isinstance(value, AnfNode) else ValueNode(value)

    def value(self, argument: Json) -> Any:
        """An argument as it stands in a template, with nodes for what the graph computes."""
        tag, value = variant(argument)
        kind = tag.removeprefix("as_")
        match kind:
            case "none":
                return None
            case "tensor":
                return self.values[value["name"]]
            case "name":
                return self.values[value]
            case "int" | "float" | "bool" | "string":
                return {"int": int, "float": float, "bool": bool, "string": str}[kind](value)
            case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
                return self.value(value)
            case "scalar_type":
                return DTYPES[value]
            case "layout" | "memory_format":
                return Literal(kind, ENUMS[kind][value])
            case "device":
                return Literal(kind, "cpu")
            case "complex":
                return Literal(kind, str(complex(float(value["real"]), float(value["imag"]))))
            case "operator":
                return Literal(kind, ".".join(operator_of(value)))
            case "graph":
                return ValueNode(self._subgraph(value))
            case "nested_tensors" | "int_lists" | "float_lists":
                inner = "as_tensors" if kind == "nested_tensors" else f"as_{kind[:-6]}s"
                return [self.value({inner: item}) for item in value]
        if isinstance(value, list):
            return [self.value({tag[:-1]: item}) for item in value]
        raise ModelError(f"anfopt does not support arguments of the kind {kind!r}")

    def _subgraph(self, argument: Json) -> FuncGraph:
        graph = argument["graph"]
        reader = _Reader(graph, self.depth + 1)
        parameters = [reader.parameter(given) for given in graph["inputs"]]
        reader.read_nodes()
        results = [reader.node(output) for output in graph["outputs"]]
        if not graph.get("is_single_tensor_return"):
            return FuncGraph(argument["name"], parameters, with_effects(results, reader.effects))
        output = CNode(Depend(), [*results, *reader.effects]) if reader.effects else results[0]
        return FuncGraph(argument["name"], parameters, output)

    def read_nodes(self) -> None:
        for node in self.graph["nodes"]:
            self._read(node)

    def _read(self, node: Json) -> None:
        domain, name = operator_of(node["target"])
        inputs, outputs = node["inputs"], node["outputs"]
        single = len(outputs) == 1
        if domain == "higher_order" and single and "as_none" not in outputs[0]:
            single = node.get("is_hop_single_tensor_return") is not False
        if ordered := name == "with_effects":  # its token goes: effects keep the source's order
            domain, name = operator_of(inputs[1]["arg"]["as_operator"])
            inputs, outputs = inputs[2:], outputs[1:]
            single = len(outputs) == 1
        items = tuple(map(self.abstract, outputs))
        result = items[0] if single else AbstractTuple(items) if items else NONE
        args, kwargs = [], {}
        for item in inputs:
            if item["name"] and item.get("kind") == KEYWORD:
                kwargs[item["name"]] = self.value(item["arg"])
            else:
                args.append(self.value(item["arg"]))
        key, path = _scope(node["metadata"].get("nn_module_stack", ""))

        def call(name: str, result: Abstract) -> CNode:
            op, operands = Foreign.of(domain, name, args, kwargs, result, AnfNode)
            return CNode(op, operands, name=key, origins=(path,))

        made: AnfNode
        if name == "wrap_with_set_grad_enabled":
            operands = [a if isinstance(a, AnfNode) else ValueNode(a) for a in args[2:]]
            made = inline(args[1].value, operands)
        elif domain == "aten" and name.startswith("as_strided"):
            order = self._restride(name, inputs, args, kwargs)
            if "scatter" in name:
                back = Permute(tuple(map(order.index, range(len(order)))))
                made = CNode(back, [call(name, args[0].abstract)], name=key, origins=(path,))
            else:
                made = call(name, result)
        else:
            made = call(twin(domain, name), result)
            assert isinstance(made.callee, Foreign)
            if ordered or made.callee.has_effect:
                self.effects.append(made)
            is_view = made.callee.shares is not Shares.NONE
            if is_view and inputs and (source := tensor_names(inputs[0]["arg"])):
                self._view_of |= dict.fromkeys(tensor_names(outputs), source[0])
        self._bind(outputs[0] if single else outputs, made)

    def _bind(self, outputs: Any, node: AnfNode) -> None:
        if isinstance(outputs, dict):
            tag, value = variant(outputs)
            if not isinstance(value, list):
                self.values[value_name(outputs)] = node
                return
            outputs = [{tag[:-1]: item} for item in value]
        assert isinstance(node, CNode)
        for index, output in enumerate(outputs):
            self._bind(output, node.like(TupleGetItem(index), [node]))

    def _restride(self, name: str, inputs: list[Json], args: list[Any], kwargs: Json) -> list[int]:
        """Make a call of `as_strided` independent of the layout that its operand has at run time.

        The operand becomes the tensor that owns the memory, with its axes in the order that they
        had in memory. Returns that order.
        """
        metas, first = self.graph["tensor_values"], 2 if "scatter" in name else 1
        source = tensor_names(inputs[0]["arg"])[0]
        given = dict(zip(("size", "stride", "storage_offset"), args[first:], strict=False)) | kwargs
        offset: Any = given.get("storage_offset")
        offset = _dim(metas[source]["storage_offset"]) if offset is None else offset
        numbers = [offset, *given["size"], *given["stride"]]
        end = 0
        if all(isinstance(n, int) for n in numbers):
            end = offset + sum(
                (n - 1) * s for n, s in zip(given["size"], given["stride"], strict=True)
            )
        while True:
            meta = metas[source]
            sizes, strides = ([_hint(n) for n in meta[key]] for key in ("sizes", "strides"))
            order = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
            dense = all(
                sizes[axis] == 1 or strides[axis] == math.prod(sizes[a] for a in order[i + 1 :])
                for i, axis in enumerate(order)
            )
            if dense and not _hint(meta["storage_offset"]) and end < math.prod(sizes):
                break
            if source not in self._view_of or first == 2 or isinstance(offset, str):
                raise ModelError(f"as_strided reads memory around {source!r} that no tensor holds")
            source = self._view_of[source]
        kwargs.clear()
        args[0] = CNode(Permute(tuple(order)), [self.values[source]])
        args[first:] = given["size"], given["stride"], offset
        return order


def _dim(size: Json) -> int | str | None:
    tag, value = variant(size)
    if tag != "as_expr":
        return value if isinstance(value, int) else None
    try:
        return substituted(from_sympy(value["expr_str"]), {})
    except ModelError:  # only in a trusted file
        return None


def _hint(size: Json) -> int:
    tag, value = variant(size)
    return int(value if tag == "as_int" else (value.get("hint") or {"as_int": 2})["as_int"])


def _scope(stack: str) -> tuple[str, str]:
    """What tells apart the calls of the innermost module of a stack, and that module's path."""
    entries = [entry.split(",") for entry in stack.split(";") if entry.count(",") >= 2]
    path = re.sub(r"@\d+", "", entries[-1][1]) if entries else ""
    path = re.sub(r"^L\['self'\]\.?", "", path)
    return ";".join(entry[0] for entry in entries) or "root", path
