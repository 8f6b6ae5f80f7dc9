"""A bounded cache for things that take long to make."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Recent(Generic[V]):
    """The `most` values that were used last. Threads make them one at a time, and each only once;
    a thread whose value is there does not wait for that."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self._looking, self._making = threading.Lock(), threading.RLock()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        if found := self._found(key):
            return found[0]
        with self._making:
            if found := self._found(key):
                return found[0]
            value = make()  # before the oldest goes, with which it may have parts in common
            with self._looking:
                self._values[key] = value
                if len(self._values) > self._most:
                    self._values.popitem(last=False)
            return value

    def values(self) -> list[V]:
        """The one that was used last comes last."""
        with self._looking:
            return list(self._values.values())

    def _found(self, key: Hashable) -> tuple[V] | None:
        with self._looking:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return (self._values[key],)
