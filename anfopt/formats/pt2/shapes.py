"""Fixing the dynamic dimensions of a graph."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence

import attrs

from ...errors import InputError, IRError
from ...ir import Abstract, AbstractTensor, FuncGraph
from ...ir.limits import require_small_tensor
from ...ir.symbolic import is_computable, symbols_in, value_of
from ...ops.folding import fault_of
from ...signature.model import Signature
from ...support.suggest import did_you_mean
from .expressions import replaced
from .origins import name_additions
from .simplify import simplify


def fix_shapes(graph: FuncGraph, shapes: Mapping[str, Sequence[int]]) -> FuncGraph:
    """A copy of `graph` whose named inputs have these sizes, as do all that depend on them."""
    signature = Signature.of(graph)
    tensors = {p.name: p.tensor for p in graph.parameters if isinstance(p.abstract, AbstractTensor)}
    inputs: dict[str, Abstract] = {}
    for name, sizes in shapes.items():
        if name not in tensors:
            near = did_you_mean(name, tensors)
            raise InputError(f"the model has no tensor input {name!r}, only {list(tensors)}{near}")
        if not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in sizes):
            raise InputError(f"the sizes of input {name!r} must be positive integers, not {sizes}")
        inputs[name] = AbstractTensor(tensors[name].dtype, tuple(map(int, sizes)))
    known = signature.bind({name: tuple(map(int, sizes)) for name, sizes in shapes.items()})
    known = signature.presumed(known)
    try:
        for name, abstract in inputs.items():
            require_small_tensor(f"input {name!r}", abstract)
        fixed = simplify(graph, known, inputs)
    except (IRError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"the model cannot take these sizes: {error}") from error
    name_additions(fixed, graph)
    for node in fixed.cnodes():  # such as a guard that was read from ONNX
        if fault := fault_of(node):
            raise InputError(
                f"the model cannot take these sizes: it fails at the node {node.name!r}"
            ) from fault
    if "signature" in graph.attrs:
        ranges, declared = signature.ranges.items(), signature.declared.items()
        fixed.attrs["signature"] = attrs.evolve(
            signature,
            constants=signature.constants | _fixed_integers(signature, known),
            ranges={k: v for k, v in ranges if not any(s in known for s in symbols_in(k))},
            hints={k: v for k, v in signature.hints.items() if k not in known},
            guards=[replaced(g, known) for g in signature.guards if not is_computable(g, known)],
            declared={k: replaced(v, known) for k, v in declared if k not in known},
        ).to_json()
    return fixed


def _fixed_integers(signature: Signature, known: Mapping[str, int]) -> dict[str, int]:
    """The symbolic integer inputs that the shapes have decided."""
    symbols = {p.name: getattr(p.abstract, "symbol", None) for p in signature.parameters}
    values = {name: value_of(text, known) for name, text in symbols.items() if text}
    return {name: value for name, value in values.items() if value is not None}
