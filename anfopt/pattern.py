"""Matching patterns of calls, and rewriting a graph by rules until none applies.

@rule(call("Neg", call("Neg", "x")))
def double_negation(m: Match) -> AnfNode:
    return m["x"]
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar, cast

import attrs

from .editor import Editor
from .ir import AnfNode, CNode, FuncGraph, Primitive, ValueNode, graph_of, weight_of

__all__ = ["Match", "Pattern", "Rule", "call", "const", "either", "rewrite", "rule"]

T = TypeVar("T")
Kind: TypeAlias = type | str | tuple[type | str, ...]
"""Which calls: a class of primitive (or FuncGraph), a `type_name`, or a tuple of these."""


class Match:
    """What a rule is given: the matched `node` of `graph`, and the captured nodes as `m[name]`."""

    def __init__(self, sweep: _Sweep, node: CNode) -> None:
        self.node, self.graph, self.editor = node, sweep.graph, sweep.editor
        self.captured: dict[str, AnfNode] = {}
        self._sweep = sweep
        self._replaced = 0

    def __getitem__(self, name: str) -> AnfNode:
        return self.captured[name]

    def call(self, name: str) -> CNode:
        """A node that `call(..., name=name)` captured."""
        return cast(CNode, self.captured[name])

    def uses(self, node: AnfNode) -> int:
        """How many times a node is read."""
        return len(self.editor.manager.node_users.get(node, ()))

    def memo(self, make: Callable[[Match], T]) -> T:
        """`make(self)`, called once in each sweep over a graph: for tables and analyses."""
        if make not in self._sweep.memos:
            self._sweep.memos[make] = make(self)
        return cast(T, self._sweep.memos[make])

    def replace(self, old: CNode, new: AnfNode, *, also: Sequence[CNode] = ()) -> bool:
        """Replace any call now, and say whether that was safe."""
        edit = self.editor.replace(old, new, also=also)
        if edit is not None:
            self._replaced += 1
            self._sweep.visit(old, edit.added, edit.touched)
        return edit is not None


class Pattern:
    """Made by `call`, `const` and `either`. Where one is expected, a string captures any node."""

    __slots__ = ()

    def matches(self, node: AnfNode, match: Match) -> bool:
        raise NotImplementedError

    def admits(self, node: CNode) -> bool:
        """False if no call of this one's class and type name can match."""
        return True


def _capture(name: str | None, node: AnfNode, match: Match) -> bool:
    return name is None or match.captured.setdefault(name, node) is node


def _matches(pattern: Pattern | str, node: AnfNode, match: Match) -> bool:
    if isinstance(pattern, str):
        return _capture(pattern, node, match)
    return pattern.matches(node, match)


def _attempt(pairs: Iterable[tuple[Pattern | str, AnfNode]], match: Match) -> bool:
    """Match all the pairs, or capture nothing."""
    count = len(match.captured)
    if all(_matches(pattern, node, match) for pattern, node in pairs):
        return True
    while len(match.captured) > count:
        match.captured.popitem()
    return False


@attrs.frozen
class _Call(Pattern):
    kinds: tuple[type | str, ...]
    operands: tuple[Pattern | str, ...]
    more: bool
    name: str | None
    once: bool
    commutes: bool
    where: Callable[[CNode], object] | None

    def admits(self, node: CNode) -> bool:
        return any(
            node.type_name == kind if isinstance(kind, str) else isinstance(node.callee, kind)
            for kind in self.kinds
        )

    def matches(self, node: AnfNode, match: Match) -> bool:
        if not isinstance(node, CNode) or not self.admits(node):
            return False
        args, count = node.args, len(self.operands)
        if len(args) < count or (len(args) > count and not self.more):
            return False
        if (self.once and match.uses(node) != 1) or (self.where and not self.where(node)):
            return False
        orders = (args, args[::-1]) if self.commutes else (args,)
        return _capture(self.name, node, match) and any(
            _attempt(zip(self.operands, order, strict=False), match) for order in orders
        )


@attrs.frozen
class _Const(Pattern):
    name: str | None

    def matches(self, node: AnfNode, match: Match) -> bool:
        fixed = weight_of(node) or (isinstance(node, ValueNode) and not graph_of(node))
        return bool(fixed) and _capture(self.name, node, match)


@attrs.frozen
class _Either(Pattern):
    options: tuple[Pattern | str, ...]

    def admits(self, node: CNode) -> bool:
        return any(isinstance(each, str) or each.admits(node) for each in self.options)

    def matches(self, node: AnfNode, match: Match) -> bool:
        return any(_attempt([(option, node)], match) for option in self.options)


def call(
    kind: Kind = (Primitive, FuncGraph),
    *operands: Pattern | str | EllipsisType,
    name: str | None = None,
    once: bool = False,
    commutes: bool = False,
    where: Callable[[CNode], object] | None = None,
) -> Pattern:
    """A call of this `kind`. A last operand `...`, or no operands, allows any further ones.

    `once` asks that it has one use, `commutes` also tries the operands in reverse, and `where`
    tests the node. A name that occurs twice in a pattern must capture the same node.
    """
    more = not operands or operands[-1] is ...
    listed = tuple(each for each in operands if not isinstance(each, EllipsisType))
    if ... in operands[:-1]:
        raise ValueError("`...` can only be the last operand of a pattern")
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return _Call(kinds, listed, more, name, once, commutes, where)


def const(name: str | None = None) -> Pattern:
    """A weight, a Python scalar or None."""
    return _Const(name)


def either(*options: Pattern | str) -> Pattern:
    """The first of the patterns that matches."""
    return _Either(options)


@attrs.frozen(eq=False)
class Rule:
    """A pattern, and a function that returns what replaces a match, or None to leave it."""

    pattern: Pattern
    function: Callable[[Match], AnfNode | None]
    label: str


def rule(pattern: Pattern, label: str = "") -> Callable[[Callable[[Match], AnfNode | None]], Rule]:
    """Decorator that makes a Rule. `label`, else the function's name, counts it in the report."""
    return lambda function: Rule(pattern, function, label or function.__name__.replace("_", " "))


def rewrite(editor: Editor, rules: Sequence[Rule]) -> Counter[Rule]:
    """Apply the first rule that fits each call, until none fits any; count what each replaced.

    Calls are visited in execution order, and again when a replacement touches them. Rules must
    make progress: two that undo each other never end.
    """
    counts: Counter[Rule] = Counter()
    while True:
        total = counts.total()
        for graph in editor.open_graphs():
            if graph in editor.manager.func_graphs:
                _Sweep(editor, graph).run(rules, counts)
        if counts.total() == total:
            return counts


class _Sweep:
    def __init__(self, editor: Editor, graph: FuncGraph) -> None:
        self.editor, self.graph = editor, graph
        self.memos: dict[Hashable, Any] = {}
        self._queue = deque(graph.cnodes())
        self._queued, self._own = set(self._queue), set(self._queue)

    def visit(self, old: CNode, first: list[CNode], later: list[CNode]) -> None:
        if old not in self._own:  # another graph's next sweep will see it
            return
        self._own.update(first)
        self._queue.extendleft(reversed(first))
        self._queued.update(first)
        for node in later:
            if node in self._own and node not in self._queued:
                self._queued.add(node)
                self._queue.append(node)

    def run(self, rules: Sequence[Rule], counts: Counter[Rule]) -> None:
        editor, alive = self.editor, self.editor.manager.node_users
        by_kind: dict[tuple[type, str], list[Rule]] = {}
        editor.enter(self.graph)
        while self._queue:
            node = self._queue.popleft()
            self._queued.discard(node)
            if node not in alive or editor.is_frozen(node):
                continue
            kind = type(node.callee), node.type_name
            if kind not in by_kind:
                by_kind[kind] = [each for each in rules if each.pattern.admits(node)]
            match = Match(self, node)
            for each in by_kind[kind]:
                match.captured.clear()
                if each.pattern.matches(node, match) and (new := each.function(match)):
                    match.replace(node, new)
                if match._replaced:
                    counts[each] += match._replaced
                    break
        editor.leave()
