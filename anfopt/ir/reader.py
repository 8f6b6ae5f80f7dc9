"""The lower half of the parser: tokens, and the values and types that they spell."""

from __future__ import annotations

import difflib
import functools
import itertools
import json
import math
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import attrs

from .abstract import Abstract, AbstractTensor, AbstractTuple
from .errors import ParseError
from .limits import MAX_DEPTH, MAX_NODES, MAX_TEXT
from .record import Record
from .syntax import BARE_NAME, DTYPES

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?:\s++|\#[^\n]*+)*+
    ( [(),=:\[\]{{}}]
    | [-+]?\.?[0-9](?:[eE][-+]|[\w.])*+
    | [%@$](?:{BARE_NAME}|{_STRING})(?:~[0-9]{{1,9}})?
    | attrs[ \t]*+\{{[^\n]*+
    | -?\w++
    | {_STRING}
    | "[^\n]*+
    | \S
    | \Z
    )""",
    re.VERBOSE,
)
_DEFINITION = re.compile(rf"%(?:{BARE_NAME}+|{_STRING})(?:~[0-9]++)?\s*+=")
_CONSTANTS = {"none": None, "true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_CONSTANTS |= {"nan": math.nan, "None": None, "True": True, "False": False}
_WORDS: dict[str, Any] = _CONSTANTS | DTYPES


def hint(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(itertools.islice(known, 5000)), 1)
    return f"; did you mean {close[0]}?" if close else ""


def shown(token: str) -> str:
    """A token as a message quotes it."""
    return repr(token[:60]) if token else "the end of the text"


class Reader:
    """A cursor over the tokens of a text. `token` is the next one, "" at the end."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT:
            raise ParseError(f"the text is longer than {MAX_TEXT:,} characters")
        if next(itertools.islice(_DEFINITION.finditer(text), MAX_NODES, None), None):
            raise ParseError(f"the text defines more than {MAX_NODES:,} nodes")
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._matches = _TOKEN.finditer(self._text)
        self.mark = next(self._matches)
        self.token: str = self.mark[1]

    def fail(self, message: str, mark: re.Match[str] | None = None) -> NoReturn:
        """Raise ParseError at `mark`, by default the next token."""
        at = (mark or self.mark).start(1)
        line, column = self._text.count("\n", 0, at) + 1, at - self._text.rfind("\n", 0, at)
        raise ParseError(f"line {line}, column {column}: {message}")

    def expected(self, what: str) -> NoReturn:
        self.fail(f"expected {what}, found {shown(self.token)}")

    def take(self) -> str:
        token = self.token
        if token:
            self.mark = mark = next(self._matches)
            self.token = mark[1]
        return token

    def accept(self, token: str) -> bool:
        return self.token == token and bool(self.take())

    def expect(self, token: str) -> None:
        if self.token != token:
            self.expected(repr(token))
        self.take()

    def items(self, close: str) -> Iterator[None]:
        """Stop before each item of a list with commas, then pass `close`."""
        while self.token != close:
            yield None
            if self.token == ",":
                self.take()
            elif self.token != close:
                self.expected(f"',' or {close!r}")
        self.take()

    def unquote(self, text: str) -> str:
        """The string that `text`, a part of the next token, spells."""
        try:
            return str(json.loads(text, strict=False))
        except ValueError:
            self.fail("a string has a bad escape or no closing quote")

    def string(self) -> str:
        if not self.token.startswith('"'):
            self.expected("a string in double quotes")
        text = self.unquote(self.token)
        self.take()
        return text

    def value(self, depth: int = 0) -> Any:
        token = self.token
        if token.isdecimal() and len(token) < 19:
            return int(self.take())
        if depth > MAX_DEPTH:
            self.fail(f"values nest more than {MAX_DEPTH} deep")
        if token == "(":
            self.take()
            return tuple([self.value(depth + 1) for _ in self.items(")")])
        if token in _WORDS:
            self.take()
            if token in DTYPES and self.accept("["):
                return AbstractTensor(DTYPES[token], self._shape())
            return _WORDS[token]
        if token.startswith('"'):
            return self.string()
        if token.isidentifier():
            return self._record(depth)
        try:
            number = int(token) if token.lstrip("+-").isdecimal() else float(token)
        except ValueError:
            self.expected("a value")
        if isinstance(number, int) and number.bit_length() > 64:
            self.fail("an integer has more than 64 bits")
        self.take()
        return number

    def abstract(self) -> Abstract:
        mark = self.mark

        def convert(value: Any) -> Abstract:
            if isinstance(value, tuple):
                return AbstractTuple(tuple(map(convert, value)))
            if not isinstance(value, Abstract):
                self.fail("expected a type, such as f32[1, 3, 8, 8]", mark)
            return value

        return convert(self.value())

    def _shape(self) -> tuple[int | str | None, ...] | None:
        if self.accept("*"):
            self.expect("]")
            return None
        return tuple([self._dim() for _ in self.items("]")])

    def _dim(self) -> int | str | None:
        token = self.token
        if token.isdecimal() and len(token) < 19:
            return int(self.take())
        if token.isidentifier():
            return self.take()
        if token.startswith('"'):
            return self.string()
        if not self.accept("?"):
            self.expected("an extent: a number, a symbol or '?'")
        return None

    def _record(self, depth: int) -> Record:
        start, name = self.mark, self.token
        cls: Any = Record.registry.get(name)
        if cls is None or not hasattr(cls, "__attrs_attrs__"):
            advice = hint(name, [*Record.registry, *_WORDS])
            advice += " (operators are known once anfopt.ops, or their plugin, is imported)"
            self.fail(f"unknown operator, type or word {shown(name)}{advice}")
        self.take()
        fields = _fields(cls)
        given: dict[str, Any] = {}
        for position, _ in enumerate(self.items("}") if self.accept("{") else ()):
            mark, key = self.mark, self.token
            if key in fields or (key.isidentifier() and not _is_value(key)):
                if key not in fields:
                    self.fail(f"{name} has no attribute {shown(key)}{hint(key, fields)}")
                self.take()
                self.expect("=")
            elif position < len(fields):
                key = list(fields)[position]
            else:
                self.fail(f"{name} has only {len(fields)} attributes")
            if key in given:
                self.fail(f"attribute {key!r} is given twice", mark)
            mark = self.mark
            given[key] = self.value(depth + 1)
            if not fields[key].accepts(given[key]):
                self.fail(f"attribute {key!r} of {name} must be {fields[key].described}", mark)
        for key, field in fields.items():
            if field.required and key not in given:
                self.fail(f"{name} needs the attribute {key!r}", start)
        try:
            return typing.cast(Record, cls(**given))
        except (TypeError, ValueError) as error:
            self.fail(f"bad attributes for {name}: {error}", start)


def _is_value(word: str) -> bool:
    return word in _WORDS or word in Record.registry


class _Field(typing.NamedTuple):
    required: bool
    described: str
    accepts: Callable[[Any], bool]


@functools.cache
def _fields(cls: Any) -> dict[str, _Field]:
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # an annotation names a class that exists only for the type checker
        hints = {}
    fields = {}
    for field in attrs.fields(cls):
        annotation = hints.get(field.name, Any)
        described = annotation.__name__ if type(annotation) is type else str(annotation)
        if field.init:
            required = field.default is attrs.NOTHING
            fields[field.alias] = _Field(required, described, _checker(annotation))
    return fields


def _checker(annotation: Any) -> Callable[[Any], bool]:
    """A test of whether a value is of the annotated type."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return lambda value: value in args
    if origin in (typing.Union, types.UnionType):
        options = [_checker(arg) for arg in args]
        return lambda value: any(option(value) for option in options)
    if origin is tuple and args[-1:] == (...,):
        item = _checker(args[0])
        return lambda value: type(value) is tuple and all(map(item, value))
    if origin is tuple:
        items = [_checker(arg) for arg in args]
        return lambda value: (
            type(value) is tuple
            and len(value) == len(items)
            and all(check(each) for check, each in zip(items, value, strict=True))
        )
    if annotation is int:
        return lambda value: type(value) is int
    if annotation is float:
        return lambda value: isinstance(value, int | float)
    if annotation is not Any and isinstance(annotation, type):
        return lambda value: isinstance(value, annotation)
    return lambda value: True
