"""How a model is called: the nesting of its inputs and outputs, and the sizes that it accepts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from ..errors import InputError, ModelError
from ..ir import AbstractScalar, AbstractTensor, AbstractTuple, Dim, FuncGraph, Parameter, Size
from ..ir.symbolic import is_computable, solve, symbols_in, value_of
from . import structure
from .structure import Tree

VERSION = 1

FOR_FILES = (
    "anfopt.run(model, source, sink) reads an array by windows, so it need not fit in memory"
)


@attrs.frozen
class Signature:
    """The call structure of a root graph. All but `parameters` is `graph.attrs["signature"]`.

    `inputs` nests (args, kwargs), and `arg_names` name the items of both. `constants` are the
    inputs that were fixed at export. `ranges` bound symbolic extents, `hints` are their values at
    export, and `guards` are further conditions, such as "x.shape[2] % 4 == 0". `names` are those of
    the flat outputs, where the source gives them names. `declared` are the expressions that an ONNX
    file's axis names give for symbols. They need not hold.
    """

    parameters: tuple[Parameter, ...]
    inputs: dict[str, Any]
    outputs: Tree
    arg_names: list[str] = attrs.Factory(list)
    constants: dict[str, Any] = attrs.Factory(dict)
    ranges: dict[str, list[int | None]] = attrs.Factory(dict)
    hints: dict[str, int] = attrs.Factory(dict)
    guards: list[str] = attrs.Factory(list)
    names: list[str] = attrs.Factory(list)
    declared: dict[str, str] = attrs.Factory(dict)

    @classmethod
    def of(cls, graph: FuncGraph) -> Signature:
        stored, result = graph.attrs.get("signature"), graph.output.abstract
        count = len(result.items) if isinstance(result, AbstractTuple) else 1
        if stored is None:
            outputs = structure.tuple_of([None] * count)
            return cls(
                graph.parameters,
                structure.call_of(len(graph.parameters)),
                outputs if isinstance(result, AbstractTuple) else None,
                [parameter.name for parameter in graph.parameters],
            )
        try:
            fields = dict(stored)
            if (version := fields.pop("version")) != VERSION:
                raise ModelError(f"the signature has version {version}; anfopt reads {VERSION}")
            self = cls(graph.parameters, **fields)
            if not all(is_computable(text, symbols_in(text)) for text in self.declared.values()):
                raise ValueError("a declared size is not arithmetic")
            counts = len(structure.paths(self.inputs)), len(structure.paths(self.outputs))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise ModelError(f"the signature of {graph.name!r} is malformed: {error}") from error
        if counts != (len(graph.parameters), count):
            raise ModelError(f"the signature of {graph.name!r} does not fit its graph")
        names = self.extents if self.guards else {}
        symbols = {s for dim in names.values() if isinstance(dim, str) for s in symbols_in(dim)}
        for guard in self.guards:
            if not isinstance(guard, str) or not is_computable(guard, names.keys() | symbols):
                raise ModelError(f"anfopt cannot check the guard {str(guard)[:200]!r}")
        return self

    def to_json(self) -> dict[str, Any]:
        fields = attrs.asdict(self, recurse=False)
        del fields["parameters"]
        kept = {key: value for key, value in fields.items() if value or key == "outputs"}
        return {"version": VERSION, **kept}

    @property
    def extents(self) -> dict[str, Dim]:
        """Each extent of each input, by its name in guards."""
        return {
            f"{parameter.name}.shape[{axis}]": dim
            for parameter in self.parameters
            for axis, dim in enumerate(_dims(parameter) or ())
        }

    @property
    def output_names(self) -> list[str]:
        """A name for each flat output: its keys where it has some, else "output", "output_0"..."""
        return self.names or [
            "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
            for path in structure.paths(self.outputs)
        ]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """The flat inputs of a call, checked. As in Python, arguments go by position or name."""
        positional, keyword = self.inputs["children"]
        trees = [*positional["children"], *keyword["children"]]
        count = len(positional["children"])
        names = self.arg_names[:count]
        names += [f"args[{i}]" for i in range(len(names), count)]
        names += structure.keys_of(keyword) or []
        takes = f"the model takes ({', '.join(names)})"
        # The order of keywords at export need not be that of the source's parameters.
        if len(args) > count + (len(names) == count + 1):
            by_name = f", the last {len(names) - count} by name" if len(names) > count else ""
            raise InputError(f"{takes}{by_name}, but got {len(args)} positional inputs")
        given = dict(zip(names, args, strict=False))
        for name, value in (kwargs or {}).items():
            if name in given or name not in names:
                problem = "was given twice" if name in given else "is unknown"
                raise InputError(f"input {name!r} {problem}: {takes}")
            given[name] = value
        flat = []
        for name, tree in zip(names, trees, strict=True):
            if name not in given:
                raise InputError(f"input {name!r} is missing: {takes}")
            flat += structure.flatten(tree, given[name], f"input {name}")
        self.check(flat)
        return flat

    def check(self, flat: Sequence[Any]) -> None:
        """Raise InputError unless the graph can take these flat inputs."""
        if len(flat) != len(self.parameters):
            raise InputError(f"the model takes {len(self.parameters)} inputs, not {len(flat)}")
        shapes: dict[str, Sequence[int]] = {}
        for parameter, value in zip(self.parameters, flat, strict=True):
            name, abstract = parameter.name, parameter.abstract
            if isinstance(abstract, AbstractTensor):
                if not isinstance(value, torch.Tensor):
                    hint = f": {FOR_FILES}" if hasattr(value, "__array__") else ""
                    kind = type(value).__name__
                    raise InputError(f"input {name!r} must be a tensor, not {kind}{hint}")
                if value.dtype != abstract.dtype:
                    raise InputError(f"input {name!r} must be {abstract.dtype}, not {value.dtype}")
                shapes[name] = value.shape
            elif name in self.constants:
                fixed = self.constants[name]
                if not isinstance(value, int | float | str | None) or (
                    value != fixed and repr(value) != repr(fixed)
                ):
                    raise InputError(f"input {name!r} was fixed to {fixed!r} at export")
            elif _dims(parameter):
                if not isinstance(value, int):
                    raise InputError(f"input {name!r} must be an int, not {type(value).__name__}")
                shapes[name] = (value,)
        self.bind(shapes)

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The symbols and extents that these input shapes decide, also of inputs tied to them.

        Raises InputError for a shape that is not allowed.
        """
        known: dict[str, int] = {}
        extents: list[tuple[str, int, Size, int]] = []
        for parameter in self.parameters:
            name, dims = parameter.name, _dims(parameter)
            if name not in shapes or dims is None:
                continue
            sizes = shapes[name]
            pairs = list(zip(dims, sizes, strict=False))
            if len(dims) != len(sizes) or any(isinstance(d, int) and d != n for d, n in pairs):
                raise InputError(
                    f"input {name!r} must have shape {_text(dims)}, not {_text(sizes)}"
                )
            for axis, (dim, size) in enumerate(pairs):
                known[f"{name}.shape[{axis}]"] = size
                if isinstance(dim, str):
                    extents.append((name, axis, dim, size))
        for _, _, dim, size in sorted(extents, key=lambda extent: len(extent[2])):
            solve(dim, size, known)
        for extent, tied in self.extents.items():
            decided = value_of(tied, known) if isinstance(tied, str) else tied
            if isinstance(decided, int):
                known.setdefault(extent, decided)
        for name, axis, dim, size in extents:
            place = f"axis {axis} of input {name!r} is {size}"
            if (wanted := value_of(dim, known)) not in (None, size):
                raise InputError(f"{place}, but the model needs {dim} there, such as {wanted}")
            for text, sign, limit in self.limits(dim):
                value = value_of(text, known)
                if value is not None and (value < limit if sign == ">=" else value > limit):
                    subject = "it" if text == dim else f"{text} in {dim}"
                    side = "least" if sign == ">=" else "most"
                    raise InputError(f"{place}, but {subject} must be at {side} {limit}")
        for guard in self.guards:
            if not value_of(guard, known) and is_computable(guard, known):
                given = ", ".join(f"{name}={_text(sizes)}" for name, sizes in shapes.items())
                raise InputError(f"the model was exported for {guard}, which rules out {given}")
        return known

    def limits(self, dim: str) -> Iterator[tuple[str, str, int]]:
        """What the ranges require of an extent and of its symbols, such as ("s0", "<=", 64)."""
        for text in dict.fromkeys((dim, *symbols_in(dim))):
            low, high = self.ranges.get(text, (None, None))
            if low is not None and low > 2:  # torch writes 2 for no bound, and does not enforce it
                yield text, ">=", low
            if high is not None:
                yield text, "<=", high

    def presumed(self, known: Mapping[str, int]) -> dict[str, int]:
        """`known`, and the other symbols that `declared` suggests, unless `known` disproves it."""
        sizes, disproved = dict(known), set()
        for symbol, text in sorted(self.declared.items(), key=lambda item: len(item[1])):
            if symbol in sizes:
                solve(text, sizes[symbol], sizes)
                if value_of(text, sizes) not in (None, sizes[symbol]):
                    disproved.add(text)
        doubted = {symbol for text in disproved for symbol in symbols_in(text)}
        sizes = {symbol: n for symbol, n in sizes.items() if n > 0 and symbol not in doubted}
        for symbol, text in self.declared.items():
            if isinstance(size := value_of(text, sizes), int) and size > 0:
                sizes.setdefault(symbol, size)
        return sizes | dict(known)

    def unflatten_outputs(self, flat: Sequence[Any]) -> Any:
        return structure.unflatten(self.outputs, iter(flat))


def _dims(parameter: Parameter) -> tuple[Dim, ...] | None:
    """The shape of a tensor input. A symbolic integer counts as one extent."""
    abstract = parameter.abstract
    if isinstance(abstract, AbstractScalar) and abstract.symbol:
        return (Size(abstract.symbol),)
    return abstract.shape if isinstance(abstract, AbstractTensor) else None


def _text(dims: Sequence[Dim]) -> str:
    return f"({', '.join('?' if dim is None else str(dim) for dim in dims)})"


def shape_flags(graph: FuncGraph, flag: str = "--shape") -> str:
    """The flag for each dynamic input, with a ? for each size to fill in."""
    flags = []
    for parameter in graph.parameters:
        if isinstance(tensor := parameter.abstract, AbstractTensor) and not tensor.is_static:
            sizes = [str(n) if isinstance(n, int) else "?" for n in tensor.shape or [None]]
            flags.append(f"{flag} {parameter.name}={'x'.join(sizes)}")
    return " ".join(flags)


def example_shapes(signature: Signature) -> dict[str, list[int]]:
    """Small legal shapes, different for each symbol where that is allowed; else those at export."""
    dims = {p.name: shape for p in signature.parameters if (shape := _dims(p)) is not None}
    texts = [dim for dim in itertools.chain(*dims.values()) if isinstance(dim, str)]
    found = dict.fromkeys(s for t in (*texts, *signature.declared.values()) for s in symbols_in(t))
    symbols = [symbol for symbol in found if symbol not in signature.declared]

    def near(symbol: str, size: int) -> int:
        low, high = signature.ranges.get(symbol, (None, None))
        return max(low or 1, min(size, high or size, signature.hints.get(symbol, size)))

    choices = [{s: near(s, 64 + 32 * (i % 3)) for i, s in enumerate(symbols)}]
    choices += [{s: near(s, size) for s in symbols} for size in (64, 256)]
    choices += [{s: signature.hints.get(s) or near(s, 64) for s in symbols}]
    for known in map(signature.presumed, choices):
        shapes = {
            name: [n if isinstance(n, int) else value_of(n or "64", known) or 64 for n in shape]
            for name, shape in dims.items()
        }
        try:
            signature.bind(shapes)
        except InputError:
            continue
        return shapes
    raise InputError("found no input sizes that the model accepts; give them with --shape")


def example_inputs(graph: FuncGraph, seed: int = 0) -> list[Any]:
    """Flat inputs that suit the graph: noise on a slope, which shows per-tile statistics."""
    signature = Signature.of(graph)
    shapes = example_shapes(signature)
    generator = torch.Generator().manual_seed(seed)
    flat: list[Any] = []
    for parameter in graph.parameters:
        name, abstract = parameter.name, parameter.abstract
        if isinstance(abstract, AbstractTensor):
            if name not in shapes:
                raise InputError(f"the rank of input {name!r} is unknown; give it with --shape")
            value = _noise(shapes[name], abstract.dtype, generator)
            flat.append(_as_setting(name, value, shapes) if value.dim() < 2 else value)
        elif name in signature.constants or not isinstance(abstract, AbstractScalar):
            flat.append(signature.constants.get(name))
        else:
            ones = {"bool": True, "int": 1, "float": 1.0}
            flat.append(shapes[name][0] if name in shapes else ones[abstract.kind])
    return flat


def _as_setting(name: str, value: torch.Tensor, shapes: Mapping[str, list[int]]) -> torch.Tensor:
    """A few floats are often scales or speeds, and a "length" is that of a batch of sequences."""
    if value.dtype in (torch.float32, torch.float64) and value.numel() <= 4:
        return value.sigmoid() + 0.5
    rows = [shape[1] for shape in shapes.values() if len(shape) == 2]
    if value.dtype in (torch.int32, torch.int64) and rows and "len" in name.lower():
        return min(rows) - value
    return value


def _noise(shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if not (dtype.is_floating_point or dtype.is_complex):
        # Other integers are often indices or masks, for which only 0 and 1 are sure to be legal.
        high = 256 if dtype == torch.uint8 else 2
        return torch.randint(high, shape, generator=generator, dtype=dtype)
    x = torch.randn(
        shape, generator=generator, dtype=dtype if dtype.itemsize > 4 else torch.float32
    )
    for axis, size in enumerate(shape):
        if size > 4:
            x += torch.linspace(-1, 1, size).reshape(-1, *[1] * (len(shape) - axis - 1))
    return x.to(dtype)
