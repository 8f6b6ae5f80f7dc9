"""Writing to the terminal. Nothing is read as markup, and nothing is cut to fit a pipe."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console

from ..support.progress import shown_by, spinner
from ..support.text import printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has left, as `head` does: finish the job in silence."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


_out = _Console()
_err = _Console(stderr=True)


def say(text: str = "", style: str | None = None) -> None:
    _out.out(printable(text), style=style, highlight=False)


def complain(text: str) -> None:
    _err.out(printable(text), highlight=False)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Print one line a row. The first `left` columns align left, the others right."""
    lines = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(index: int, cell: str) -> str:
        space = " " * (widths[index] - cell_len(cell))
        return cell + space if index < left else space + cell

    head, *body = ("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)
    say(head, "bold")
    if body:
        say("\n".join(body))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that names the present step: on a spinner, or a line each in a log."""
    if not _err.is_terminal:
        yield lambda step: complain(f"{step}...")
        return
    with spinner(_err, takes_stderr=True) as display:
        task = display.add_task("")
        with shown_by(lambda text: display.update(task, description=printable(text))) as step:
            yield step
