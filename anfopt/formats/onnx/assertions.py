"""Conditions on sizes, as nodes that make a runtime fail.

ONNX has no assertion. A failed condition becomes an index out of range, in a `Gather` that is
named after it. Otherwise that node gives 1, by which a tensor of the model is multiplied, so that
no tool drops it as unused.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...errors import ModelError
from ...ir import AbstractScalar, AbstractTensor, FuncGraph, ShapeError, weight_of
from ...ir.symbolic import FUNCTIONS, linear_form, parsed, symbols_in
from ...ops.writer import Value
from ...signature.model import Signature
from .emitter import Scope

_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_BITWISE = {ast.BitAnd: "BitwiseAnd", ast.BitOr: "BitwiseOr", ast.BitXor: "BitwiseXor"}
_TESTS = {
    ast.Eq: "Equal",
    ast.Lt: "Less",
    ast.LtE: "LessOrEqual",
    ast.Gt: "Greater",
    ast.GtE: "GreaterOrEqual",
}
_ALIKE = {FUNCTIONS[name]: name.title() for name in ("abs", "max", "min")}
_ROUNDINGS = {FUNCTIONS[f"math.{name}"]: name.title() for name in ("floor", "ceil")}
_ROUNDINGS[FUNCTIONS["round"]] = "Round"


def after(out: Scope, x: Value, assertions: Sequence[Value]) -> Value:
    """`x`, once the assertions hold."""
    one = functools.reduce(lambda a, b: out.op("Mul", a, b), assertions)
    made = out.op("And" if x.dtype == torch.bool else "Mul", x, out.cast(one, x.dtype))
    made.abstract = x.abstract
    return made


def require_none_failed(graph: FuncGraph) -> None:
    """Raise ShapeError if the sizes, now fixed, have made an index of a `Gather` too large."""
    for node in graph.cnodes():
        if node.type_name == "onnx.Gather" and (index := weight_of(node.args[1])):
            shape = getattr(node.args[0].abstract, "shape", None)
            if shape == (1,) and bool((index.load() > 0).any()):
                raise ShapeError(f"it fails at the node {node.name!r}")


def of_signature(out: Scope, signature: Signature, inputs: Mapping[str, Value]) -> list[Value]:
    """The assertions that the inputs meet a torch program's guards, ranges and relations."""
    sizes = _Sizes(out)
    out.shared.place = "guard"
    conditions = [*_relations(signature, sizes.definitions), *signature.guards]
    for parameter in signature.parameters if conditions else ():
        if isinstance(parameter.abstract, AbstractTensor):
            for axis in range(len(parameter.abstract.shape or ())):
                shape = out.op("Shape", inputs[parameter.name], dtype=torch.int64)
                sizes.values[f"{parameter.name}.shape[{axis}]"] = out.op("Gather", shape, axis)
        elif isinstance(parameter.abstract, AbstractScalar) and parameter.name in inputs:
            sizes.values[f"{parameter.name}.shape[0]"] = inputs[parameter.name]
    assertions = []
    for condition in dict.fromkeys(conditions):
        try:
            test = sizes.value(parsed(condition))
        except ModelError as error:
            raise ModelError(
                f"ONNX cannot express the guard {condition[:200]!r}; fix the sizes with --shape"
            ) from error
        assertions.append(out.asserted(test, f"the model requires {condition}"))
    return assertions


def _relations(signature: Signature, definitions: dict[str, str]) -> list[str]:
    """What the symbols and their ranges require. Adds each symbol's value to `definitions`.

    Only a torch program has ranges. The symbols of an ONNX source are names that bind nothing.
    """
    extents = {
        extent: dim
        for extent, dim in signature.extents.items()
        if isinstance(dim, str) and signature.ranges.keys() & {dim, *symbols_in(dim)}
    }
    conditions = []
    for extent, dim in sorted(extents.items(), key=lambda item: not item[1].isidentifier()):
        if dim.isidentifier() and dim not in definitions:
            definitions[dim] = extent
        else:
            conditions.append(f"{extent} == {dim}")
            form = linear_form(dim, {})
            if form and form[0] not in definitions:
                definitions[form[0]] = f"({extent} - {form[1]}) // {form[2]}"
        for text, sign, limit in signature.limits(dim):
            conditions.append(f"{extent if text == dim else text} {sign} {limit}")
    return conditions


class _Sizes:
    """Computes expressions as Python does, in bool, int64 and float64. Each part is made once."""

    def __init__(self, out: Scope) -> None:
        self.out = out
        self.values: dict[str, Value] = {}
        self.definitions: dict[str, str] = {}

    def value(self, node: ast.expr) -> Value:
        text = ast.unparse(node)
        if text not in self.values:
            defined = text in self.definitions
            made = self.value(parsed(self.definitions[text])) if defined else self._made(node)
            made.abstract = AbstractTensor(made.dtype, ())
            self.values[text] = made
        return self.values[text]

    def _made(self, node: ast.expr) -> Value:
        out = self.out
        match node:
            case ast.Constant(value=int() | float() as number):
                return out.constant(
                    number, torch.int64 if isinstance(number, int) else torch.float64
                )
            case ast.Attribute(ast.Name("math"), "inf"):
                return out.constant(float("inf"), torch.float64)
            case ast.UnaryOp(ast.USub(), operand):
                return out.op("Neg", *self._numbers([operand]))
            case ast.UnaryOp(ast.Not(), operand):
                return out.op("Not", self._truth(operand))
            case ast.BoolOp(op, items):
                join = functools.partial(out.op, type(op).__name__)
                return functools.reduce(join, map(self._truth, items))
            case ast.IfExp(test, body, otherwise):
                return out.op("Where", self._truth(test), *self._numbers([body, otherwise]))
            case ast.Compare(left, [ast.NotEq()], [right]):
                return out.op("Not", self.value(ast.Compare(left, [ast.Eq()], [right])))
            case ast.Compare(left, [test], [right]) if type(test) in _TESTS:
                return out.op(_TESTS[type(test)], *self._numbers([left, right]), dtype=torch.bool)
            case ast.BinOp(left, operator, right):
                return self._binary(type(operator), *self._numbers([left, right]))
            case ast.Call(function, items) if ast.unparse(function) in FUNCTIONS:
                return self._call(FUNCTIONS[ast.unparse(function)], self._numbers(items))
        raise ModelError("it has no ONNX form")

    def _truth(self, node: ast.expr) -> Value:
        return self.out.cast(self.value(node), torch.bool)

    def _numbers(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Operands in their common type."""
        values = [self.value(node) for node in nodes]
        real = any(value.dtype == torch.float64 for value in values)
        return [self.out.cast(value, torch.float64 if real else torch.int64) for value in values]

    def _binary(self, operator: type[ast.operator], a: Value, b: Value) -> Value:
        out, whole = self.out, a.dtype == torch.int64
        if operator in _ARITHMETIC or (whole and operator in _BITWISE):
            return out.op((_ARITHMETIC | _BITWISE)[operator], a, b)
        if operator in (ast.Div, ast.Pow):
            a, b = (out.cast(x, torch.float64) for x in (a, b))
            return out.op(operator.__name__, a, b)
        if operator not in (ast.FloorDiv, ast.Mod):
            raise ModelError("it has no ONNX form")
        if whole:
            rest = out.op("Mod", a, b)
            return rest if operator is ast.Mod else out.op("Div", out.op("Sub", a, rest), b)
        quotient = out.op("Floor", out.op("Div", a, b))
        return out.op("Sub", a, out.op("Mul", quotient, b)) if operator is ast.Mod else quotient

    def _call(self, function: Any, operands: list[Value]) -> Value:
        out = self.out
        if function in _ALIKE:
            return out.op(_ALIKE[function], *operands)
        real = out.cast(operands[0], torch.float64)
        if function in _ROUNDINGS and len(operands) == 1:
            return out.cast(out.op(_ROUNDINGS[function], real), torch.int64)
        if function is FUNCTIONS["int"]:
            return out.cast(operands[0], torch.int64)
        if function is FUNCTIONS["math.sqrt"]:
            return out.op("Sqrt", real)
        if function is FUNCTIONS["float"]:
            return real
        raise ModelError("it has no ONNX form")
