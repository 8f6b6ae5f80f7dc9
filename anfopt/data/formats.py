"""Which formats there are, and what each can hold. No reader is imported to answer that."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from attrs import frozen

from .base import DType, Scale

_INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_NUMBERS = ("bool", *_INTEGERS, "float16", "float32", "float64", "complex64", "complex128")


@frozen
class Format:
    name: str
    module: str
    suffixes: tuple[str, ...]
    kind: Literal["array", "picture", "audio"] = "array"
    dtypes: tuple[str, ...] = _NUMBERS
    """Those that it can be written in, smallest first."""
    order: str | None = None
    """The axes that it has, as it stores them. None: any, as they are given."""
    needs: str = ""
    """The axes that it cannot do without."""
    channels: Sequence[int] | None = None
    longest: int | None = None
    """The most along any axis."""
    joinable: bool = False
    """Whether other processes can write their own chunks, through `join_sink`."""
    holds_labels: bool = False
    """Whether it also holds strings, and records with named fields."""

    def scale(self, dtype: DType) -> Scale | None:
        """What stored integers stand for: 0..1 in a picture, -1..1 in audio."""
        if self.kind == "array" or dtype.kind not in "iu":
            return None
        return Scale(1 / (np.iinfo(dtype).max + (self.kind == "audio")))

    def refusal(self, shape: Sequence[int], dtype: DType | None, axes: str | None) -> str | None:
        """Why it cannot hold such an array, if so. `dtype` may be left open.

        The axes may come in any order, and one of size 1 that it lacks is dropped.
        """
        is_any = self.holds_labels and dtype is not None and dtype.kind in "UV"
        if dtype is not None and dtype.name not in self.dtypes and not is_any:
            return f"{self.name} holds {', '.join(self.dtypes)}, not {dtype.name}"
        if self.order is None:
            return None
        if axes is None:
            return f"{self.name} has the axes {self.order}, and those of {tuple(shape)} are unknown"
        sizes = dict(zip(axes, shape, strict=True))
        extra = [axis for axis, size in sizes.items() if size != 1 and axis not in self.order]
        if extra or not set(self.needs) <= set(axes) or 0 in shape:
            return f"{self.name} has the axes {self.order}, and cannot hold {axes} {tuple(shape)}"
        if self.channels is not None and sizes.get("C", 1) not in self.channels:
            few = len(self.channels) <= 4
            counts = ", ".join(map(str, self.channels)) if few else f"up to {self.channels[-1]}"
            return f"{self.name} holds {counts} channels, not {sizes['C']}"
        if self.longest is not None and max(shape) > self.longest:
            return f"{self.name} holds up to {self.longest} along an axis, not {max(shape)}"
        return None


FORMATS = (
    Format("NumPy", "npy", (".npy",), joinable=True, holds_labels=True),
    Format(
        "TIFF",
        "tiff",
        (".tif", ".tiff", ".btf", ".tf8", ".svs"),
        dtypes=(*_INTEGERS, "float16", "float32", "float64"),
        order="TZYXC",
        needs="YX",
        channels=range(1, 1 << 16),
        longest=(1 << 32) - 1,
    ),
    Format("Zarr", "zarrs", (".zarr",), joinable=True),
    Format(
        "NIfTI",
        "nifti",
        (".nii", ".nii.gz"),
        dtypes=(*_INTEGERS, "float32", "float64", "complex64", "complex128"),
        order="XYZTC",
        needs="XY",
    ),
    Format(
        "PNG",
        "pictures",
        (".png",),
        "picture",
        ("uint8", "uint16"),
        "YXC",
        "YX",
        (1, 2, 3, 4),
        10**6,
    ),
    Format(
        "JPEG", "pictures", (".jpg", ".jpeg"), "picture", ("uint8",), "YXC", "YX", (1, 3), 65500
    ),
    Format(
        "WAV",
        "audio",
        (".wav", ".rf64"),
        "audio",
        ("int16", "int32", "float32", "float64"),
        "TC",
        "T",
        range(1, 1025),
    ),
    Format("FLAC", "audio", (".flac",), "audio", ("int16", "int32"), "TC", "T", range(1, 9)),
)
_ZARR = next(each for each in FORMATS if each.name == "Zarr")


def format_of(path: str | os.PathLike[str]) -> Format | None:
    """By the suffix, in any case. A folder with Zarr's own files is Zarr, whatever its name."""
    place = Path(os.path.expanduser(path))
    if is_zarr(place):
        return _ZARR
    return next((each for each in FORMATS if place.name.lower().endswith(each.suffixes)), None)


def is_zarr(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("zarr.json", ".zarray", ".zgroup"))
