"""What a file says beside its values, and how that follows a change of grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from attrs import evolve, field, frozen

Matrix: TypeAlias = tuple[tuple[float, ...], ...]
"""4 by 4, from (x, y, z, 1) in indices, which are at pixel centres, to the world."""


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
    flavour: str | None = None
    """"ome" or "imagej", or "zarr2" or "ome-zarr2": an output of the same format follows it."""

    def moved(self, grid: Grid) -> Meta:
        """The metadata of an output whose pixels lie on `grid`."""
        steps = {axis: Step(*map(float, grid.get(axis, ()))) for axis in {*"XYZT", *self.rulers}}
        rulers = {
            axis: Ruler(r.size * steps[axis].step, r.unit, r.origin + r.size * steps[axis].offset)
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
            geo = evolve(geo, matrix=geo.matrix and as_matrix(geo.matrix @ to_input), points=points)
        return evolve(
            self,
            rulers=rulers,
            geo=geo,
            qform=follow(self.qform),
            sform=follow(self.sform),
            sample_rate=self.sample_rate and self.sample_rate / steps["T"].step,
        )


def as_matrix(values: object) -> Matrix:
    return tuple(map(tuple, np.asarray(values, float).reshape(4, 4).tolist()))
