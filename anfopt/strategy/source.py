"""YAML, or Python data, as a bounded tree whose every value knows where it was written.

Scalars stay text, so the node name `0.10` is not the number 0.1 and `no` is not False.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
import yaml

from ..errors import StrategyError
from ..ir.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_VALUES
from ..support.files import read_at_most

_TOO_DEEP = f"nested more than {MAX_YAML_DEPTH} levels deep"
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "null", "seq", "map")}


@attrs.define
class Allowance:
    """How many more values one strategy may expand to."""

    left: int = MAX_YAML_VALUES

    def spend(self, count: int, place: str) -> None:
        self.left -= count
        if self.left < 0:
            raise StrategyError(
                f"{place}: the strategy expands to more than {MAX_YAML_VALUES} values, "
                "counting aliases and parts"
            )


@attrs.frozen
class Item:
    """A scalar's text, a list's items, or a mapping's (key, value) pairs by the key's text."""

    value: str | list[Item] | dict[str, tuple[Item, Item]]
    place: str
    allowance: Allowance

    def error(self, message: str) -> StrategyError:
        return StrategyError(f"{self.place}: {message}")

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return repr(self.value[:80]) if self.value else "nothing"
        kind = "list" if isinstance(self.value, list) else "mapping"
        return f"a {kind}" if self.value else f"an empty {kind}"

    def text(self, what: str) -> str:
        if not isinstance(self.value, str) or not self.value:
            raise self.error(f"expected {what}, found {self}")
        return self.value

    def pairs(self, what: str) -> list[tuple[Item, Item]]:
        if not isinstance(self.value, dict):
            raise self.error(f"expected {what}, found {self}")
        return list(self.value.values())

    def several(self) -> list[Item]:
        """The items of a list; a lone value stands for a list of one."""
        return self.value if isinstance(self.value, list) and self.value else [self]


def read_yaml(path: Path) -> Item:
    try:
        data = read_at_most(path, MAX_YAML_BYTES)
    except OSError as error:
        raise StrategyError(f"{path}: cannot read the strategy: {error.strerror}") from error
    if data is None:
        raise StrategyError(f"{path}: a strategy file is at most {MAX_YAML_BYTES >> 20} MiB")
    try:
        root = yaml.compose(data, _Loader)
    except yaml.MarkedYAMLError as error:
        raise StrategyError(_syntax_message(path, error)) from error
    except yaml.reader.ReaderError as error:
        raise StrategyError(
            f"{path}: not UTF-8 or UTF-16 text at position {error.position}: {error.reason}"
        ) from error
    if root is None:
        raise StrategyError(f"{path}: the strategy file is empty")
    return _from_yaml(root, str(path), Allowance(), 0)


def from_data(
    data: object, place: str = "strategy", allowance: Allowance | None = None, depth: int = 0
) -> Item:
    """The tree of nested mappings and lists; places read like `strategy['ops']`."""
    allowance = allowance or Allowance()
    _count(place, allowance, depth)

    def child(value: object, key: object) -> Item:
        return from_data(value, f"{place}[{key!r}]", allowance, depth + 1)

    if isinstance(data, Mapping):
        for key in data:
            if not isinstance(key, str | int):
                raise StrategyError(f"{place}: the key {key!r} must be a string")
        return _mapping(((child(k, k), child(v, k)) for k, v in data.items()), place, allowance)
    if isinstance(data, list | tuple):
        return Item([child(value, i) for i, value in enumerate(data)], place, allowance)
    if data is None or isinstance(data, str | numbers.Real | torch.device):
        return Item("null" if data is None else str(data), place, allowance)
    raise StrategyError(f"{place}: a strategy cannot hold a {type(data).__name__}")


class _Loader(yaml.BaseLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_YAML_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=parent.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_more_tokens(self) -> Any:
        try:
            return super().fetch_more_tokens()
        except (OverflowError, ValueError) as error:  # the scanner passes it to `chr` or `int`
            problem = "a number or an escape is out of range; in single quotes, \\ is plain text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark()) from error


def _syntax_message(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark, start = error.problem_mark, error.context_mark
    context = error.context and (f"{error.context} at line {start.line + 1}" if start else None)
    message = ", ".join(filter(None, [context, error.problem]))
    if "alias" in message:
        message += "; put a glob that starts with * in quotes"
    elif r"'\t'" in message:
        message += "; use spaces, not tabs"
    elif mark and "\N{NO-BREAK SPACE}" in (mark.buffer or ""):
        message += "; the file has no-break spaces, which YAML does not read as spaces"
    return f"{path}:{mark.line + 1 if mark else 1}: bad YAML: {message}"


def _from_yaml(node: yaml.Node, file: str, allowance: Allowance, depth: int) -> Item:
    place = f"{file}:{node.start_mark.line + 1}"
    _count(place, allowance, depth)
    if node.tag not in _TAGS:
        raise StrategyError(f"{place}: a strategy is plain data; remove the tag {node.tag!r}")

    def child(inner: yaml.Node) -> Item:
        return _from_yaml(inner, file, allowance, depth + 1)

    if isinstance(node, yaml.ScalarNode):
        return Item(node.value, place, allowance)
    if isinstance(node, yaml.SequenceNode):
        return Item([child(inner) for inner in node.value], place, allowance)
    own = _mapping(((child(key), child(value)) for key, value in node.value), place, allowance)
    pairs = {key.text("a key"): (key, value) for key, value in own.pairs("a mapping")}
    if "<<" in pairs:
        for base in pairs.pop("<<")[1].several():
            for key, value in base.pairs("a mapping to merge"):
                pairs.setdefault(key.text("a key"), (key, value))
    return Item(pairs, place, allowance)


def _mapping(pairs: Iterator[tuple[Item, Item]], place: str, allowance: Allowance) -> Item:
    found: dict[str, tuple[Item, Item]] = {}
    for key, value in pairs:
        text = key.text("a key (quote a name that has brackets)")
        if text in found:
            raise key.error(f"duplicate key {key}, first given at {found[text][0].place}")
        found[text] = key, value
    return Item(found, place, allowance)


def _count(place: str, allowance: Allowance, depth: int) -> None:
    allowance.spend(1, place)
    if depth > MAX_YAML_DEPTH:
        raise StrategyError(f"{place}: {_TOO_DEEP}, counting aliases")
