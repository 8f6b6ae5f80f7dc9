"""How data is to be read and written: the flags of `anfopt run`, checked."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from attrs import frozen

from ..data.base import DType
from ..errors import InputError
from ..support.suggest import did_you_mean

Numbers: TypeAlias = float | str | Sequence[float]

_SYNONYMS = str.maketrans("DHWLBS", "ZYXTNC")


class UsageError(InputError):
    """The flags do not suit the model, whatever the data."""


@frozen
class Reading:
    """For one input. The model sees `(x * scale - mean) / std`."""

    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    axes: str | None = None
    """As it was typed, in upper case."""

    @property
    def scales(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)

    @property
    def letters(self) -> str | None:
        return self.axes and self.axes.translate(_SYNONYMS)


@frozen
class Settings:
    """`scale`, `mean`, `std` and `axes` map names of inputs to values; "" stands for the others."""

    scale: Mapping[str, float]
    mean: Mapping[str, tuple[float, ...]]
    std: Mapping[str, tuple[float, ...]]
    axes: Mapping[str, str]
    argmax: bool
    dtype: DType | None
    any_size: bool = False
    """The user's word that a model which was exported at one size works nothing out from it."""

    @classmethod
    def of(
        cls,
        scale: Any = None,
        mean: Any = None,
        std: Any = None,
        axes: Any = None,
        argmax: Any = False,
        dtype: Any = None,
        any_size: Any = False,
    ) -> Settings:
        for name, value in (("argmax", argmax), ("any_size", any_size)):
            if not isinstance(value, bool):
                raise InputError(f"{name} must be True or False, not {value!r}")
        return cls(
            {name: _scale(value) for name, value in _by_name(scale)},
            {name: _numbers("--mean", value) for name, value in _by_name(mean)},
            {name: _numbers("--std", value, nonzero=True) for name, value in _by_name(std)},
            {name: _axes(value) for name, value in _by_name(axes)},
            argmax,
            None if dtype is None else _dtype(dtype),
            any_size,
        )

    def readings(self, ranks: Mapping[str, int]) -> dict[str, Reading]:
        """For the inputs that have these ranks. A value with no name is for those of the highest:
        the pictures, and not the strength or the time step that comes with them."""
        flags = {"scale": self.scale, "mean": self.mean, "std": self.std, "axes": self.axes}
        found: dict[str, dict[str, Any]] = {name: {} for name in ranks}
        for flag, values in flags.items():
            for name in values.keys() - {""} - ranks.keys():
                raise UsageError(f"--{flag}: there is no input {name!r}{did_you_mean(name, ranks)}")
            for name, rank in ranks.items():
                shared = values.get("") if rank == max(ranks.values()) else None
                found[name][flag] = values.get(name, shared)
        return {name: Reading(**values) for name, values in found.items()}


def _by_name(value: Any) -> list[tuple[str, Any]]:
    pairs = value.items() if isinstance(value, Mapping) else [("", value)]
    return [(name, each) for name, each in pairs if each is not None]


def _numbers(flag: str, value: Any, nonzero: bool = False) -> tuple[float, ...]:
    try:
        if isinstance(value, str):
            numbers = tuple(map(_number, value.split(",")))
        else:
            numbers = tuple(np.asarray(value, float).ravel().tolist())
    except (ArithmeticError, TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{flag} takes numbers such as 0.5 or 1/255, not {value!r}")
    if nonzero and 0 in numbers:
        raise InputError(f"{flag} cannot be 0")
    return numbers


def _number(text: str) -> float:
    above, slash, below = text.partition("/")
    return float(Fraction(float(above)) / Fraction(float(below))) if slash else float(above)


def _scale(value: Any) -> float:
    number, *more = _numbers("--scale", value, nonzero=True)
    if more:
        raise InputError("--scale takes one number: --std can differ between channels")
    return number


def _axes(value: Any) -> str:
    letters = str(value).upper().translate(_SYNONYMS)
    if not re.fullmatch("[NCTZYX]+", letters) or len(set(letters)) < len(letters):
        raise InputError(
            f"--axes takes a letter for each axis, as in YXC or CZYX, not {value!r}: X, Y and Z "
            "(or W, H and D) for space, T for time, C for channels and N for a batch"
        )
    return str(value).upper()


def _dtype(value: Any) -> DType:
    name = str(value).removeprefix("torch.")
    try:
        dtype: DType = np.dtype(name if name != str(value) else value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(f"--dtype takes a type such as uint8, int16 or float32, not {value!r}")
    return dtype.newbyteorder("=")
