"""What a run says as it goes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ..support.progress import shown_by
from ..support.text import printable


class Listener:
    """Writes lines with `say`, and moves a bar with `show`."""

    def __init__(self, say: Callable[[str], None], show: Callable[[str, float, int], None]) -> None:
        self._say, self.advance = say, show
        self._said: set[str] = set()
        self.notes: list[str] = []

    def note(self, text: str, once: str | None = None) -> None:
        """Of the notes that have the same `once`, only the first is printed."""
        self.notes.append(text)
        if (once or text) not in self._said:
            self._said.add(once or text)
            self._say(text)

    def skip(self, label: str, cause: str) -> None:
        self._say(f"skipped {label}: {cause}")


@contextmanager
def on_stderr() -> Iterator[Listener]:
    """A terminal gets a bar, which leaves nothing behind. A log gets a line for each file."""
    console = Console(file=sys.stderr)

    def say(text: str) -> None:
        console.out(printable(text), highlight=False)

    if not console.is_terminal:
        begun: set[str] = set()

        def log(label: str, done: float, count: int) -> None:
            if count > 1 and label not in begun:
                begun.add(label)
                say(f"[{int(done) + 1}/{count}] {label}")

        yield Listener(say, log)
        return
    columns = (
        BarColumn(),
        TextColumn("{task.fields[count]}"),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None, count="")

        def show(label: str, done: float, count: int) -> None:
            text = f"{int(done)}/{count}" if count > 1 else f"{done:.0%}"
            bar.update(task, description=printable(label), completed=done, total=count, count=text)

        with shown_by(lambda text: bar.update(task, description=printable(text))):
            yield Listener(say, show)
