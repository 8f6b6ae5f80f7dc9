"""Sizes that are not fixed, and arithmetic on them.

A size is its own text, such as "h" or "(h + 1)//2". That is what files store and people read, and
two sizes with one text are equal whenever the model runs. Arithmetic writes its results in one
normal form, so that equal results mostly have one text: a polynomial whose factors are symbols,
quotients and calls. sympy has no such form for nested quotients, and no bound on its work.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from .errors import ModelError, ShapeError
from .symbolic import parsed

UNNAMED = "unk__"
"""The prefix of the symbols that stand for sizes with no name or expression of their own."""

_LONGEST = 240
"""A longer text counts as one symbol. This bounds the work that a file can ask for."""

_Terms: TypeAlias = dict[tuple[str, ...], int]
"""The coefficient, never 0, of each sorted product of factors. The empty product is 1."""


class Size(str):
    """A whole number that is known by a name or an expression.

    `+`, `-`, `*`, `//` and `%` take sizes and ints, and give an int where the symbols cancel. A
    size has no order, so test for an int before comparing. Text from a file is kept as it is.
    """

    __slots__ = ()

    @classmethod
    def unnamed(cls, *recipe: object) -> Size:
        """A symbol for a size that has no expression: the same one for the same recipe."""
        return cls(UNNAMED + hashlib.blake2b(ascii(recipe).encode(), digest_size=8).hexdigest())

    def __add__(self, other: Extent) -> Extent:  # type: ignore[override]
        return _computed(_plus, self, other)

    def __sub__(self, other: Extent) -> Extent:
        return _computed(_minus, self, other)

    def __rsub__(self, other: int) -> Extent:
        return _computed(_minus, other, self)

    def __neg__(self) -> Extent:
        return 0 - self

    def __mul__(self, other: Extent) -> Extent:  # type: ignore[override]
        return _computed(_times, self, other)

    def __floordiv__(self, other: Extent) -> Extent:
        return _computed(_quotient, self, other)

    def __rfloordiv__(self, other: int) -> Extent:
        return _computed(_quotient, other, self)

    def __mod__(self, other: Extent) -> Extent:  # type: ignore[override]
        return _computed(_remainder, self, other)

    def __radd__(self, other: int) -> Extent:
        return self + other

    def __rmul__(self, other: int) -> Extent:  # type: ignore[override]
        return self * other


Extent: TypeAlias = int | Size
Dim: TypeAlias = int | Size | None
"""An extent, or None where nothing is known of it."""


def product(dims: Iterable[Dim]) -> Dim:
    result: Extent = 1
    for dim in dims:
        if dim is None:
            return None
        result = result * dim
    return result


def dims_equal(a: Dim, b: Dim) -> bool:
    """Whether two extents are sure to be equal, however their files spell them."""
    return a is not None and b is not None and (a == b or a - b == 0)


def may_be_zero(size: Dim) -> bool:
    """Whether it is unknown or may count selected elements, as unnamed and unbacked sizes do."""
    return size is None or bool(re.search(rf"\b({UNNAMED}|u)[0-9a-f]+\b", str(size)))


def _computed(operation: Callable[[_Terms, _Terms], _Terms], a: Extent, b: Extent) -> Extent:
    if not isinstance(a, int | Size) or not isinstance(b, int | Size):
        return NotImplemented
    try:
        terms = operation(_terms(a), _terms(b))
    except OverflowError:
        return Size.unnamed(operation.__name__, a, b)
    if not any(terms):
        return terms.get((), 0)
    text = _text(terms)
    return Size(text) if len(text) <= _LONGEST else Size.unnamed(text)


def _total(terms: Iterable[tuple[tuple[str, ...], int]]) -> _Terms:
    sums: Counter[tuple[str, ...]] = Counter()
    for factors, coefficient in terms:
        sums[factors] += coefficient
    return {factors: coefficient for factors, coefficient in sums.items() if coefficient}


def _plus(a: _Terms, b: _Terms) -> _Terms:
    return _total([*a.items(), *b.items()])


def _minus(a: _Terms, b: _Terms) -> _Terms:
    return _plus(a, _times(b, {(): -1}))


def _times(a: _Terms, b: _Terms) -> _Terms:
    if len(a) * len(b) > _LONGEST:
        raise OverflowError
    return _total((tuple(sorted(f + g)), c * d) for f, c in a.items() for g, d in b.items())


def _remainder(a: _Terms, b: _Terms) -> _Terms:
    return _minus(a, _times(b, _quotient(a, b)))


def _quotient(a: _Terms, b: _Terms) -> _Terms:
    if not b:
        raise ZeroDivisionError("a size is divided by zero")
    if not any(b):
        return _divided(a, b[()]) if b[()] > 0 else _divided(_minus({}, a), -b[()])
    exact = _long_division(a, b)
    return {(f"{_operand(a)}//{_operand(b)}",): 1} if exact is None else exact


def _divided(terms: _Terms, divisor: int) -> _Terms:
    """Whole multiples leave the quotient, and what stays in it is reduced to lowest terms."""
    whole = _total((factors, c // divisor) for factors, c in terms.items())
    rest = _total((factors, c % divisor) for factors, c in terms.items())
    if not any(rest):
        return whole
    if (common := math.gcd(divisor, *(c for factors, c in rest.items() if factors))) > 1:
        reduced = _total((factors, c // common) for factors, c in rest.items())
        return _plus(whole, _divided(reduced, divisor // common))
    for factors in sorted(f for f, c in rest.items() if len(f) == 1 and c == 1):
        # (x//a + y)//b is (x + a*y)//(a*b), so a chain of strides stays one quotient.
        match parsed(factors[0]):
            case ast.BinOp(x, ast.FloorDiv(), ast.Constant(int() as inner)):
                others = _times(_minus(rest, {factors: 1}), {(): inner})
                return _plus(whole, _divided(_plus(_read(x), others), inner * divisor))
    return _plus(whole, {(f"{_operand(rest)}//{divisor}",): 1})


def _long_division(a: _Terms, b: _Terms) -> _Terms | None:
    """The quotient, if nothing remains."""
    quotient: _Terms = {}
    lead = min(b, key=_order)
    while a:
        top = min(a, key=_order)
        if a[top] % b[lead] or not Counter(lead) <= Counter(top):
            return None
        term = {tuple(sorted((Counter(top) - Counter(lead)).elements())): a[top] // b[lead]}
        quotient, a = quotient | term, _minus(a, _times(term, b))
        if len(quotient) * len(b) > _LONGEST:
            raise OverflowError
    return quotient


def _order(factors: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    return -len(factors), factors


def _text(terms: _Terms) -> str:
    text = ""
    for factors in sorted(terms, key=_order):
        coefficient = terms[factors]
        parts = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        stands_alone = not parts and len(factors) == 1 and (text or coefficient > 0)
        parts += [f if stands_alone or "//" not in f else f"({f})" for f in factors]
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[coefficient < 0] + "*".join(parts)
    return text


def _operand(terms: _Terms) -> str:
    text = _text(terms)
    if len(text) > _LONGEST:
        raise OverflowError
    return text if text.isidentifier() or text.isdecimal() else f"({text})"


@functools.lru_cache(maxsize=4096)
def _terms(size: Extent) -> _Terms:
    """They are shared: do not change them. Text that is not whole arithmetic is one symbol."""
    if isinstance(size, int):
        return _total([((), size)])
    try:
        if len(size) <= _LONGEST:
            return _read(parsed(size))
    except (ModelError, ArithmeticError, RecursionError, KeyError):
        pass
    return {(Size.unnamed(size),): 1}


_OPERATIONS: dict[type[ast.operator], Callable[[_Terms, _Terms], _Terms]] = {
    ast.Add: _plus,
    ast.Sub: _minus,
    ast.Mult: _times,
    ast.FloorDiv: _quotient,
    ast.Mod: _remainder,
}


def _read(node: ast.expr) -> _Terms:
    match node:
        case ast.Constant(int() as number):
            return _total([((), number)])
        case ast.Name() | ast.Call(ast.Name()):
            return {(ast.unparse(node),): 1}
        case ast.UnaryOp(ast.USub(), operand):
            return _minus({}, _read(operand))
        case ast.BinOp(left, operator, right):
            return _OPERATIONS[type(operator)](_read(left), _read(right))
    raise KeyError(node)


def greatest(a: Extent, b: Extent) -> Extent:
    """The larger of two sizes whose symbols are never negative."""
    return a if _at_least(a, b) else b if _at_least(b, a) else Size(f"Max({a}, {b})")


def least(a: Extent, b: Extent) -> Extent:
    return b if _at_least(a, b) else a if _at_least(b, a) else Size(f"Min({a}, {b})")


def _at_least(a: Extent, b: Extent) -> bool:
    try:
        terms = _minus(_terms(a), _terms(b))
    except OverflowError:
        return False
    return all(c > 0 and "-" not in "".join(factors) for factors, c in terms.items())


ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Max": greatest,
    "Min": least,
}
"""The operations of `evaluated`, on extents."""


def evaluated(
    size: Extent,
    symbols: Mapping[str, Any],
    apply: Callable[[str, Any, Any], Any] = lambda name, a, b: ARITHMETIC[name](a, b),
) -> Any:
    """A size with other values for its symbols, which `apply` computes with beside ints.

    Raises ShapeError for a symbol that is not given, and for more than ARITHMETIC.
    """

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() as number):
                return number
            case ast.Name(name) if name in symbols:
                return symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                return value(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BinOp(left, kind, right) if type(kind).__name__ in ARITHMETIC:
                name, a, b = type(kind).__name__, value(left), value(right)
            case ast.Call(ast.Name("Max" | "Min" as name), [left, right]):
                a, b = value(left), value(right)
            case _:
                raise ShapeError(f"the size {size} cannot be computed")
        return ARITHMETIC[name](a, b) if type(a) is type(b) is int else apply(name, a, b)

    try:
        return size if isinstance(size, int) else value(parsed(size))
    except (ModelError, ArithmeticError, RecursionError) as error:
        raise ShapeError(f"the size {size} cannot be computed") from error
