"""Graph to text."""

from __future__ import annotations

import json
import re
from typing import Any

import attrs
import torch

from .abstract import Abstract, AbstractTensor, AbstractTuple
from .errors import IRError
from .node import AnfNode, CNode, FuncGraph, Parameter, ValueNode
from .record import Record
from .syntax import BARE_NAME, VERSION, dtype_name, weight_key
from .weight import Weight

_is_bare = re.compile(BARE_NAME).fullmatch


def to_text(graph: FuncGraph) -> str:
    """The text form of `graph` and its callees, which `parse` reads back exactly."""
    lines = [f"anf {VERSION}", ""]
    labels: dict[AnfNode | FuncGraph, str] = {}
    first: dict[Weight | None, str] = {}
    for node, (label, _) in _weight_labels(graph).items():
        labels[node] = label
        holder = first.setdefault(node.default, label)
        what = f": {type_text(node.abstract)}" if holder == label else f" = {holder}"
        lines.append(f"weight {label}{what}")
    if labels:
        lines.append("")
    names = _Labels("$")
    for each in graph.graphs():
        labels[each] = names.new(each.name)[0]
        lines += _graph_lines(each, labels)
    return "\n".join(lines)


def weight_names(graph: FuncGraph) -> dict[str, Weight]:
    """Each weight once, under the key by which `parse` looks it up for the text of `graph`."""
    keys: dict[Weight, str] = {}
    for node, (_, key) in _weight_labels(graph).items():
        if node.default is not None:
            keys.setdefault(node.default, key)
    return {key: weight for weight, key in keys.items()}


def type_text(abstract: Abstract) -> str:
    if isinstance(abstract, AbstractTuple):
        return _tuple_text([type_text(item) for item in abstract.items])
    return value_text(abstract)


def value_text(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if isinstance(value, tuple):
        return _tuple_text([value_text(item) for item in value])
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, AbstractTensor):
        dims = ["*"] if value.shape is None else map(_dim_text, value.shape)
        return f"{dtype_name(value.dtype)}[{', '.join(dims)}]"
    if isinstance(value, Record):
        return _record_text(value)
    raise IRError(f"the text form cannot hold a value of type {type(value).__name__}")


def _dim_text(dim: int | str | None) -> str:
    return "?" if dim is None else value_text(dim)


def _tuple_text(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _record_text(record: Record) -> str:
    cls: Any = type(record)
    if Record.registry.get(cls.__name__) is not type(record):
        raise IRError(f"two classes are named {cls.__name__}; the text form needs unique names")
    shown = []
    for field in attrs.fields(cls):
        value = getattr(record, field.name)
        text = value_text(value)
        if field.init and (value != field.default or text != value_text(field.default)):
            shown.append(f"{field.alias}={text}")
    return type(record).__name__ + (f"{{{', '.join(shown)}}}" if shown else "")


class _Labels:
    """Makes unique labels of names that may repeat: `%x`, `%x~2`, `%"any text"`."""

    def __init__(self, sigil: str) -> None:
        self.sigil = sigil
        self.counts: dict[str, int] = {}
        self.keys: set[str] = set()

    def new(self, name: str) -> tuple[str, str]:
        """A label, and the key that goes with it."""
        count = self.counts.get(name, 0) + 1
        while (key := weight_key(name, count)) in self.keys:
            count += 1
        self.counts[name] = count
        self.keys.add(key)
        return self.sigil + weight_key(name if _is_bare(name) else value_text(name), count), key


def _weight_labels(root: FuncGraph) -> dict[Parameter, tuple[str, str]]:
    names = _Labels("@")
    found: dict[Parameter, tuple[str, str]] = {}
    for graph in root.graphs():
        for node in (*graph.cnodes(), graph.return_node):
            for arg in node.args:
                if isinstance(arg, Parameter) and arg.default is not None and arg not in found:
                    found[arg] = names.new(arg.name)
    return found


def _graph_lines(graph: FuncGraph, shared: dict[AnfNode | FuncGraph, str]) -> list[str]:
    names = _Labels("%")
    local: dict[AnfNode, str] = {}

    def define(node: AnfNode) -> str:
        local[node] = names.new(node.name)[0]
        return local[node]

    def operand(node: AnfNode) -> str:
        if isinstance(node, ValueNode):
            value = node.value
            return shared[value] if isinstance(value, FuncGraph) else value_text(value)
        label = local.get(node) or shared.get(node)
        if label is None:
            raise IRError(f"graph {graph.name!r} reads {node.name!r}, not one of its parameters")
        return label

    def call(node: CNode) -> str:
        text = f"{operand(node.inputs[0])}({', '.join(map(operand, node.args))})"
        text += f" : {type_text(node.abstract)}"
        if node.origins != (node.name,):
            text += f" from ({', '.join(map(value_text, node.origins))})"
        if node.device is not None:
            text += f" on {value_text(node.device)}"
        return f"{text} split" if node.is_split else text

    parameters = ", ".join(f"{define(p)}: {type_text(p.abstract)}" for p in graph.parameters)
    lines = [f"graph {shared[graph]}({parameters}) {{"]
    if graph.attrs:
        try:
            lines.append(f"  attrs {json.dumps(graph.attrs)}")
        except (TypeError, ValueError) as error:
            raise IRError(f"the attrs of graph {graph.name!r} are not JSON: {error}") from error
    lines += [f"  {define(node)} = {call(node)}" for node in graph.cnodes()]
    return [*lines, f"  return {operand(graph.output)}", "}", ""]
