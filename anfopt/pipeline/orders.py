"""What a dynamic graph records for the tuned runtime, which plans it for the size of each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
from attrs.validators import ge, in_, instance_of, optional

from ..errors import AnfoptError, ModelError
from ..ir import FuncGraph
from ..passbase import Pass
from ..strategy.file import load_strategy, strategy_data
from ..strategy.model import Strategy
from ..support.sizes import format_size
from .running import DEFAULT_PASSES, make_pass
from .sizes import Sizes, described

KEY = "orders"
VERSION = 1

SPLITTING = DEFAULT_PASSES[1:]
"""The passes that need fixed sizes, and so run for each."""


@attrs.frozen
class Orders:
    """The settings of `optimize` that apply at every size. The default is to plan for speed.

    `plan` holds `max_memory` at `max_shape`.
    """

    strategy: Strategy | None = None
    max_memory: int | None = attrs.field(
        default=None, validator=optional([instance_of(int), ge(1)])
    )
    max_shape: Sizes = attrs.field(factory=dict)
    mapped_outputs: bool = attrs.field(default=False, validator=in_((False, True)))
    passes: Sequence[Pass] = attrs.field(factory=lambda: [*map(make_pass, SPLITTING)])
    plan: Strategy | None = None

    @classmethod
    def of(cls, graph: FuncGraph) -> Orders:
        if KEY not in graph.attrs:
            return cls()
        try:
            fields = dict(graph.attrs[KEY])
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"they have version {version}; anfopt reads {VERSION}")
            return cls(**{key: _READERS[key](value) for key, value in fields.items()})
        except (AnfoptError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = error.args[0] if error.args else error
            raise ModelError(
                f"the budget and the strategy stored in {graph.name!r} cannot be read: {cause}"
            ) from error

    @property
    def summary(self) -> str:
        aims = ["by its strategy"] if self.strategy else []
        if self.max_memory:
            aims.append(f"within {format_size(self.max_memory)} up to {described(self.max_shape)}")
        return ", ".join(aims) or "for speed"

    def recorded_in(self, graph: FuncGraph) -> FuncGraph:
        fields = {
            "version": VERSION,
            "strategy": self.strategy and strategy_data(self.strategy),
            "max_memory": self.max_memory,
            "max_shape": {name: list(sizes) for name, sizes in self.max_shape.items()},
            "mapped_outputs": self.mapped_outputs,
            "passes": list(map(_spelt, self.passes)),
            "plan": self.plan and strategy_data(self.plan),
        }
        stored = {key: value for key, value in fields.items() if value}
        return FuncGraph(graph.name, graph.parameters, graph.output, graph.attrs | {KEY: stored})


def has_orders(graph: FuncGraph) -> bool:
    return KEY in graph.attrs


def without_orders(graph: FuncGraph) -> FuncGraph:
    if KEY not in graph.attrs:
        return graph
    kept = {key: value for key, value in graph.attrs.items() if key != KEY}
    return FuncGraph(graph.name, graph.parameters, graph.output, kept)


def _spelt(each: Pass) -> str:
    options = attrs.asdict(each) if attrs.has(type(each)) else {}  # type: ignore[arg-type]
    return f"{each.name}:{','.join(f'{key}={value}' for key, value in options.items())}"


def _pass(spec: str) -> Pass:
    """A file cannot have a plugin loaded."""
    if spec.partition(":")[0] not in SPLITTING:
        raise ValueError(f"{spec[:100]!r} is not a pass that splits")
    return make_pass(spec)


def _strategy(data: Any) -> Strategy:
    """A file cannot have another one read."""
    return load_strategy({**data})


_READERS: dict[str, Any] = {
    "strategy": _strategy,
    "max_memory": lambda size: size,
    "max_shape": lambda shapes: {name: tuple(map(int, sizes)) for name, sizes in shapes.items()},
    "mapped_outputs": lambda flag: flag,
    "passes": lambda specs: [*map(_pass, specs)],
    "plan": _strategy,
}
