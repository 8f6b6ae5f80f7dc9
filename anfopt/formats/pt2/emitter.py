"""Writes the nodes and value tables of one serialized graph."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

from ...errors import ModelError
from ...ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    Dim,
    Parameter,
    Weight,
    as_tensor,
)
from ...ir.symbolic import symbols_in, value_of
from ...ops.foreign import Literal, resolve
from .archive import tensor_meta
from .expressions import to_sympy
from .schema import CPU, DTYPE_CODES, ENUMS, KEYWORD, POSITIONAL, Json, target_of, variant
from .tracing import STAND_INS, Recipe

_TORCH_SYMBOL = re.compile(r"(s|u|zf|zuf)\d+")
_STAND_IN = 2


@attrs.frozen
class Ref:
    """A tensor or symbolic number of a serialized graph."""

    name: str
    abstract: Abstract

    @property
    def tensor(self) -> AbstractTensor:
        return as_tensor(self.abstract)


@attrs.frozen
class Subgraph:
    name: str
    graph: Json


class ProgramNames:
    """The names of values and symbols, which all graphs of a program share."""

    def __init__(self, reserved: Iterable[str], hints: Mapping[str, int]) -> None:
        self._reserved = set(reserved)
        self._serials = itertools.count(1)
        self._hints = dict(hints)
        self._sizes: dict[str, Json] = {}
        self.symbols: dict[str, str] = {}

    def fresh(self, stem: str) -> str:
        while (name := f"{stem.strip('_')}_v{next(self._serials)}") in self._reserved:
            pass
        return name

    def _symbol(self, name: str) -> str:
        if name not in self.symbols:
            own = _TORCH_SYMBOL.fullmatch(name)
            self.symbols[name] = name if own else f"s{10_000 + len(self.symbols)}"
        return self.symbols[name]

    def known(self, dim: Dim) -> int | str:
        """The extent, or a new symbol where nothing is known of it."""
        if dim is None:
            return self.fresh("unknown")
        return (
            dim if isinstance(dim, int) or symbols_in(dim) != [dim] else re.sub(r"\W|^\d", "_", dim)
        )

    def size(self, dim: int | str, kind: str = "int") -> Json:
        if isinstance(dim, int):
            return {"as_int": dim}
        if dim not in self._sizes:
            for symbol in symbols_in(dim):
                if not re.fullmatch(r"(u|zuf)\d+", symbol):
                    self._hints.setdefault(symbol, STAND_INS[0])
            hint = value_of(dim, self._hints) if kind == "int" else None
            self._sizes[dim] = {
                "as_expr": {
                    "expr_str": to_sympy(dim, self._symbol),
                    "hint": None if hint is None else {"as_int": hint},
                }
            }
        return self._sizes[dim]


class Emitter:
    """One graph. It shares `names` and `recipes` with the others of its program.

    A `lean` program is written to take the least memory in stock torch.
    """

    def __init__(
        self, names: ProgramNames, recipes: dict[object, Recipe], lean: bool = False
    ) -> None:
        self.names, self.recipes, self.lean = names, recipes, lean
        self.weights: dict[Weight, Ref] = {}
        tables = (f"{kind}_values" for kind in ("tensor", "sym_int", "sym_bool", "sym_float"))
        self.graph: Json = {"inputs": [], "outputs": [], "nodes": [], **{t: {} for t in tables}}
        self._metas: dict[Abstract, Json] = {}
        self._stands_in = False

    def nested(
        self, inputs: Iterable[Abstract], weights: Iterable[Weight], stand_ins: bool = False
    ) -> tuple[Emitter, list[Any]]:
        """The emitter of a subgraph that takes `inputs` and then `weights`, and those inputs.

        With `stand_ins`, its tables give a number for each dynamic size. Torch runs a graph without
        them, and takes many times longer to load symbols.
        """
        inner = Emitter(self.names, self.recipes, self.lean)
        inner._stands_in = stand_ins or self._stands_in
        values = [inner.placeholder(abstract) for abstract in inputs]
        inner.weights = {weight: inner.placeholder(weight.abstract) for weight in weights}
        return inner, values

    def weight(self, node: Parameter) -> Ref:
        assert node.default is not None
        return self.weights[node.default]

    def declare(self, abstract: Abstract, stem: str, name: str | None = None) -> Any:
        """A new value: a Ref, a tuple of values, or None."""
        if isinstance(abstract, AbstractTuple):
            return tuple(self.declare(item, stem) for item in abstract.items)
        if not isinstance(abstract, AbstractTensor | AbstractScalar):
            return None
        name = name or self.names.fresh(stem)
        if isinstance(abstract, AbstractScalar):
            symbol: int | str = abstract.symbol or self.names.fresh("unknown")
            if self._stands_in and abstract.kind == "int":
                symbol = _STAND_IN
            self.graph[f"sym_{abstract.kind}_values"][name] = self.names.size(symbol, abstract.kind)
        else:
            if abstract not in self._metas or None in abstract.dims:
                self._metas[abstract] = self._meta(abstract)
            self.graph["tensor_values"][name] = self._metas[abstract]
        return Ref(name, abstract)

    def _meta(self, tensor: AbstractTensor) -> Json:
        dims = [
            _STAND_IN if self._stands_in and not isinstance(dim, int) else self.names.known(dim)
            for dim in tensor.dims
        ]
        strides: list[int | str] = []
        for axis in range(len(dims)):
            count = math.prod(max(n, 1) for n in dims[axis + 1 :] if isinstance(n, int))
            symbolic = [f"({n})" for n in dims[axis + 1 :] if isinstance(n, str)]
            strides.append("*".join([str(count), *symbolic]) if symbolic else count)
        sizes = [[self.names.size(n) for n in numbers] for numbers in (dims, strides)]
        return tensor_meta(tensor.dtype, sizes[0], sizes[1], 0)

    def placeholder(self, abstract: Abstract, name: str | None = None) -> Any:
        value = self.declare(abstract, "arg", name)
        self.graph["inputs"].append(argument(value))
        return value

    def finish(self, output: Any) -> Json:
        single = not isinstance(output, tuple)
        self.graph["outputs"] = [argument(item) for item in ((output,) if single else output)]
        self.graph["is_single_tensor_return"] = single
        return self.graph

    def call(
        self,
        domain: str,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Abstract,
    ) -> Any:
        schema = (
            getattr(resolve(domain, name), "_schema", None) if domain != "higher_order" else None
        )
        formals = [formal.name for formal in schema.arguments] if schema else [""] * len(args)
        inputs = [(formal, arg, POSITIONAL) for formal, arg in zip(formals, args, strict=False)]
        inputs += [(key, arg, KEYWORD) for key, arg in kwargs.items()]
        value = self.declare(result, name.partition(".")[0])
        count = len(schema.returns) if schema else 1 + isinstance(value, tuple)
        outputs = value if count > 1 else (value,)[:count]
        self.graph["nodes"].append(
            {
                "target": target_of(domain, name),
                "inputs": [{"name": n, "arg": argument(a), "kind": kind} for n, a, kind in inputs],
                "outputs": [argument(output) for output in outputs],
                "metadata": {},
                "is_hop_single_tensor_return": count == 1 if domain == "higher_order" else None,
            }
        )
        return value

    def aten(self, name: str, x: Ref, sizes: Sequence[Dim], *args: Any, **kwargs: Any) -> Ref:
        """An ATen call whose result has these sizes and the dtype of its first argument."""
        result = AbstractTensor(x.tensor.dtype, tuple(sizes))
        made: Ref = self.call("aten", name, (x, *args), kwargs, result)
        return made

    def compact(self, x: Any, copy: bool = True) -> Any:
        """A tensor in contiguous memory; anything else as it is."""
        if not (isinstance(x, Ref) and isinstance(x.abstract, AbstractTensor)):
            return x
        name = "clone.default" if copy else "contiguous.default"
        layout = Literal("memory_format", "contiguous_format")
        return self.aten(name, x, x.tensor.dims, memory_format=layout)


def argument(value: Any) -> Json:
    """The serialized form of a value or a constant."""
    match value:
        case None:
            return {"as_none": True}
        case Ref(name, AbstractScalar(kind)):
            return {f"as_sym_{kind}": {"as_name": name}}
        case Ref(name):
            return {"as_tensor": {"name": name}}
        case bool() | int():
            return {f"as_{type(value).__name__}": value}
        case float():
            return {"as_float": _number(value)}
        case str():
            return {"as_string": value}
        case torch.dtype():
            return {"as_scalar_type": DTYPE_CODES[value]}
        case Subgraph(name, graph):
            return {"as_graph": {"name": name, "graph": graph}}
        case Literal("device"):
            return {"as_device": CPU}
        case Literal("operator", text):
            return {"as_operator": target_of(*text.split(".", 1))}
        case Literal("complex"):
            parts = {"real": value.value.real, "imag": value.value.imag}
            return {"as_complex": {key: _number(part) for key, part in parts.items()}}
        case Literal(kind, text):
            return {f"as_{kind}": ENUMS[kind].index(text)}
        case list() | tuple():
            return _list([argument(item) for item in value])
    raise ModelError(f"a .pt2 cannot hold the argument {value!r}")


def _number(value: float) -> float | str:
    return (
        value
        if math.isfinite(value)
        else {"inf": "Infinity", "-inf": "-Infinity"}.get(str(value), "NaN")
    )


def _list(items: list[Json]) -> Json:
    pairs = [variant(item) for item in items]
    tags = {tag for tag, _ in pairs} or {"as_int"}
    if tags == {"as_int", "as_float"}:
        return {"as_floats": [value for _, value in pairs]}
    if tags <= {"as_tensor", "as_none"} and "as_none" in tags:
        return {"as_optional_tensors": items}
    for kind in ("int", "float", "bool"):
        if tags == {f"as_{kind}", f"as_sym_{kind}"}:
            return {f"as_sym_{kind}s": [v if "sym" in tag else {tag: v} for tag, v in pairs]}
    if len(tags) > 1:
        raise ModelError("a .pt2 cannot hold a list of both tensors and numbers")
    nested = {
        "as_tensors": "as_nested_tensors",
        "as_ints": "as_int_lists",
        "as_floats": "as_float_lists",
    }
    (tag,) = tags
    return {nested.get(tag, f"{tag}s"): [value for _, value in pairs]}
