"""Reads and writes strategy files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import DeviceError, StrategyError
from ..ir.limits import MAX_NUMBER, MAX_PARTS
from ..ops.loop import KERNELS
from ..support.suggest import did_you_mean
from ..target.devices import parse_device
from .model import AXES, CONV_TYPES, REGION_AXES, RegionStrategy, SplitStrategy, Strategy
from .source import Item, from_data, read_yaml

VERSION = 1

_Readers = Mapping[str, Callable[[Item], Any]]
"""How to read the value of each key."""

_NOTHING = ("", "~", "null", "none")


def load_strategy(source: str | os.PathLike[str] | Mapping[str, Any] | Strategy) -> Strategy:
    """Read a strategy from a YAML file or from the same data in Python, or check a Strategy.

    Raises StrategyError, naming the line. Names are checked later, against the model.
    """
    if isinstance(source, Strategy):
        checked = _strategy(from_data(strategy_data(source)))
        return source if checked == source else checked
    if isinstance(source, Mapping):
        return _strategy(from_data(source))
    if isinstance(source, str | os.PathLike):
        return _strategy(read_yaml(Path(source)))
    raise StrategyError(f"a strategy is a path, a mapping or a Strategy, not {type(source)}")


def dump_strategy(strategy: Strategy) -> str:
    """The text of a file that `load_strategy` reads back as `strategy`."""
    return yaml.safe_dump(
        strategy_data(strategy), sort_keys=False, default_flow_style=None, allow_unicode=True
    )


def _word(item: Item, what: str, choices: Collection[str]) -> str:
    """The choice that `item` spells, in any letter case."""
    text = item.text(f"a value for the {what}").strip()
    word = {choice.lower(): choice for choice in choices}.get(text.lower())
    if word is None:
        hint = "; put a space after the colon" if ":" in text else did_you_mean(text, choices)
        raise item.error(f"unknown {what} {item} (one of {', '.join(choices)}){hint}")
    return word


def _fields(item: Item, what: str, readers: _Readers, noun: str = "key") -> dict[str, Any]:
    """The values of a mapping, each read by its key's reader."""
    keys: dict[str, Item] = {}
    values = {}
    for key, value in item.pairs(what):
        name = _word(key, noun, readers)
        if name in keys:
            raise key.error(f"duplicate key {key}, first given at {keys[name].place}")
        keys[name] = key
        values[name] = readers[name](value)
    return values


def _number(item: Item, what: str, most: int = MAX_NUMBER) -> int:
    text = item.value.strip() if isinstance(item.value, str) else ""
    if not re.fullmatch(r"\+?0*[1-9][0-9]*", text):
        raise item.error(f"{what} must be a positive whole number, not {item}")
    if len(text) > 20 or int(text) > most:
        raise item.error(f"{what} must be at most {most}, not {item}")
    return int(text)


def _parts(item: Item) -> tuple[int, ...]:
    count = _number(item, "`parts`", MAX_PARTS)
    item.allowance.spend(count, item.place)
    return (1,) * count


def _ratio(item: Item) -> tuple[int, ...]:
    if not isinstance(item.value, list) or not item.value:
        raise item.error(f"`ratio` must be a list such as [1, 3], not {item}")
    if len(item.value) > MAX_PARTS:
        raise item.error(f"`ratio` has more than {MAX_PARTS} parts")
    return tuple(_number(share, "each share of `ratio`") for share in item.value)


def _tile(item: Item, axes: Collection[str]) -> dict[str, int]:
    what = "a tile such as {H: 64, W: 512}"
    readers = dict.fromkeys(axes, lambda size: _number(size, "a size in `tile`"))
    if tile := _fields(item, what, readers, "axis"):
        return tile
    raise item.error(f"expected {what}, found {item}")


def _device(item: Item) -> str:
    try:
        return parse_device(item.text("a device such as cpu or cuda:0"))
    except DeviceError as error:
        raise item.error(str(error)) from error


def _devices(item: Item) -> tuple[str, ...]:
    return tuple(map(_device, item.several()))


def _patterns(item: Item) -> tuple[str, ...]:
    return tuple(name.text("a node name or a glob") for name in item.several())


def _sweeps(item: Item) -> dict[str, dict[str, int]]:
    return {
        key.text("a node name"): {} if _is_nothing(value) else _tile(value, REGION_AXES)
        for key, value in item.pairs("node names, each with a tile or `none`")
    }


def _cut_keys(axes: Collection[str]) -> _Readers:
    return {
        "axis": lambda item: _word(item, "axis", axes),
        "parts": _parts,
        "ratio": _ratio,
        "tile": lambda item: _tile(item, axes),
        "devices": _devices,
    }


_SPLIT_KEYS = _cut_keys(AXES)
_REGION_KEYS: _Readers = {
    "from": _patterns,
    "to": _patterns,
    **_cut_keys(REGION_AXES),
    "halo": lambda item: _word(item, "halo", ("keep", "recompute", "exchange")),
    "barriers": lambda item: _word(item, "barriers", ("keep", "host", "recompute")),
    "keep": _patterns,
    "host": _patterns,
    "sweeps": _sweeps,
    "kernels": lambda item: _word(item, "kernels", KERNELS),
}
_REGION_FIELDS = {"from": "first", "to": "last"}
"""The keys of a region that RegionStrategy holds under another name."""


def _cut(item: Item, what: str, readers: _Readers) -> dict[str, Any]:
    """The fields of an entry or a region, with `parts` turned into a ratio."""
    fields = _fields(item, what, readers)
    given = [f"`{key}`" for key in ("parts", "ratio", "tile") if key in fields]
    if len(given) > 1:
        raise item.error(f"give one of `parts`, `ratio` and `tile`, not {' and '.join(given)}")
    if "tile" in fields and "axis" in fields:
        raise item.error("`tile` names its own axes; remove `axis`")
    if given and "tile" not in fields and "axis" not in fields:
        raise item.error(f"{given[0]} needs an `axis`")
    if "parts" in fields:
        fields["ratio"] = fields.pop("parts")
    return fields


def _split(item: Item) -> SplitStrategy | None:
    if item.value and _is_nothing(item):
        return None
    fields = _cut(item, "`none` or a split such as {axis: H, parts: 2}", _SPLIT_KEYS)
    if tile := fields.get("tile"):
        fields |= {"axis": next(iter(tile)), "ratio": (), "tile": tuple(tile.items())}
    elif "ratio" not in fields:
        raise item.error("give `axis` with `parts` or `ratio`, or give `tile`")
    return SplitStrategy(**fields, place=item.place)


def _region(item: Item) -> RegionStrategy:
    fields = _cut(item, "a region such as {from: a, to: b, axis: H, parts: 8}", _REGION_KEYS)
    named = {_REGION_FIELDS.get(key, key): value for key, value in fields.items()}
    return RegionStrategy(**named, place=item.place)


def _is_nothing(item: Item) -> bool:
    return isinstance(item.value, str) and item.value.strip().lower() in _NOTHING


def _ops(item: Item) -> dict[str, SplitStrategy | None]:
    what = "types and their splits, such as Conv2D: {axis: H, parts: 2}"
    readers = dict.fromkeys(CONV_TYPES, _split)
    return {} if _is_nothing(item) else _fields(item, what, readers, "operator type")


def _nodes(item: Item) -> dict[str, tuple[str, SplitStrategy | None]]:
    pairs = [] if _is_nothing(item) else item.pairs("node names and their splits")
    return {key.text("a node name"): (key.place, _split(value)) for key, value in pairs}


def _regions(item: Item) -> tuple[RegionStrategy, ...]:
    if _is_nothing(item):
        return ()
    if not isinstance(item.value, list):
        raise item.error(f"`regions` is a list, not {item}; start each region with '- '")
    return tuple(map(_region, item.value))


def _version(item: Item) -> int:
    if (version := _number(item, "`version`")) != VERSION:
        raise item.error(f"this strategy is version {version}; anfopt reads version {VERSION}")
    return version


_FILE_KEYS: _Readers = {
    "version": _version,
    "devices": _devices,
    "ops": _ops,
    "nodes": _nodes,
    "regions": _regions,
}


def _strategy(root: Item) -> Strategy:
    what = "a strategy: a mapping of version, devices, ops, nodes and regions"
    for key, value in root.pairs(what):
        if key.text("a key").lower() == "version":  # first: another version has other keys
            _version(value)
    fields = _fields(root, what, _FILE_KEYS)
    nodes = fields.get("nodes", {})
    return Strategy(
        devices=fields.get("devices", ()),
        ops=fields.get("ops", {}),
        nodes={name: entry for name, (_, entry) in nodes.items()},
        regions=fields.get("regions", ()),
        node_places={name: place for name, (place, _) in nodes.items()},
    )


def strategy_data(strategy: Strategy) -> dict[str, Any]:
    """The plain data that `load_strategy` reads back as `strategy`."""
    return _present(
        version=VERSION,
        devices=list(strategy.devices),
        ops={name: _split_data(entry) for name, entry in strategy.ops.items()},
        nodes={name: _split_data(entry) for name, entry in strategy.nodes.items()},
        regions=[_region_data(region) for region in strategy.regions],
    )


def _split_data(entry: SplitStrategy | None) -> dict[str, Any] | str:
    if entry is None:
        return "none"
    return _present(
        axis=None if entry.tile else entry.axis,
        **_ratio_data(entry.ratio),
        tile=dict(entry.tile),
        devices=list(entry.devices),
    )


def _region_data(region: RegionStrategy) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key in _REGION_KEYS:
        value: Any = getattr(region, _REGION_FIELDS.get(key, key), None)
        if key == "ratio":
            data |= _ratio_data(value)
        elif key == "sweeps":
            data[key] = {name: dict(tile) or "none" for name, tile in value.items()}
        elif isinstance(value, tuple):
            data[key] = value[0] if key in ("from", "to") and len(value) == 1 else list(value)
        else:
            data[key] = dict(value) if isinstance(value, Mapping) else value
    return _present(**data)


def _ratio_data(ratio: tuple[int, ...]) -> dict[str, Any]:
    return {"parts": len(ratio)} if set(ratio) == {1} else {"ratio": list(ratio)}


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
