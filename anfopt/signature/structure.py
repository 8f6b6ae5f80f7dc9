"""The nesting of a call's inputs and outputs, as JSON.

A tree is None for a leaf, or {"type", "context", "children"} with the type names and contexts of
torch's pytrees. A named tuple adds its "fields". No module is ever imported to find a type.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch.utils import _pytree as pytree

from ..errors import InputError

Tree: TypeAlias = dict[str, Any] | None

TUPLE, DICT, NAMEDTUPLE = "builtins.tuple", "builtins.dict", "collections.namedtuple"
_SEQUENCES = {TUPLE: tuple, "builtins.list": list, "collections.deque": collections.deque}
_MAPPINGS = {
    DICT: dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": dict,
}
PLAIN_TYPES = frozenset({TUPLE, DICT, "builtins.list", "collections.OrderedDict"})


class Fields(collections.OrderedDict[Any, Any]):
    """Stands for a class that is not imported: items by name, by attribute or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


pytree.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda values, keys: Fields(zip(keys, values, strict=True)),
)


def tuple_of(children: Sequence[Tree]) -> dict[str, Any]:
    return {"type": TUPLE, "context": "null", "children": list(children)}


def call_of(count: int) -> dict[str, Any]:
    """The (args, kwargs) of a call with `count` positional leaves."""
    return tuple_of([tuple_of([None] * count), {"type": DICT, "context": "[]", "children": []}])


def keys_of(tree: Mapping[str, Any]) -> list[Any] | None:
    """The names of a node's children, if they have any."""
    if "fields" in tree:
        return list(tree["fields"])
    context = tree["context"]
    if tree["type"] in _SEQUENCES or tree["type"] == NAMEDTUPLE:
        return None
    keys = context.get("dict_context") if isinstance(context, dict) else _decoded(context)
    if isinstance(keys, list) and len(keys) == 2 and all(isinstance(k, list) for k in keys):
        keys = keys[0]  # a dataclass lists the fields that are set, then those that are None
    if not isinstance(keys, list) or len(keys) != len(tree["children"]):
        return None
    return [key.get("name") if isinstance(key, dict) else key for key in keys]


def _decoded(context: Any) -> Any:
    try:
        return json.loads(context)
    except (TypeError, ValueError):
        return context


def paths(tree: Tree) -> list[tuple[Any, ...]]:
    """For each leaf, the keys and positions that lead to it."""
    if tree is None:
        return [()]
    keys = keys_of(tree) or range(len(tree["children"]))
    pairs = zip(keys, tree["children"], strict=True)
    return [(key, *rest) for key, child in pairs for rest in paths(child)]


def type_name(cls: type) -> str:
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if known and known.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return known.serialized_type_name
    return f"{cls.__module__}.{cls.__qualname__}"


def _class_named(name: Any) -> Any:
    classes = (*pytree.SUPPORTED_SERIALIZED_TYPES, *pytree.SUPPORTED_NODES)
    return next((cls for cls in classes if type_name(cls) == name), None)


def flatten(tree: Tree, value: Any, place: str) -> list[Any]:
    """The leaves of `value`, which must be nested as `tree` is."""
    if tree is None:
        return [value]
    keys, children, kind = keys_of(tree), tree["children"], tree["type"]
    if keys is not None and isinstance(value, Mapping):
        if set(value) != set(keys):
            raise InputError(f"{place} must have the keys {keys}, not {list(value)}")
        items = [value[key] for key in keys]
    elif kind not in _MAPPINGS and isinstance(value, tuple | list | collections.deque):
        items = list(value)
    elif type(value) in pytree.SUPPORTED_NODES and type_name(type(value)) == kind:
        items = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0]
    else:
        raise InputError(f"{place} must be a {kind.split('.')[-1]}, not a {type(value).__name__}")
    if len(items) != len(children):
        raise InputError(f"{place} must have {len(children)} items, not {len(items)}")
    parts = zip(keys or range(len(items)), children, items, strict=True)
    return [
        leaf for key, child, item in parts for leaf in flatten(child, item, f"{place}[{key!r}]")
    ]


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    items = [unflatten(child, leaves) for child in tree["children"]]
    keys, kind = keys_of(tree), tree["type"]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](zip(keys or (), items, strict=True))
    if kind == NAMEDTUPLE:
        cls = _class_named(tree["context"])
        if cls is None and keys is not None:
            return collections.namedtuple("Fields", keys, rename=True)(*items)
        return cls(*items) if cls else tuple(items)
    if cls := _class_named(kind):
        known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
        decode = (known and known.from_dumpable_context) or _decoded
        return pytree.SUPPORTED_NODES[cls].unflatten_fn(items, decode(tree["context"]))
    return tuple(items) if keys is None else Fields(zip(keys, items, strict=True))
