"""What in a `.pt2` would run code, under anfopt or under `torch.export.load`."""

from __future__ import annotations

import io
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ...errors import ModelError
from .expressions import from_sympy, is_plain_guard
from .schema import Json, objects

# Torch pastes these into the Python source that it generates for a graph.
_IDENTIFIERS = ("name", "as_name", "user_input_name")
_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")
_BREAKS_OUT = re.compile(r"[\"'\\\x00-\x1f]")


def pickle_hazard(data: bytes) -> str | None:
    """Why torch's restricted unpickler refuses `data`, if it does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
    except Exception as error:  # torch turns to the unrestricted one after any failure
        found = re.search(r"GLOBAL (\S+)", str(error))
        return f"unrestricted pickle for {found[1]}" if found else "unrestricted pickle"
    return None


def program_hazards(model: Json) -> Iterator[str]:
    """The strings of a serialized program that are code where data should be."""
    for item in objects(model):
        for key, value in item.items():
            if not isinstance(value, str):
                continue
            if key == "expr_str":
                try:
                    from_sympy(value)
                except ModelError as error:
                    yield str(error)
            elif (key in _IDENTIFIERS and value and not value.isidentifier()) or (
                key in _PATHS and _BREAKS_OUT.search(value)
            ):
                yield f"the name {value[:80]!r} would become part of generated code"
    for guard in model.get("guards_code", ()):
        if not is_plain_guard(guard):
            yield f"the guard {guard[:80]!r} is more than a test of sizes"
    for entry in model["graph_module"]["module_call_graph"]:
        if call := entry.get("signature"):
            for name in call.get("forward_arg_names") or ():
                if not name.isidentifier():
                    yield f"the name {name[:80]!r} would become part of generated code"
            for module in _imports([json.loads(call[key]) for key in ("in_spec", "out_spec")]):
                yield f"its signature imports the module {module!r}"


def _imports(specs: Any) -> Iterator[str]:
    """The modules that torch imports to rebuild enum keys and the factories of defaultdicts."""
    for item in objects(specs):
        if "__enum__" in item:
            yield str(item.get("fqn")).partition(":")[0]
        if item.get("default_factory_module", "builtins") != "builtins":
            yield item["default_factory_module"]
        if isinstance(context := item.get("context"), str) and context.lstrip()[:1] in ("[", "{"):
            yield from _imports(json.loads(context))
