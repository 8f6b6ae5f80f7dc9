"""Metadata in a Zarr's attributes: OME's `multiscales`, and all of `Meta` under "anfopt"."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
from attrs import asdict

from .meta import Geo, Meta, Ruler, Space, as_matrix

_LETTERS = {"time": "T", "depth": "Z", "lat": "Y", "latitude": "Y", "lon": "X", "longitude": "X"}
_LETTERS |= dict.fromkeys(("channel", "channels", "band", "bands", "rgb", "s"), "C")
_TYPES = {"T": "time", "C": "channel"}
_PROJECTED, _GEOGRAPHIC, _USER_DEFINED = 3072, 2048, 32767


def letters(names: Any, rank: int) -> str | None:
    """From the names of the dimensions, if all are known."""
    found = [_LETTERS.get(name.lower(), name.upper()) for name in map(str, names or ())]
    known = len({*found} & {*"NTCZYX"}) == len(found) == rank
    return "".join(found) if known and rank else None


def image_in(attributes: dict[str, Any]) -> dict[str, Any] | None:
    images = attributes.get("ome", attributes).get("multiscales")
    return images[0] if isinstance(images, list) and images else None


def read_image(image: dict[str, Any], level: str, rank: int) -> tuple[str | None, dict[str, Ruler]]:
    listed = [a if isinstance(a, dict) else {"name": a} for a in image.get("axes", "tczyx")]
    names = [a["type"] if a.get("type") in _TYPES.values() else a["name"] for a in listed]
    axes = letters(names, rank)
    dataset = next(each for each in image["datasets"] if each["path"] == level)
    steps = [s for each in (dataset, image) for s in each.get("coordinateTransformations", ())]
    sizes, origins = np.ones(rank), np.zeros(rank)
    for step in steps:
        sizes = sizes * step.get("scale", 1)
        origins = origins * step.get("scale", 1) + step.get("translation", 0)
    rulers = {
        axis: Ruler(float(sizes[at]), listed[at].get("unit"), float(origins[at]))
        for at, axis in enumerate(axes or "")
        if steps and axis != "C" and sizes[at] > 0
    }
    return axes, rulers


def image(meta: Meta, axes: str, version: int) -> dict[str, Any]:
    """The attributes of the group around the array "0"."""
    rulers = [meta.rulers.get(axis, Ruler(1.0)) for axis in axes]
    listed = [
        {"name": axis.lower(), "type": _TYPES.get(axis, "space")}
        | ({"unit": r.unit} if r.unit else {})
        for axis, r in zip(axes, rulers, strict=True)
    ]
    steps = [
        {"type": "scale", "scale": [ruler.size for ruler in rulers]},
        {"type": "translation", "translation": [ruler.origin for ruler in rulers]},
    ]
    found = {"axes": listed, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    if version == 2:
        return {"multiscales": [{"version": "0.4", **found}]}
    return {"ome": {"version": "0.5", "multiscales": [found]}}


def own(meta: Meta, names: list[str] | None) -> dict[str, Any]:
    def plain(_: object, field: Any, value: Any) -> Any:
        if field and field.name == "nodata" and value is not None:
            return repr(float(value))  # JSON has no NaN
        return base64.b64encode(value).decode() if isinstance(value, bytes) else value

    blank = asdict(Meta())
    said = {k: v for k, v in asdict(meta, value_serializer=plain).items() if v != blank[k]}
    said.pop("flavour", None)
    found: dict[str, Any] = {"anfopt": said} if said else {}
    if meta.geo and meta.geo.matrix and {"x", "y"} <= set(names or ()):
        (a, b, _, c), (d, e, _, f), *_ = meta.geo.matrix
        found["spatial:dimensions"] = ["y", "x"]
        found["spatial:transform"] = [a, b, c - (a + b) / 2, d, e, f - (d + e) / 2]
        code = meta.geo.key(_PROJECTED) or meta.geo.key(_GEOGRAPHIC)
        if code and code != _USER_DEFINED:
            found["proj:code"] = f"EPSG:{code}"
    return found


def read_own(attributes: dict[str, Any]) -> Meta:
    said = attributes.get("anfopt", {})

    def space(name: str) -> Space | None:
        return Space(as_matrix(said[name]["matrix"]), said[name]["code"]) if name in said else None

    if geo := said.get("geo"):
        geo = Geo(
            geo["matrix"] and as_matrix(geo["matrix"]),
            tuple(map(tuple, geo["points"])),
            tuple(geo["keys"]),
            tuple(geo["doubles"]),
            base64.b64decode(geo["text"]),
            tuple(geo["rpc"]),
        )
    return Meta(
        rulers={axis: Ruler(**ruler) for axis, ruler in said.get("rulers", {}).items()},
        geo=geo,
        qform=space("qform"),
        sform=space("sform"),
        nodata=float(said["nodata"]) if "nodata" in said else None,
        sample_rate=said.get("sample_rate"),
        profile=base64.b64decode(said.get("profile", "")) or None,
        orientation=said.get("orientation", 1),
        alpha=said.get("alpha", False),
    )
