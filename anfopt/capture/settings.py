"""The keywords of `anfopt.compile`, which are also the options of the backend."""

from __future__ import annotations

import attrs

from ..errors import InputError
from ..pipeline.arguments import default_device
from ..strategy.file import load_strategy
from ..strategy.model import Strategy
from ..support.sizes import parse_size


def _require_count(_: object, field: attrs.Attribute[int], value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{field.name} must be a positive whole number, not {value!r}")


def _require_bool(_: object, field: attrs.Attribute[bool], value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{field.name} must be True or False, not {value!r}")


@attrs.frozen(kw_only=True)
class Settings:
    max_memory: int | None = attrs.field(
        default=None, converter=attrs.converters.optional(parse_size)
    )
    device: str | None = attrs.field(
        default=None, converter=attrs.converters.optional(default_device)
    )
    strategy: Strategy | None = attrs.field(
        default=None, converter=attrs.converters.optional(load_strategy)
    )
    max_plans: int = attrs.field(default=8, validator=_require_count)
    tune: bool = attrs.field(default=False, validator=_require_bool)
