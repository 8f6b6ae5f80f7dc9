"""Symbolic extents and guards: Python expressions, computed without `eval`."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias

from .errors import ModelError

_LONGEST = 20_000

_Function: TypeAlias = Callable[[Mapping[str, int]], Any]


def _power(base: Any, exponent: Any) -> Any:
    math.pow(base, exponent)  # overflows before an integer could fill the memory
    return base**exponent


def _is_dense(*numbers: int) -> int:
    """1 if a tensor with these sizes, and then these strides, fills its memory exactly."""
    rank, step = len(numbers) // 2, 1
    for stride, size in sorted(zip(numbers[rank:], numbers[:rank], strict=True)):
        if size != 1 and stride != step:
            return 0
        step *= size
    return 1


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda a, b: a * _power(2, b),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Abs abs": abs,
    "And": lambda *items: all(items),
    "CeilDiv": lambda a, b: -(-a // b),
    "CeilToInt ceiling math.ceil": math.ceil,
    "Equality Eq": operator.eq,
    "FloatPow PowByNatural Pow": _power,
    "FloatTrueDiv IntTrueDiv Rational": operator.truediv,
    "FloorToInt floor math.floor": math.floor,
    "GreaterThan": operator.ge,
    "Identity": lambda a: a,
    "IsNonOverlappingAndDenseIndicator": _is_dense,
    "LessThan": operator.le,
    "Max max torch.sym_max": max,
    "Min min torch.sym_min": min,
    "ModularIndexing": lambda a, b, c: a // b % c,
    "Not torch.sym_not": operator.not_,
    "OpaqueUnaryFn_sqrt math.sqrt torch._sym_sqrt": math.sqrt,
    "Or": lambda *items: any(items),
    "RoundDecimal RoundToInt round": round,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "ToFloat float torch.sym_float": float,
    "TruncToFloat": lambda a: float(math.trunc(a)),
    "TruncToInt int math.trunc torch.sym_int cast_symbool_to_symint_guardless": math.trunc,
    "Unequality Ne": operator.ne,
    "Where torch.sym_ite": lambda test, a, b: a if test else b,
    **{
        f"OpaqueUnaryFn_{name} math.{name}": getattr(math, name)
        for name in ("acos", "asin", "atan", "cos", "cosh", "log2", "sin", "sinh", "tan", "tanh")
    },
}
FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}
"""The functions that an expression may call, under sympy's names and Python's."""
_NUMBERS = {"math.inf": math.inf, "inf": math.inf}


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
        return _formula(text)[0](known)
    except (KeyError, ArithmeticError, TypeError, ValueError, RecursionError, ModelError):
        return None


def is_computable(text: str, names: Container[str]) -> bool:
    """Whether `value_of` knows every part of an expression, given values for `names`."""
    try:
        return all(name in names or name in _NUMBERS for name in _formula(text)[1])
    except (ModelError, RecursionError):
        return False


@functools.lru_cache(maxsize=4096)
def _formula(text: str) -> tuple[_Function, set[str]]:
    """The expression as a function, and the parts that it looks up: all but arithmetic."""
    names: set[str] = set()

    def applied(function: Callable[..., Any], *nodes: ast.expr) -> _Function:
        parts = list(map(built, nodes))
        return lambda known: function(*(part(known) for part in parts))

    def built(node: ast.expr) -> _Function:
        match node:
            case ast.Constant(int() | float() as number):
                return lambda known: number
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return applied(_OPERATORS[type(op)], a, b)
            case ast.UnaryOp(op, a) if type(op) in _OPERATORS:
                return applied(_OPERATORS[type(op)], a)
            case ast.Call(function, items, []) if ast.unparse(function) in FUNCTIONS:
                return applied(FUNCTIONS[ast.unparse(function)], *items)
            case ast.BoolOp(op, items):
                join, parts = all if isinstance(op, ast.And) else any, list(map(built, items))
                return lambda known: join(part(known) for part in parts)
            case ast.IfExp():
                test, body, otherwise = map(built, (node.test, node.body, node.orelse))
                return lambda known: body(known) if test(known) else otherwise(known)
        names.add(name := ast.unparse(node))
        return lambda known: known[name] if name in known else _NUMBERS[name]

    return built(parsed(text)), names


def symbols_in(text: str) -> list[str]:
    """The symbols that an expression reads. Text that is no expression is itself a symbol."""
    try:
        nodes = list(ast.walk(parsed(text)))
    except ModelError:
        return [text]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and n not in called))


def linear_form(text: str, known: Mapping[str, int]) -> tuple[str, int, int] | None:
    """The one unknown symbol of `text`, and the offset and slope from its values at 0 and 1."""
    unknown = [name for name in symbols_in(text) if name not in known]
    if len(unknown) == 1:
        zero, one = (value_of(text, {**known, unknown[0]: n}) for n in (0, 1))
        if isinstance(zero, int) and isinstance(one, int) and zero != one:
            return unknown[0], zero, one - zero
    return None


def solve(text: str, size: int, known: dict[str, int]) -> None:
    """If `text` is linear in one unknown symbol, add the whole value that comes nearest `size`."""
    if form := linear_form(text, known):
        symbol, offset, slope = form
        known[symbol] = (size - offset) // slope
