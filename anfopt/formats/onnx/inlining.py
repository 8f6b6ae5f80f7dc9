"""Puts the nodes of a model's functions in place of their calls, so that regions pass through."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
import onnx.inliner

from ...ops.foreign_onnx import MICROSOFT
from .header import own_domain

_WAITING = "anfopt.waiting:"
"""Before a node's type, it hides a call from ONNX's inliner."""


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model keeps its functions, since some calls may stay.

    ONNX's inliner overlooks the defaults of attributes, so they are written into the calls. What a
    call inside a function leaves out is known only once that is inlined, so it waits a round.
    """
    if not model.functions:
        return model
    defaults = {(f.domain, f.name, f.overload): list(f.attribute_proto) for f in model.functions}
    originals = onnx.ModelProto(functions=model.functions).functions
    hiding = onnx.ModelProto(functions=[f for f in originals if not _is_fallback(f)]).functions
    for node in _nodes(each for function in hiding for each in function.node):
        if defaults.get((node.domain, node.op_type, node.overload)):
            node.op_type = _WAITING + node.op_type
    has_calls = True
    while has_calls:
        for node in _nodes(model.graph.node):
            given = {attribute.name for attribute in node.attribute}
            own = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(each for each in own if each.name not in given)
        del model.functions[:]
        model.functions.extend(hiding)
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, onnx.checker.ValidationError):
            break  # the calls stay opaque
        waiting = [node for node in _nodes(model.graph.node) if node.op_type.startswith(_WAITING)]
        for node in waiting:
            node.op_type = node.op_type.removeprefix(_WAITING)
        has_calls = bool(waiting)
    del model.functions[:]
    model.functions.extend(originals)
    return model


def _is_fallback(function: onnx.FunctionProto) -> bool:
    """Whether ONNX Runtime may have an operator of that name, which it would then prefer."""
    domain = own_domain(function.domain)
    return domain == MICROSOFT or bool(onnx.defs.has(function.name, domain))


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        yield from _nodes(inner for attribute in node.attribute for inner in attribute.g.node)
