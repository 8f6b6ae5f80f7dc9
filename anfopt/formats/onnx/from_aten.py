from __future__ import annotations

from typing import Any

from ...ops import Foreign
from .emitter import Scope


def is_convertible(op: Foreign) -> bool:
    return False


def encode_foreign(out: Scope, op: Foreign, args: list[Any]) -> Any:
    raise NotImplementedError
