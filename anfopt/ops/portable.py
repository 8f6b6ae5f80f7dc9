"""How operators get into and out of other formats, which know none of their names.

An operator's class says how it is read and written. A source operator that is a few existing
primitives has a `rule` instead, in the module of the family that it belongs to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any, ClassVar, TypeAlias, TypeVar

from ..ir import AbstractTensor, AnfNode, ShapeError, compatible
from .base import Op
from .foreign import Foreign
from .source import AtenCall, OnnxCall, SourceCall
from .writer import AtenWriter, OnnxWriter, Value

ATEN, ONNX = "aten", "onnx"
"""Rules that read a source operator, by its name without an overload."""
ONNX_AS_ATEN = "onnx as aten"
"""Rules for ONNX operators that stay opaque until their graph is converted for torch."""
ATEN_AS_ONNX = "aten as onnx"
"""Rules that write an opaque torch operator as ONNX, by its full name. Most are for dynamic sizes.
They take the writer, the operator, and every argument of its schema in order."""

RULES: dict[str, dict[str, dict[str, Callable[..., Any]]]] = {
    kind: {} for kind in (ATEN, ONNX, ONNX_AS_ATEN, ATEN_AS_ONNX)
}
"""By kind, by source operator, and by the rule's own name: attrs makes each class twice."""

Found: TypeAlias = AnfNode | Sequence[AnfNode] | None
"""What reading gives: nodes for the first of a call's results, or None to leave it opaque."""

Rule = TypeVar("Rule", bound=Callable[..., Any])


def rule(kind: str, *names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the source operators in `names`, which spaces may also part.

    "{n}" in a name stands for 1, 2 and 3. Later rules are tried first, so a module can add a
    special case to the rules of one that it imports.
    """

    def register(function: Rule) -> Rule:
        owner = getattr(function, "__self__", function)
        key = f"{owner.__module__}.{owner.__qualname__}"
        for name in {name.format(n=n) for name in " ".join(names).split() for n in (1, 2, 3)}:
            RULES[kind].setdefault(name, {})[key] = function
        return function

    return register


class Portable(Op):
    """Stands for the ATen operators `aten_names`, of any overload, and ONNX's `onnx_names`.

    A `.pt2` is written from a trace of `lower`, unless `to_aten` gives the result.
    """

    __slots__ = ()

    aten_names: ClassVar[tuple[str, ...]] = ()
    onnx_names: ClassVar[tuple[str, ...]] = ()
    is_folded: ClassVar[bool] = True
    """Whether an ONNX file's call of it on constants is replaced by its result."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        rule(ATEN, *vars(cls).get("aten_names", ()))(cls.from_aten)
        rule(ONNX, *vars(cls).get("onnx_names", ()))(cls.from_onnx)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        raise NotImplementedError

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        raise NotImplementedError

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Any, **_: Any) -> Value:
        """The value of the result, at any opset from 11. Without it, saving as ONNX fails."""
        raise NotImplementedError

    def to_aten(self, out: AtenWriter, result: AbstractTensor, *operands: Any, **_: Any) -> Any:
        """The value of the result, where `lower` computes with extents that may be dynamic."""
        return None


def recognized(call: SourceCall[Any], used: Set[int | None]) -> list[AnfNode] | None:
    """What the first rule that fits makes of a call: nodes of the types of its results.

    They may stop short of results that are not `used`. None in that set stands for all.
    """
    kinds = [ATEN] if isinstance(call.op, Foreign) else [ONNX_AS_ATEN] * call.for_torch + [ONNX]
    # Nothing has checked an ONNX node. A malformed one stays as it is, for its runtime to report.
    malformed = () if kinds == [ATEN] else (LookupError, TypeError, ZeroDivisionError)
    for read in (r for kind in kinds for r in reversed(RULES[kind].get(call.name, {}).values())):
        try:
            found = read(call)
        except (ShapeError, *malformed):
            continue
        made = [found] if isinstance(found, AnfNode) else list(found or ())
        enough = len(made) == len(call.results) or used <= set(range(len(made)))
        fits = all(map(compatible, (node.abstract for node in made), call.results))
        if found is not None and enough and fits:
            return made
    return None
