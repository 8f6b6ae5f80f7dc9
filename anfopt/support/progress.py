"""Says what long work is doing, on a terminal and nowhere else."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

PATIENCE = 2.0
"""The seconds that work may take in silence."""


class _Line(NamedTuple):
    show: Callable[[str], None]
    texts: list[str]
    """What is being done, the innermost last."""


_line = contextvars.ContextVar[_Line | None]("line", default=None)


@contextlib.contextmanager
def doing(text: str) -> Iterator[None]:
    """Names the work in the block. The outermost one starts a spinner once it has taken long."""
    with contextlib.ExitStack() as stack:
        if _line.get() is None and _is_watched():
            stack.enter_context(shown_by(stack.enter_context(_late_spinner())))
        if line := _line.get():
            line.texts.append(text)
            stack.callback(_finish, line)
            line.show(text)
        yield


@contextlib.contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """In the block, work is shown by `show`. Yields a function that names the outermost step."""
    line = _Line(show, [""])

    def step(text: str) -> None:
        line.texts[0] = text
        show(text)

    token = _line.set(line)
    try:
        yield step
    finally:
        _line.reset(token)


def spinner(console: Console, takes_stderr: bool) -> Progress:
    """One line, which leaves nothing behind. Its text is not read as markup."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    return Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=takes_stderr,
    )


def _finish(line: _Line) -> None:
    line.texts.pop()
    if line.texts[-1]:
        line.show(line.texts[-1])


def _is_watched() -> bool:
    """Ranks share a terminal, so the first speaks for all."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    is_terminal = is_open and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal and os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def _late_spinner() -> Iterator[Callable[[str], None]]:
    from rich.console import Console

    display = spinner(Console(file=sys.stderr), takes_stderr=False)
    task, timer = display.add_task(""), threading.Timer(PATIENCE, display.start)
    try:
        timer.start()
        yield lambda text: display.update(task, description=f"anfopt: {text}")
    finally:
        timer.cancel()
        timer.join()
        if display.live.is_started:
            display.stop()
