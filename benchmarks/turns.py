"""Engines in processes of their own that stay loaded, so that their calls can take turns."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any, Self

import attrs

from anfopt.check.measure import Job, Measurement, Session
from anfopt.errors import ModelError

_SETTLE = 0.1
"""Seconds before a turn, in which the threads of the engine before it stop spinning."""

_sessions: dict[str, Session] = {}
"""In an engine's process."""


class Engines:
    """By the name of their jobs. A name that is loaded again keeps its process unless stopped."""

    def __init__(self) -> None:
        self._pools: dict[str, Executor] = {}
        self._loading: dict[str, Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(list(self._pools))

    def load(self, job: Job) -> None:
        """Returns at once: engines load side by side."""
        if job.name not in self._pools:
            self._pools[job.name] = _new_process()
        self._loading[job.name] = self._pools[job.name].submit(_load, job)

    def wait(self) -> None:
        """Until nothing is loading."""
        while self._loading:
            _result(*self._loading.popitem())

    def stop(self, names: Iterable[str]) -> None:
        for name in names:
            self._pools.pop(name).shutdown(cancel_futures=True)

    def trial(self, name: str) -> Measurement:
        """One call out of turn. Its memory counts towards the engine's, and its time does not."""
        self._ask(name, _turn, 0)
        return self._ask(name, _figures, False)

    def measure(self, rounds: dict[str, int], turn: float = 0) -> dict[str, Measurement]:
        """Each engine takes this many turns, of one call or of `turn` seconds.

        Outputs are compared in the same order, so the engine that keeps the reference comes first.
        """
        times: dict[str, list[float]] = {name: [] for name in rounds}
        for number in range(max(rounds.values(), default=0)):
            for name in (name for name, count in rounds.items() if number < count):
                time.sleep(_SETTLE)
                times[name].append(self._ask(name, _turn, turn))
        return {
            name: attrs.evolve(self._ask(name, _figures, True), seconds=min(taken))
            for name, taken in times.items()
        }

    def _ask(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        self.wait()
        return _result(name, self._pools[name].submit(function, name, *args))


def _new_process() -> Executor:
    """Forked from one that has imported torch and run nothing, which saves seconds each time."""
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload([__name__, "anfopt.check.engines"])
    return ProcessPoolExecutor(1, context)


def _result(name: str, future: Future[Any]) -> Any:
    try:
        return future.result()
    except BrokenExecutor as error:
        raise ModelError(f"measuring {name} ended early, perhaps for lack of memory") from error
    except Exception as error:
        raise ModelError(f"measuring {name} failed: {type(error).__name__}: {error}") from error


def _load(job: Job) -> None:
    _sessions.pop(job.name, None)
    _sessions[job.name] = Session(job)


def _turn(name: str, seconds: float) -> float:
    taken = [_sessions[name].call()]
    while sum(taken) < seconds:
        taken.append(_sessions[name].call())
    return min(taken)


def _figures(name: str, compare: bool) -> Measurement:
    return _sessions[name].measurement(compare)
