"""The keywords of `anfopt.compile`, which are also the options of the backend."""

from __future__ import annotations

from typing import Literal

import attrs

from ..api import StrategyLike, require_one_process
from ..errors import InputError
from ..pipeline.arguments import default_device
from ..strategy.file import load_strategy
from ..strategy.model import Strategy
from ..support.sizes import AUTO, parse_budget


def _require_count(_: object, field: attrs.Attribute[int], value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{field.name} must be a positive whole number, not {value!r}")


def _require_bool(_: object, field: attrs.Attribute[bool], value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{field.name} must be True or False, not {value!r}")


def _strategy(given: StrategyLike) -> Strategy:
    strategy = load_strategy(given)
    require_one_process(strategy)
    return strategy


@attrs.frozen(kw_only=True)
class Settings:
    max_memory: int | Literal["auto"] | None = attrs.field(default=None, converter=parse_budget)
    device: str | None = attrs.field(
        default=None, converter=attrs.converters.optional(default_device)
    )
    strategy: Strategy | None = attrs.field(
        default=None, converter=attrs.converters.optional(_strategy)
    )
    max_plans: int = attrs.field(default=8, validator=_require_count)
    tune: bool = attrs.field(default=False, validator=_require_bool)

    @property
    def call_budget(self) -> int | None:
        """What the graphs of one call share. With "auto", each is planned for what is free."""
        return None if self.max_memory == AUTO else self.max_memory
