"""Torch operators that anfopt does not model. They keep their source form."""

from __future__ import annotations

import functools
import importlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, IRError, Record, Shares
from .aten_local import lanes_of
from .base import Inputs, Need, Op, Piece, Refusal, require

_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    domain: {name: getattr(module, name) for name in names.split()}
    for domain, module, names in [
        ("operator", operator, "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv"),
        ("math", math, "trunc floor ceil"),
        ("torch", torch, "sym_not sym_int sym_float sym_ite sym_max sym_min sym_sqrt _sym_sqrt"),
    ]
}
_FUNCTIONS["operator"] |= {n: getattr(operator, n) for n in ("and_", "or_", "lshift", "rshift")}

# Each higher-order operator, and the module of torch._higher_order_ops that registers it.
_HIGHER_ORDER = {
    "associative_scan": "associative_scan",
    "auto_functionalized": "auto_functionalize",
    "auto_functionalized_v2": "auto_functionalize",
    "cond": "cond",
    "flex_attention": "flex_attention",
    "map_impl": "map",
    "out_dtype": "out_dtype",
    "scan": "scan",
    "while_loop": "while_loop",
    "wrap_with_autocast": "wrap",
    "wrap_with_set_grad_enabled": "wrap",
}

# Torch's own namespaces whose operators reach files, other processes or the interpreter.
_BARRED_DOMAINS = frozenset(
    """
    _c10d_functional _c10d_functional_autograd _dtensor _inductor_debug _inductor_test _test aoti
    c10d c10d_functional cuda debug_mode_ops debugprims export fsdp inductor prim profiler
    static_runtime streams symm_mem
    """.split()  # noqa: SIM905
)
_BARRED_ARGUMENTS = frozenset({"file", "filename", "file_name", "path"})

# Operators that may return an operand although their schema does not say so.
_HIDDEN_VIEWS = frozenset(
    """
    _reshape_alias _unsafe_view alpha_dropout atleast_1d atleast_2d atleast_3d broadcast_tensors
    cartesian_prod conj_physical dequantize dropout einsum feature_alpha_dropout feature_dropout
    lift meshgrid sum_to_size to_dense type_as unsafe_chunk unsafe_split unsafe_split_with_sizes
    """.split()  # noqa: SIM905
)
_STRIDED = ("as_strided", "_reshape_alias", "view_as_complex", "view.dtype", "view_copy.dtype")
_DENSE = (
    "view",
    "_unsafe_view",
    "native_group_norm",
    "_scaled_dot_product",
    "_weight_norm",
    "_native_multi_head",
    "_transformer_encoder",
    "mkldnn",
    "_cdist",
    "_pdist",
)
_CHECKS = ("_assert", "_functional_assert", "sym_constrain_range", "_print", "_linalg_check")

SNAPSHOT = "alias_copy.default"
"""The ATen copy that stays where it is: it parts a value from memory that someone may write."""


@attrs.frozen
class Operand(Record):
    """In an argument template, the place of the node's operand `index`."""

    index: int


@attrs.frozen
class Literal(Record):
    """A "device", "layout", "memory_format", "complex" or "operator" argument, by its text."""

    kind: str
    text: str

    @property
    def value(self) -> Any:
        if self.kind == "device":
            return torch.device(self.text)
        if self.kind == "complex":
            return complex(self.text)
        if self.kind == "operator":
            return resolve(*self.text.split(".", 1))
        value = vars(torch).get(self.text)
        if not isinstance(value, torch.layout | torch.memory_format):
            raise IRError(f"{self.text!r} is not a {self.kind}")
        return value


def mapped(template: Any, function: Callable[[Any], Any], sequence: type = tuple) -> Any:
    """A nest of tuples or lists, with `function` applied to all else in it."""
    if isinstance(template, tuple | list):
        return sequence(mapped(item, function, sequence) for item in template)
    return function(template)


@functools.cache
def resolve(domain: str, name: str) -> Any:
    """The operator of this name. Raises IRError if there is none that a model may call."""
    if name in _FUNCTIONS.get(domain, ()):
        return _FUNCTIONS[domain][name]
    if domain == "higher_order" and name in _HIGHER_ORDER:
        importlib.import_module(f"torch._higher_order_ops.{_HIGHER_ORDER[name]}")
        return getattr(torch.ops.higher_order, name)
    barred = IRError(f"a model may not call {domain}.{name}: it is not a tensor operator")
    if domain in (*_FUNCTIONS, "higher_order") or domain in _BARRED_DOMAINS:
        raise barred
    if domain == "quantized_decomposed":
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    packet, _, overload = name.partition(".")
    found: Any = torch.ops
    for attribute in (domain, packet, overload):
        found = getattr(found, attribute, None)
    if not isinstance(found, torch._ops.OpOverload):
        raise IRError(
            f"torch {torch.__version__} has no operator {domain}.{name}; "
            "if it is a custom operator, give the file that defines it with --plugin, or import it"
        )
    if any(a.name in _BARRED_ARGUMENTS and "str" in str(a.type) for a in found._schema.arguments):
        raise barred
    if getattr(found, "_defined_in_python", False):
        importlib.import_module("torch._dynamo")  # else its first call does, within the budget
    return found


@attrs.frozen
class Foreign(Op):
    """The torch operator `domain.name`, such as "aten" and "softmax.int", with a fixed `result`.

    `args` and `kwargs` are its arguments, with tuples for lists and an Operand for each value
    that the graph computes.
    """

    domain: str
    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Abstract

    @property
    def base_name(self) -> str:
        """The name without its overload."""
        return self.name.partition(".")[0]

    @property
    def type_name(self) -> str:
        return f"{self.domain}.{self.base_name}"

    @property
    def function(self) -> Any:
        return resolve(self.domain, self.name)

    @property
    def schema(self) -> Any:
        """Torch's schema; None for higher-order operators and arithmetic on sizes."""
        function = self.function
        return function._schema if isinstance(function, torch._ops.OpOverload) else None

    @property
    def shares(self) -> Shares:
        if self.domain != "aten":
            return Shares.NONE if self.domain in _FUNCTIONS else Shares.ANY
        is_view = self.base_name in _HIDDEN_VIEWS or any(r.alias_info for r in self.schema.returns)
        return Shares.ANY if is_view else Shares.NONE

    @property
    def has_effect(self) -> bool:
        """Whether it checks, prints or writes, and so must run even if its result is unused."""
        schema = self.schema
        return schema is not None and (
            schema.is_mutable or not schema.returns or self.name.startswith(_CHECKS)
        )

    @property
    def writes(self) -> bool:
        """Whether it changes an operand in place."""
        return self.schema is not None and bool(self.schema.is_mutable)

    @property
    def is_random(self) -> bool:
        return self.domain == "aten" and torch.Tag.nondeterministic_seeded in self.function.tags

    @property
    def is_pure(self) -> bool:
        """Whether the operands alone decide the result, so that it may be computed ahead."""
        if self.domain != "aten":
            return self.domain in _FUNCTIONS
        return not (self.is_random or self.has_effect or self.name == SNAPSHOT)

    @property
    def operand_layout(self) -> str:
        """What its tensor operands must be: "any", "contiguous", or a contiguous "copy"."""
        if self.domain == "aten" and self.name.startswith(_STRIDED):
            return "copy"
        if self.domain == "aten":
            # Random numbers are drawn in the order of memory.
            return "contiguous" if self.is_random or self.name.startswith(_DENSE) else "any"
        return "contiguous" if self.schema is not None and not self.has_effect else "any"

    def on_device(self, device: str | torch.device) -> Foreign:
        """The same operator, making on `device` whatever it makes on a device that it names."""

        def moved(item: Any) -> Any:
            is_device = isinstance(item, Literal) and item.kind == "device"
            return Literal("device", str(device)) if is_device else item

        args = mapped(self.args, moved)
        if self.name == "wrap_with_autocast":
            args = (torch.device(device).type, *args[1:])
        return attrs.evolve(self, args=args, kwargs=mapped(self.kwargs, moved))

    @classmethod
    def of(
        cls,
        domain: str,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Abstract,
        operand_type: type,
    ) -> tuple[Foreign, list[Any]]:
        """The operator for a call, and its operands: the arguments of type `operand_type`."""
        operands: list[Any] = []

        def slot(item: Any) -> Any:
            if not isinstance(item, operand_type):
                return item
            operands.append(item)
            return Operand(len(operands) - 1)

        template = mapped(args, slot), mapped(list(kwargs.items()), slot)
        return cls(domain, name, *template, result), operands

    def arguments(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The template with the operands in their places."""

        def filled(item: Any) -> Any:
            return operands[item.index] if isinstance(item, Operand) else item

        return mapped(self.args, filled, list), dict(mapped(self.kwargs, filled, list))

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        """Every argument of its schema, by name and in order."""
        args, kwargs = self.arguments(operands)
        return {
            formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
            for i, formal in enumerate(self.schema.arguments)
        }

    def infer(self, inputs: Inputs) -> Abstract:
        def check(item: Any) -> None:
            if isinstance(item, Operand):
                require(0 <= item.index < len(inputs), f"has no operand {item.index}")
            elif isinstance(item, Literal) and item.kind == "operator":
                resolve(*item.text.split(".", 1))

        resolve(self.domain, self.name)
        require(all(key.isidentifier() for key, _ in self.kwargs), "a keyword is not a name")
        mapped((self.args, self.kwargs), check)
        return self.result

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        operands = [each for each in inputs if isinstance(each, AbstractTensor)]
        is_plain = self.domain == "aten" and 0 < len(operands) == len(inputs)
        lanes = lanes_of(self.base_name, self.named(inputs), operands) if is_plain else None
        if lanes is None:
            return super().region(axis, lo, hi, inputs, output)
        if axis not in lanes.axes:
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        needs = (Need(axis, lo, hi) if i in lanes.places else None for i in range(len(inputs)))
        return Piece(attrs.evolve(self, result=output.resized(axis, hi - lo)), tuple(needs), lo, hi)

    def lower(self, *args: Any) -> Any:
        layout = self.operand_layout

        def filled(item: Any) -> Any:
            if not isinstance(item, Operand):
                return item.value if isinstance(item, Literal) else item
            value = args[item.index]
            if layout == "any" or not isinstance(value, torch.Tensor):
                return value
            return value.to(
                memory_format=torch.contiguous_format, copy=layout == "copy"
            ).contiguous()

        positional = mapped(self.args, filled, list)
        if self.name == "while_loop":
            positional[2:] = map(tuple, positional[2:])
        result = self.function(*positional, **dict(mapped(self.kwargs, filled, list)))
        return tuple(result) if isinstance(result, list) else result
