"""Torch's guards name an input by its path in the call; a Signature's name it by its parameter."""

from __future__ import annotations

from collections.abc import Sequence

from ... import structure
from ...errors import ModelError
from ...ir import AbstractTensor
from ...signature import Signature
from ...symbolic import symbols_in
from .expressions import is_plain_guard, replaced


def _extents(signature: Signature) -> list[tuple[str, str]]:
    """Torch's spellings of each extent of each input, paired with anfopt's."""
    pairs = []
    paths = structure.paths(signature.inputs)
    for parameter, (group, key, *rest) in zip(signature.parameters, paths, strict=True):
        if group == 0 and key < len(signature.arg_names):
            key = signature.arg_names[key]
        sources = [f"L[{key!r}]"]
        for step in rest:
            sources = [s + end for s in sources[:8] for end in (f"[{step!r}]", f".{step}")]
        for source in sources:
            if not isinstance(parameter.abstract, AbstractTensor):
                if parameter.name not in signature.constants:
                    pairs.append((source, f"{parameter.name}.shape[0]"))
                continue
            for axis in range(parameter.abstract.rank):
                pairs.append((f"{source}.size()[{axis}]", f"{parameter.name}.shape[{axis}]"))
    return pairs


def read_guards(code: Sequence[str], signature: Signature) -> list[str]:
    """The guards that test only sizes."""
    names = dict(_extents(signature)) if code else {}
    guards: dict[str, None] = {}
    for text in code:
        guard = replaced(text, names)
        if guard != text and "L[" not in guard and symbols_in(guard) and is_plain_guard(guard):
            guards[guard] = None
    return list(guards)


def write_guards(signature: Signature) -> list[str]:
    names = {ours: theirs for theirs, ours in reversed(_extents(signature))}
    for guard in signature.guards:
        if not is_plain_guard(guard) or "'" in guard or '"' in guard:
            raise ModelError(f"the guard {guard[:80]!r} is more than a test of sizes")
    return [replaced(guard, names) for guard in signature.guards]
