"""Symbolic extents and guards: Python expressions, computed without `eval`."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from .errors import ModelError

__all__ = ["parsed", "solve", "symbols_in", "value_of"]

_LONGEST = 20_000


def _power(base: Any, exponent: Any) -> Any:
    math.pow(base, exponent)  # overflows before an integer could fill the memory
    return base**exponent


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: lambda *items: all(items),
    ast.Or: lambda *items: any(items),
}

_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Abs abs": abs,
    "And": _OPERATORS[ast.And],
    "CeilDiv": lambda a, b: -(-a // b),
    "CeilToInt ceiling math.ceil": math.ceil,
    "Equality Eq": operator.eq,
    "FloatPow PowByNatural Pow": _power,
    "FloatTrueDiv IntTrueDiv Rational": operator.truediv,
    "FloorToInt floor math.floor": math.floor,
    "GreaterThan": operator.ge,
    "Identity": lambda a: a,
    "LessThan": operator.le,
    "Max max torch.sym_max": max,
    "Min min torch.sym_min": min,
    "ModularIndexing": lambda a, b, c: a // b % c,
    "Not": operator.not_,
    "OpaqueUnaryFn_sqrt math.sqrt torch._sym_sqrt": math.sqrt,
    "Or": _OPERATORS[ast.Or],
    "RoundToInt round": round,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "ToFloat float torch.sym_float": float,
    "TruncToFloat": lambda a: float(math.trunc(a)),
    "TruncToInt int math.trunc": math.trunc,
    "Unequality Ne": operator.ne,
    "Where": lambda test, a, b: a if test else b,
}
FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}
"""The functions that an expression may call, under sympy's names and Python's."""


@functools.lru_cache(maxsize=4096)
def parsed(text: str) -> ast.expr:
    """The syntax tree of an expression. It is shared: do not change it."""
    try:
        if len(text) <= _LONGEST:
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise ModelError(f"cannot read the size expression {text[:80]!r}")


def value_of(text: str, known: Mapping[str, int]) -> Any:
    """The value of an expression, or None if `known` does not decide it.

    Keys are symbols such as "s0", or extents of inputs such as "x.shape[2]".
    """
    if text in known:
        return known[text]
    try:
        return _value(parsed(text), known)
    except (KeyError, ArithmeticError, TypeError, ValueError, RecursionError, ModelError):
        return None


def _value(node: ast.expr, known: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float()):
            return node.value
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, known), _value(right, known))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, known))
        case ast.BoolOp(op, items):
            return _OPERATORS[type(op)](*(_value(item, known) for item in items))
        case ast.Call(function, items):
            return FUNCTIONS[ast.unparse(function)](*(_value(item, known) for item in items))
    return known[ast.unparse(node)]


def symbols_in(text: str) -> list[str]:
    """The symbols that an expression reads. Text that is no expression is itself a symbol."""
    try:
        nodes = list(ast.walk(parsed(text)))
    except ModelError:
        return [text]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and n not in called))


def solve(text: str, size: int, known: dict[str, int]) -> None:
    """If `text` is linear in one unknown symbol, add the whole value that comes nearest `size`."""
    unknown = [name for name in symbols_in(text) if name not in known]
    if len(unknown) == 1:
        zero, one = (value_of(text, known | {unknown[0]: n}) for n in (0, 1))
        if isinstance(zero, int) and isinstance(one, int) and zero != one:
            known[unknown[0]] = (size - zero) // (one - zero)
