"""Zarr 2 and 3, and OME-Zarr at its full level."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, cast

import numpy as np
import zarr
from attrs import evolve
from zarr.storage import LocalStore

from . import zarr_attributes as attributes
from .base import Array, Box, DType, Shape, Source, extents, nbytes, pieces, shifted
from .formats import is_zarr
from .staging import Layout, Writer

_BATCH = 1 << 21
"""zarr decodes the chunks of one call side by side. Small ones share a call, up to these bytes."""
_THREADS = 1 << 23
"""What zarr's own threads and codecs hold."""
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
_BLOSC = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1}
"""The usual codecs of versions 3 and 2, at their fastest."""


class _Checked(LocalStore):
    """zarr takes an empty shard for a missing one, and Blosc reads on past the end of a chunk."""

    is_blosc = False

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is not None:
            least = 1
            if self.is_blosc and key[-1].isdigit():  # its header has its length
                least = max(16, int.from_bytes(found[12:16].to_bytes(), "little"))
            if len(found) < least:
                raise ValueError(f"{key} in it is cut short")
        return found


class Reader(Source):
    def __init__(self, path: Path) -> None:
        if not is_zarr(path):
            raise ValueError("it is not a folder with a Zarr array or group")
        path = path.absolute()
        array, image, level = self._find(path)
        store = _Checked(cast(LocalStore, array.store).root / array.path, read_only=True)
        last = array.compressors[-1] if array.compressors and not array.shards else None
        store.is_blosc = type(last).__name__ in ("Blosc", "BloscCodec")
        self._array, self.shape = zarr.open_array(store, mode="r"), tuple(array.shape)
        self.dtype, self.chunks = np.dtype(array.dtype).newbyteorder("="), tuple(array.chunks)
        self.meta = attributes.read_own(array.attrs.asdict())
        if image is not None:
            self.axes, rulers = attributes.read_image(image, level, array.ndim)
            flavour = "ome-zarr-0.4" if array.metadata.zarr_format == 2 else "ome-zarr-0.5"
            self.meta = evolve(self.meta, rulers=rulers, flavour=flavour)  # type: ignore[arg-type]
        else:
            names = getattr(array.metadata, "dimension_names", None)
            self.axes = attributes.letters(
                names or array.attrs.get("_ARRAY_DIMENSIONS"), array.ndim
            )
            if array.metadata.zarr_format == 2:
                self.meta = evolve(self.meta, flavour="zarr2")
        self._batch = _batch(self.shape, self.chunks, self.dtype)
        self.held_bytes = 4 * nbytes(self._batch, self.dtype) + _THREADS
        if array.shards:  # its index
            self.held_bytes += 32 * math.prod(array.shards) // math.prod(self.chunks)

    def _find(self, path: Path) -> tuple[zarr.Array[Any], dict[str, Any] | None, str]:
        """The array, and the OME image that it is a level of, with its name there."""
        node = zarr.open(path, mode="r")
        if isinstance(node, zarr.Array):
            above = zarr.open(path.parent, mode="r").attrs.asdict() if is_zarr(path.parent) else {}
            image = attributes.image_in(above)
            listed = image and path.name in [level["path"] for level in image["datasets"]]
            return node, image if listed else None, path.name
        if image := attributes.image_in(node.attrs.asdict()):
            level = image["datasets"][0]["path"]
            if len(image["datasets"]) > 1:
                self.assumed += ("it is a pyramid, whose full level is read",)
            return zarr.open_array(node.store, path=level, mode="r"), image, level
        inner = sorted(each.name for each in path.iterdir() if is_zarr(each) and each.name != "OME")
        if len(inner) != 1:
            example = f", such as {path / inner[0]}" if inner else ""
            raise ValueError(f"it is a group of {len(inner)} members. Give one of them{example}")
        return self._find(path / inner[0])

    def _read(self, box: Box) -> Array:
        result = np.empty(extents(box), self.dtype)
        for _, _, part in pieces(box, self._batch):
            result[part] = self._array[shifted(part, box)]
        return result


def _batch(shape: Shape, chunks: Shape, dtype: DType) -> Shape:
    batch = list(chunks)
    room = min(16, _BATCH // max(1, nbytes(chunks, dtype)))
    for axis in reversed(range(len(shape))):
        count = max(1, min(room, -(-shape[axis] // chunks[axis])))
        batch[axis], room = chunks[axis] * count, room // count
    return tuple(batch)


class FileWriter(Writer):
    """An OME-Zarr image of one level where the name or the input says so, else a plain array."""

    def __init__(self, layout: Layout) -> None:
        self._layout, axes, meta = layout, layout.axes or "", layout.meta
        wish = layout.chunks or _default_chunks(layout.shape, axes)
        self.chunks = tuple(max(1, min(pair)) for pair in zip(wish, layout.shape, strict=True))
        self.held_bytes = 4 * nbytes(self.chunks, layout.dtype) + _THREADS
        named = layout.name.endswith(".ome.zarr")
        fits = {*"YX"} <= {*axes} and all(a in "TCZYX" or layout.size(a) == 1 for a in axes)
        if named and not fits:
            raise ValueError(f"OME-Zarr has the axes TCZYX, and cannot hold {axes} {layout.shape}")
        ome = fits and (named or meta.flavour in ("ome-zarr-0.4", "ome-zarr-0.5"))
        self._order = "".join(axis for axis in "TCZYX" if axis in axes) if ome else ""
        order = [axes.index(axis) for axis in self._order] or range(len(layout.shape))
        self._unit = tuple(self.chunks[axis] for axis in order)
        path = layout.path / "0" if ome else layout.path
        if layout.joining:
            self._array = zarr.open_array(path, mode="r+")
            if (self._array.chunks, self._array.dtype) != (self._unit, layout.dtype):
                raise ValueError("the ranks disagree on its chunks or its dtype")
            return
        version: Any = 2 if meta.flavour in ("zarr2", "ome-zarr-0.4") else 3
        names = list((self._order or axes).lower()) or None
        own, options = (
            attributes.own(meta, names),
            dict[str, Any](dimension_names=names, compressors=_ZSTD),
        )
        if version == 2:
            options = {"chunk_key_encoding": {"name": "v2", "separator": "/" if ome else "."}}
            options["compressors"] = _BLOSC
            own |= {"_ARRAY_DIMENSIONS": names} if names else {}
        if meta.nodata is not None:  # where GDAL and xarray look for it
            options["fill_value"] = layout.dtype.type(meta.nodata)
        if ome:
            image = attributes.image(meta, self._order, version)
            zarr.create_group(layout.path, zarr_format=version, attributes=image)
        self._array = zarr.create_array(
            path,
            shape=tuple(layout.shape[axis] for axis in order),
            dtype=layout.dtype,
            chunks=self._unit,
            zarr_format=version,
            attributes=own,
            **options,
        )

    def write(self, box: Box, array: Array) -> None:
        if self._order:
            box, array = self._layout.spread(box, array, self._order)
        for _, _, part in pieces(box, self._unit):  # so that no write outlives a failed one
            self._array[shifted(part, box)] = array[part]


def _default_chunks(shape: Shape, axes: str) -> Shape:
    """Channels and short axes are whole, and the others share some 65,000 to 260,000 pixels."""
    letters = axes or "?" * len(shape)
    long = [size > 4 and axis != "C" for axis, size in zip(letters, shape, strict=True)]
    edge = {1: 1 << 16, 2: 256, 3: 64}.get(sum(long), 16)
    chunks = [min(edge, size) if cut else size for cut, size in zip(long, shape, strict=True)]
    while math.prod(chunks) > 1 << 21:
        chunks[chunks.index(max(chunks))] = -(-max(chunks) // 2)
    return tuple(chunks)
