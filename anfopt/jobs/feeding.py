"""How a source's axes and channels become those of a model's input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

from attrs import frozen

from ..data import Source, format_of
from ..errors import InputError
from .layouts import FEW, Layout
from .settings import Reading

Mixing: TypeAlias = Literal["same", "repeat", "luma", "each"]
LayoutFor: TypeAlias = Callable[[int | None, int], Layout]
"""From the data's spatial axes, if their number is known, and its rank."""

_SPACE = {0: "", 1: "T", 2: "YX", 3: "ZYX", 4: "TZYX"}
_MOST_APART = 8
"""How many channels of audio are run one by one."""


@frozen
class Feed:
    source: Source
    reading: Reading
    layout: Layout
    axes: str | None
    """A letter for each axis of the source."""
    order: tuple[int | None, ...]
    """The source's axis for each of the model's."""
    channels: int
    """How many of the source's are used, from the first."""
    mixing: Mixing = "same"
    is_plain: bool = False
    """Whether the source is an array in the model's own layout."""
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the model's input, before padding."""
        sizes = [1 if axis is None else self.source.shape[axis] for axis in self.order]
        if self.layout.channel is not None and not self.is_plain:
            sizes[self.layout.channel] = self.layout.channels or self.channels
        return tuple(sizes)

    @property
    def copies(self) -> int:
        """How many times the model runs."""
        return self.channels if self.mixing == "each" else 1


def feed_of(source: Source, reading: Reading, layout_for: LayoutFor) -> Feed:
    rank, axes, notes = len(source.shape), reading.letters or source.axes, []
    if axes is None:
        layout = layout_for(None, rank)
        if rank == len(layout.dims):
            return _plain(source, reading, layout)
        axes = _guessed(source, layout)
        notes.append(f"its axes are taken as {axes} (--axes)")
    if len(axes) != rank:
        raise InputError(f"--axes {reading.axes} names {len(axes)} axes, and {_it(source)}")
    spatial = [at for at, letter in enumerate(axes) if letter not in "NC"]
    if _reorders(source, reading):
        assert source.axes is not None
        pairs = zip(source.axes, axes, strict=True)
        spatial = [source.axes.index(axes[at]) for at in spatial]
        axes = "".join(given if given in "NC" else own for own, given in pairs)
        notes.append(f"the model gets its axes in the order {reading.axes}")
    long = [at for at in spatial if source.shape[at] > 1 or axes[at] in "XY"]
    layout = layout_for(len(long) or len(spatial), rank)
    depth = axes.find("Z")
    for at in sorted(set(spatial) - set(long), key=lambda at: at == depth):
        if len(spatial) > len(layout.spatial):
            spatial.remove(at)
    if len(spatial) != len(layout.spatial):
        raise InputError(_other_space(source, axes, len(spatial), layout))
    order: dict[int | None, int] = dict(zip(layout.spatial, spatial, strict=True))
    sizes = dict(zip(axes, source.shape, strict=True))
    batch = layout.channel if layout.batch is None and "C" not in axes else layout.batch
    if sizes.get("N", 1) > 1 and (
        batch is None or (batch != layout.batch and layout.channels != 1)
    ):
        raise InputError(f"the model takes no batch, and {_it(source)} with the axes {axes}")
    order |= {at: axes.index(a) for a, at in (("C", layout.channel), ("N", batch)) if a in axes}
    channels, mixing = _matched(source, axes, layout.channels, notes)
    if layout.channel is None and "C" in axes:
        order[None] = axes.index("C")
    places = tuple(order.get(axis) for axis in range(len(layout.dims)))
    if source.axes and not reading.axes and len(spatial) > 2:
        notes.append(f"the model gets its axes in the order {''.join(axes[a] for a in spatial)}")
    axes = _file_letters(source, axes)
    return Feed(source, reading, layout, axes, places, channels, mixing, notes=tuple(notes))


def _plain(source: Source, reading: Reading, layout: Layout) -> Feed:
    letters = dict(zip(layout.spatial, _SPACE.get(len(layout.spatial), ""), strict=False))
    letters |= {at: a for a, at in (("C", layout.channel), ("N", layout.batch)) if at is not None}
    rank = len(layout.dims)
    axes = "".join(letters[at] for at in range(rank)) if len(letters) == rank else None
    channels = 1 if layout.channel is None else source.shape[layout.channel]
    if layout.spatial and layout.channels not in (None, channels):
        raise InputError(
            f"{_it(source)}, and the model takes {axes} with {layout.channels} channels: "
            "if its axes are in another order, name them with --axes"
        )
    return Feed(source, reading, layout, axes, tuple(range(rank)), channels, is_plain=True)


def _guessed(source: Source, layout: Layout) -> str:
    """The letters of an array that has none, and not the model's rank."""
    space, shape = _SPACE.get(len(layout.spatial), ""), source.shape
    if space and len(shape) == len(space):
        return space
    if not space and len(shape) == 1 and layout.channel is not None:
        return "C"
    options = (
        {f"C{space}": shape[0], f"{space}C": shape[-1]} if len(shape) == len(space) + 1 else {}
    )
    fitting = [axes for axes, size in options.items() if size == layout.channels]
    if len(space) == 1 or layout.channels != 1:  # else they may be the slices of a volume
        fitting = fitting or [axes for axes, size in options.items() if size <= FEW]
    if space and len(fitting) == 1:
        return fitting[0]
    examples = " or ".join(f"--axes {axes}" for axes in [*options, f"N{space}"])
    wanted = "x".join(str(n) if isinstance(n, int) else "?" for n in layout.dims)
    raise InputError(
        f"{_it(source)}, and the model takes {wanted}: say what its axes are"
        + (f", with {examples}" if options and space else " with --axes")
    )


def _reorders(source: Source, reading: Reading) -> bool:
    """Whether --axes gives the file's own spatial axes in another order."""
    spatial = [at for at, letter in enumerate(reading.letters or "") if letter not in "NC"]
    if not (source.axes and reading.axes):
        return False
    own, given = ([axes[at] for at in spatial] for axes in (source.axes, reading.axes))
    return own != given and sorted(own) == sorted(given)


def _file_letters(source: Source, axes: str) -> str:
    """An axis that stays spatial keeps the file's letter, by which its metadata goes."""
    pairs = zip(source.axes or axes, axes, strict=True)
    kept = "".join(given if {own, given} & {*"NC"} else own for own, given in pairs)
    return kept if len(set(kept)) == len(kept) else axes


def _other_space(source: Source, axes: str, count: int, layout: Layout) -> str:
    wanted = len(layout.spatial)
    text = f"{_it(source)} with the axes {axes}, and the model slides along {wanted}"
    stacked = next((letter for letter in "TZ" if letter in axes), None)
    if count != wanted + 1 or not stacked:
        return f"{text}, not {count}: if the letters are wrong, give them with --axes"
    options = {"as a batch": "N", "as channels": "C"}
    hints = [
        f"--axes {axes.replace(stacked, a)} {how}" for how, a in options.items() if a not in axes
    ]
    if axes == "ZYX" and source.shape[-1] == layout.channels:  # an array that was saved as pages
        return f"{text}: if its last axis is channels, pass --axes YXC; or else {hints[0]}"
    return f"{text}: take {stacked} with {', or '.join(hints) or '--axes'}"


def _matched(source: Source, axes: str, wanted: int | None, notes: list[str]) -> tuple[int, Mixing]:
    given = source.shape[axes.index("C")] if "C" in axes else 1
    if wanted in (None, given):
        return given, "same"
    format, channels = format_of(source.name), given
    is_audio = set(axes) <= {*"NTC"}
    if source.meta.alpha and given in (2, 4):
        notes.append("its alpha channel is left out")
        channels -= 1
    if channels == wanted:
        return channels, "same"
    if channels == 1 and wanted == (2 if is_audio else 3):
        notes.append(f"its one channel is repeated for the model's {wanted}")
        return 1, "repeat"
    if wanted == 1 and is_audio and channels <= _MOST_APART:
        notes.append(f"the model takes one channel, so each of its {channels} is run on its own")
        return channels, "each"
    if (wanted, channels) == (1, 3) and format and format.kind == "picture":
        notes.append("its colours are mixed to grey, as 0.299 R + 0.587 G + 0.114 B")
        return 3, "luma"
    hint = "name its axes with --axes if they are mistaken, or save just the model's channels"
    if wanted == 1 and "N" not in axes:
        hint = f"run each on its own with --axes {axes.replace('C', 'N')}"
    raise InputError(f"{source.name} has {given} channels, and the model takes {wanted}: {hint}")


def _it(source: Source) -> str:
    return f"{source.name} is {'x'.join(map(str, source.shape)) or 'one number'}"
