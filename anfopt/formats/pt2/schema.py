"""The vocabulary of a serialized program: its enums, operator names, nodes and pytrees."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from ...errors import ModelError
from ...signature.structure import NAMEDTUPLE, Tree, tuple_of

Json: TypeAlias = dict[str, Any]

SCHEMA_VERSION = {"major": 8, "minor": 14}
CPU = {"type": "cpu", "index": None}
STRIDED = 7
POSITIONAL, KEYWORD = 1, 2

_NUMBERED = {
    1: "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 "
    "bool bfloat16",
    28: "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
    "uint32 uint64",
}
DTYPES: dict[int, torch.dtype] = {
    code: getattr(torch, name)
    for first, names in _NUMBERED.items()
    for code, name in enumerate(names.split(), first)
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
ENUMS = {
    "layout": "? sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn strided".split(),  # noqa: SIM905
    "memory_format": "? contiguous_format channels_last channels_last_3d preserve_format".split(),  # noqa: SIM905
}

_PREFIXES = {"operator": "_operator", "math": "math", "torch": "torch"}


class Program(NamedTuple):
    """A serialized program, and its parameters, buffers and constants by name."""

    model: Json
    tensors: dict[str, torch.Tensor]

    @property
    def graph(self) -> Json:
        graph: Json = self.model["graph_module"]["graph"]
        return graph

    @property
    def specs(self) -> Json:
        specs: Json = self.model["graph_module"]["signature"]
        return specs


def variant(union: Json) -> tuple[str, Any]:
    """The tag and the value of a union."""
    ((tag, value),) = union.items()
    return tag, value


def operator_of(target: str) -> tuple[str, str]:
    """The domain and name of a node's target."""
    if target.startswith("torch.ops."):
        domain, _, name = target.removeprefix("torch.ops.").partition(".")
        return domain, name
    prefix, _, name = target.partition(".")
    for domain, known in _PREFIXES.items():
        if prefix == known:
            return domain, name
    raise ModelError(f"a model may not call {target}: it is not a tensor operator")


def target_of(domain: str, name: str) -> str:
    return f"{_PREFIXES.get(domain, f'torch.ops.{domain}')}.{name}"


def objects(data: Any) -> Iterator[Json]:
    """Every JSON object in `data`, outer ones first."""
    stack = [data]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            yield item
            stack.extend(item.values())
        elif isinstance(item, list):
            stack.extend(item)


def subgraphs(node: Json) -> list[Json]:
    return [i["arg"]["as_graph"]["graph"] for i in node["inputs"] if "as_graph" in i["arg"]]


def graphs(root: Json) -> list[Json]:
    """A graph and all those nested in it."""
    found = [root]
    for graph in found:
        found.extend(inner for node in graph["nodes"] for inner in subgraphs(node))
    return found


def value_name(argument: Json) -> str:
    """The name of a tensor or a symbolic number; empty for a constant."""
    value = variant(argument)[1]
    return str(value.get("name") or value.get("as_name", "")) if isinstance(value, dict) else ""


def tensor_names(data: Any) -> list[str]:
    """The tensors that an argument, or a list of arguments, names."""
    if isinstance(data, list):
        return [name for item in data for name in tensor_names(item)]
    if "name" in data:
        return [data["name"]]
    tag, value = variant(data)
    return tensor_names(value) if "tensor" in tag else []


def read_tree(text: str, fields: Json) -> Tree:
    """The tree of a serialized pytree spec. `fields` describes the named tuples."""

    def convert(spec: Json) -> Tree:
        if spec["type"] is None:
            return None
        children = [convert(child) for child in spec["children_spec"]]
        tree = {"type": spec["type"], "context": spec["context"], "children": children}
        if spec["type"] == NAMEDTUPLE and spec["context"] in fields:
            tree["fields"] = fields[spec["context"]]["field_names"]
        return tree

    return convert(json.loads(text)[1])


def write_tree(root: Tree, fields: Json) -> str:
    """The serialized spec of a tree. Its named tuples are added to `fields`."""

    def convert(tree: Tree) -> Json:
        if tree is None:
            return {"type": None, "context": None, "children_spec": []}
        if tree.get("unnamed"):
            if tree["type"] != NAMEDTUPLE:
                raise ModelError(
                    f"{tree['type']} cannot be saved: register it as a pytree node with a "
                    "serialized_type_name"
                )
            tree = tuple_of(tree["children"])
        if "fields" in tree:
            fields[tree["context"]] = {"field_names": tree["fields"]}
        children = [convert(child) for child in tree["children"]]
        return {"type": tree["type"], "context": tree["context"], "children_spec": children}

    return json.dumps([1, convert(root)])
