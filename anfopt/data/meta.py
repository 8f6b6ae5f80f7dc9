"""What a file says beside its values, and how that follows a change of grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from attrs import evolve, field, frozen

Matrix: TypeAlias = tuple[tuple[float, ...], ...]
"""4 by 4, from (x, y, z, 1) in indices, which are at pixel centres, to the world."""

Flavour: TypeAlias = Literal[
    "ome-tiff", "imagej", "zarr2", "ome-zarr-0.4", "ome-zarr-0.5", "24-bit"
]

METRES = {
    "angstrom": 1e-10,
    "picometer": 1e-12,
    "nanometer": 1e-9,
    "micrometer": 1e-6,
    "millimeter": 1e-3,
    "centimeter": 1e-2,
    "inch": 0.0254,
    "meter": 1.0,
    "kilometer": 1e3,
}


class Step(NamedTuple):
    """Along one axis and between pixel centres, `input = step * output + offset`.

    Twice the resolution is `Step(0.5, -0.25)`, and a crop of 8 pixels `Step(1, 8)`.
    """

    step: float = 1.0
    offset: float = 0.0


Grid: TypeAlias = Mapping[str, Step]
"""By the letter of the axis. An axis that is left out stays as it is."""


@frozen
class Ruler:
    """Along one axis, the centre of pixel `i` is at `origin + i * size`."""

    size: float
    unit: str | None = None
    """As OME-Zarr spells it, such as "micrometer"."""
    origin: float = 0.0

    def size_in(self, unit: str) -> float | None:
        """None unless both units are lengths."""
        if self.unit in METRES and unit in METRES:
            return self.size * (METRES[self.unit] / METRES[unit])
        return None


@frozen
class Geo:
    """A place on the Earth, as GeoTIFF gives it. Positions are indices, at pixel centres."""

    matrix: Matrix | None = None
    points: tuple[tuple[float, ...], ...] = ()
    """Ground control points: column, row, layer, then x, y and z in the world."""
    keys: tuple[int, ...] = ()
    """With `doubles` and `text`, the CRS: GeoTIFF's three tags, as they were."""
    doubles: tuple[float, ...] = ()
    text: bytes = b""
    rpc: tuple[float, ...] = ()
    """A satellite's camera model, as in its TIFF tag."""

    def key(self, number: int) -> int | None:
        """The value of a GeoTIFF key that is one short number."""
        entries = zip(self.keys[4::4], self.keys[5::4], self.keys[7::4], strict=False)
        return next((value for key, place, value in entries if (key, place) == (number, 0)), None)


@frozen
class Space:
    """One of NIfTI's two affines, and the code that says which space it leads to."""

    matrix: Matrix
    code: int


@frozen
class Meta:
    """A sink writes what its format can hold, and what fits its shape and dtype."""

    rulers: Mapping[str, Ruler] = field(factory=dict)
    """The size of a pixel or voxel, by the letter of the axis."""
    geo: Geo | None = None
    qform: Space | None = None
    sform: Space | None = None
    nodata: float | None = None
    """A stored value. `moved` keeps it; the caller sets the one that the output uses."""
    sample_rate: float | None = None
    profile: bytes | None = field(default=None, repr=False)
    """ICC."""
    orientation: int = 1
    """As EXIF numbers them: how a viewer has to turn the values that `read` gives."""
    alpha: bool = False
    """Whether the last of two or four channels is opacity."""
    flavour: Flavour | None = None
    """The input's kind within its format, which an output of that format follows."""

    def profile_for(self, channels: int) -> bytes | None:
        """The profile, if it is one for grey or RGB pictures of so many channels."""
        space = {1: b"GRAY", 2: b"GRAY", 3: b"RGB ", 4: b"RGB "}.get(channels)
        return self.profile if self.profile and self.profile[16:20] == space else None

    def per(self, unit: str) -> tuple[float, float] | None:
        """Pixels in one `unit` of length, along X and Y."""
        x, y = (self.rulers[a].size_in(unit) if a in self.rulers else None for a in "XY")
        return (1 / x, 1 / y) if x and y else None

    def moved(self, grid: Grid) -> Meta:
        """The metadata of an output whose pixels lie on `grid`."""
        steps = {axis: Step(*map(float, grid.get(axis, ()))) for axis in {*"XYZT", *self.rulers}}
        rulers = {
            axis: Ruler(
                r.size * abs(steps[axis].step), r.unit, r.origin + r.size * steps[axis].offset
            )
            for axis, r in self.rulers.items()
        }
        to_input = np.diag([*(steps[axis].step for axis in "XYZ"), 1.0])
        to_input[:3, 3] = [steps[axis].offset for axis in "XYZ"]

        def follow(space: Space | None) -> Space | None:
            return space and Space(as_matrix(space.matrix @ to_input), space.code)

        geo, x, y = self.geo, steps["X"], steps["Y"]
        if geo is not None:
            points = tuple(
                ((column - x.offset) / x.step, (row - y.offset) / y.step, *rest)
                for column, row, *rest in geo.points
            )
            rpc = list(geo.rpc)
            if rpc:  # the offsets and scales of rows and columns
                rpc[2:4] = (rpc[2] - y.offset) / y.step, (rpc[3] - x.offset) / x.step
                rpc[7:9] = rpc[7] / y.step, rpc[8] / x.step
            geo = evolve(
                geo,
                rpc=tuple(rpc),
                matrix=geo.matrix and as_matrix(geo.matrix @ to_input),
                points=points,
            )
        return evolve(
            self,
            rulers=rulers,
            geo=geo,
            qform=follow(self.qform),
            sform=follow(self.sform),
            sample_rate=self.sample_rate and self.sample_rate / abs(steps["T"].step),
        )


def rulers_of(sizes: Mapping[str, tuple[Any, str | None]]) -> dict[str, Ruler]:
    """From a size and a unit for each axis. Files leave sizes out, or write 0 for none."""
    found = {axis: Ruler(float(size or 0), unit) for axis, (size, unit) in sizes.items()}
    return {axis: ruler for axis, ruler in found.items() if 0 < ruler.size < np.inf}


def as_matrix(values: object) -> Matrix:
    return tuple(map(tuple, np.asarray(values, float).reshape(4, 4).tolist()))
