"""Every file of a folder, in one process."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ..data import Source, format_of, open_source
from ..errors import AnfoptError, BudgetError, DeviceError, InputError, PassError, StrategyError
from .adapting import Adapted
from .events import Listener
from .leaving import BlurredError
from .runner import Computed, Runner, Written
from .safety import Guarded, is_folder, is_path
from .settings import UsageError


class Item(NamedTuple):
    """The inputs that go together, and where their outputs go, both by name."""

    label: str
    sources: Mapping[str, Any]
    targets: Mapping[str, Path]


def items_of(
    sources: Mapping[str, Any],
    sinks: Mapping[str, Any],
    labels: bool,
    guarded: Sequence[Any],
    listener: Listener,
) -> list[Item]:
    """Files of several folders go together by their names. Any other input goes with them all."""
    listed = {
        name: _files(Path(os.path.expanduser(each)), listener)
        for name, each in sources.items()
        if is_folder(each)
    }
    folders = {name: _output_folder(target, sources) for name, target in sinks.items()}
    lead, *others = listed
    partners = {name: _by_stem(listed[name]) for name in others}
    for name, files in partners.items():
        for stem in sorted(files.keys() ^ _by_stem(listed[lead]).keys()):
            raise InputError(f"only one of {sources[lead]} and {sources[name]} has a file {stem!r}")
    items = [
        Item(
            str(file),
            {**sources, lead: file, **{name: partners[name][_stem(file)] for name in others}},
            {name: folder / _output_name(file, labels) for name, folder in folders.items()},
        )
        for file in listed[lead]
    ]
    owners: dict[Path, str] = {}
    guard = Guarded([*guarded, *(each for item in items for each in item.sources.values())])
    for item in items:
        for target in item.targets.values():
            if (owner := owners.setdefault(target, item.label)) != item.label:
                raise InputError(f"both {owner} and {item.label} would be written to {target}")
            guard.admit(target)
    for folder in folders.values():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {folder}: {error.strerror}") from error
    return items


def _files(folder: Path, listener: Listener) -> list[Path]:
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    files = [path for path in entries if format_of(path) and not is_folder(path)]
    inner = {path for path in entries if is_folder(path)}
    unknown = {*entries} - {*files} - inner
    for paths, why in ((unknown, "of no known format"), (inner, "since folders are not entered")):
        if names := sorted(path.name for path in paths):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            listener.note(f"{folder}: passed over {', '.join(names[:3])}{more}, {why}")
    if not files:
        raise InputError(f"{folder} holds no picture, volume, audio or array")
    return files


def _output_folder(target: Any, sources: Mapping[str, Any]) -> Path:
    if not is_path(target):
        raise InputError("the input is a folder, so the output must be the path of one")
    folder = Path(os.path.expanduser(target))
    is_file = format_of(folder) or folder.suffix.lower() == ".npz" or folder.exists()
    if is_file and not is_folder(folder):
        raise InputError(f"the input is a folder, so the output must be one, and {target} is not")
    for each in filter(is_folder, sources.values()):
        if folder.exists() and folder.samefile(os.path.expanduser(each)):
            raise InputError(f"cannot write to {target}: it is the input folder {each}")
    return folder


def _stem(file: Path) -> str:
    format = format_of(file)
    suffixes = [s for s in (format.suffixes if format else ()) if file.name.lower().endswith(s)]
    return file.name[: len(file.name) - max(map(len, suffixes), default=0)]


def _by_stem(files: Sequence[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if (other := found.setdefault(_stem(file), file)) != file:
            raise InputError(f"{other} and {file} have one name, so they cannot be paired")
    return found


def _output_name(file: Path, labels: bool) -> str:
    """JPEG would blur labels, and a Zarr folder is told by its suffix until it exists."""
    format = format_of(file)
    if format and labels and format.name == "JPEG":
        return f"{_stem(file)}.png"
    return f"{file.name}.zarr" if _stem(file) == file.name else file.name


class _Opened:
    """The sources of an item. A format without windows can be decoded ahead."""

    def __init__(self, item: Item) -> None:
        self.item, self.sources = item, dict[str, Source]()
        self.error: InputError | None = None
        self._decoding: Future[None] | None = None
        try:
            for name, each in item.sources.items():
                self.sources[name] = open_source(each)
        except InputError as error:
            self.error = error
        self._whole = [s for s in self.sources.values() if s.chunks == s.shape]
        self.held_bytes = sum(source.held_bytes for source in self._whole)

    def decode_in(self, pool: ThreadPoolExecutor) -> None:
        """A failure shows again when the file's turn comes."""
        self._decoding = pool.submit(self._decode)

    def _decode(self) -> None:
        for source in self._whole:
            source.read((slice(0, 1),) * len(source.shape))

    def close(self) -> None:
        if self._decoding:
            self._decoding.exception()
        for source in self.sources.values():
            source.close()


class FolderRun:
    """While one file is computed, the one before is encoded and the one after is decoded."""

    def __init__(self, runner: Runner, listener: Listener, items: Sequence[Item]) -> None:
        self._runner, self._listener, self._items = runner, listener, items
        self._pool = ThreadPoolExecutor(2, "anfopt-files")
        self._writing: tuple[Item, Computed, Future[None]] | None = None
        self._next: _Opened | None = None
        self.written: list[Written] = []
        self.failed: dict[str, str] = {}

    def run(self) -> None:
        with self._pool, ExitStack() as stack:
            stack.callback(self._forget_next)
            for index, item in enumerate(self._items):
                self._listener.advance(item.label, index, len(self._items))
                opened, self._next = self._next or _Opened(item), None
                try:
                    self._one(index, opened)
                except (DeviceError, PassError, StrategyError, UsageError):  # no file would do
                    raise
                except AnfoptError as error:
                    self._skip(item, error)
                finally:
                    opened.close()
            self._settle()

    def _one(self, index: int, opened: _Opened) -> None:
        item, runner, room = opened.item, self._runner, self._runner.planner.spare
        if opened.error:
            raise opened.error
        if index + 1 < len(self._items):
            self._next = _Opened(self._items[index + 1])
            if 0 < self._next.held_bytes <= room - self._held_by_writer():
                self._next.decode_in(self._pool)
            else:
                self._forget_next()
        targets = runner.targets(opened.sources, item.targets)
        job = self._adapted(opened, targets)
        if arrays := self._as_arrays(item, job, targets):
            job = runner.adapted(opened.sources, targets := targets | arrays)
        for note in job.notes:
            self._listener.note(f"{item.label}: {note}", once=note)

        def progress(share: float) -> None:
            self._listener.advance(item.label, index + share, len(self._items))

        reserved = room if self._next or self._writing else 0
        try:
            computed = runner.compute(job, targets, progress, reserved)
        except BudgetError:
            if not reserved:
                raise
            self._settle()
            self._forget_next()
            computed = runner.compute(job, targets, progress)
        self._settle()
        opened.close()
        self._writing = item, computed, self._pool.submit(computed.commit)
        if self._held_by_writer() > room:
            self._settle()

    def _adapted(self, opened: _Opened, targets: dict[int, Path]) -> Adapted:
        """Changes the `targets` of the model's own labels from JPEG to PNG."""
        while True:
            try:
                return self._runner.adapted(opened.sources, targets)
            except BlurredError as error:
                place = next(at for at, path in targets.items() if path == error.target)
                targets[place] = error.target.with_name(_output_name(error.target, labels=True))
                self._guard.admit(targets[place])

    def _as_arrays(self, item: Item, job: Adapted, targets: Mapping[int, Path]) -> dict[int, Path]:
        """Other targets for what the input's format cannot hold, such as a classifier's scores."""
        arrays = {}
        for place, product in job.products.items():
            format, shape = format_of(targets[place]), getattr(product.node.abstract, "shape", ())
            is_fixed = getattr(product.node.abstract, "is_static", False)
            refusal = format and format.refusal(shape if is_fixed else (), None, product.axes)
            if refusal:
                arrays[place] = path = targets[place].with_name(f"{Path(item.label).name}.npy")
                self._guard.admit(path)
                self._listener.note(f"{refusal}: writing {path}", once="arrays")
        return arrays

    @functools.cached_property
    def _guard(self) -> Guarded:
        guard = Guarded(each for item in self._items for each in item.sources.values())
        for target in (each for item in self._items for each in item.targets.values()):
            guard.admit(target)
        return guard

    def _forget_next(self) -> None:
        if self._next:
            self._next.close()
        self._next = None

    def _held_by_writer(self) -> int:
        return sum(sink.held_bytes for sink in self._writing[1].sinks) if self._writing else 0

    def _settle(self) -> None:
        """Wait for the file that is being written."""
        if self._writing:
            (item, computed, done), self._writing = self._writing, None
            try:
                done.result()
                self.written += computed.written
            except AnfoptError as error:
                self._skip(item, error)

    def _skip(self, item: Item, error: AnfoptError) -> None:
        self.failed[item.label] = str(error)
        self._listener.skip(item.label, str(error))
