"""A symbol of its own for each input axis.

Exporters give one name to axes that differ, and write false expressions. No runtime checks either,
so nothing may be concluded from them. They only suggest sizes: see `Signature.presumed`.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import onnx

from ...analysis.shapes import is_a_name
from ...ir import Size
from ...ir.symbolic import is_computable, symbols_in
from ...support.names import Names, identifier
from .header import graphs_in, own_domain

_Axis = onnx.TensorShapeProto.Dimension


def separate_axes(graph: onnx.GraphProto) -> dict[str, str]:
    """Rename the axes in place. Gives, for each new symbol, what its name said that it equals."""
    inputs, results = _named_axes(graph.input), _named_axes(_opaque_results(graph))
    placeholders = _placeholders(graph)
    texts = [axis.dim_param for axis in (*inputs, *results)]
    names = Names(symbol for text in texts for symbol in symbols_in(text))
    uses = collections.Counter(axis.dim_param for axis in inputs)
    first: dict[str, str] = {}
    declared: dict[str, str] = {}
    for axis in (*inputs, *(axis for axis in results if uses[axis.dim_param] > 1)):
        text = axis.dim_param
        if text in placeholders:
            axis.ClearField("dim_param")
        elif text in first:
            axis.dim_param = names.new(first[text])
            declared[axis.dim_param] = first[text]
        elif identifier(text) == text:
            first[text] = text
        else:
            axis.dim_param = first[text] = names.new(identifier(text))
            if is_computable(text, symbols_in(text)):
                declared[axis.dim_param] = text
    return declared


def _named_axes(infos: Iterable[onnx.ValueInfoProto]) -> list[_Axis]:
    return [axis for info in infos for axis in info.type.tensor_type.shape.dim if axis.dim_param]


def _opaque_results(root: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """What the file declares of values whose shapes ONNX cannot infer. Only these are believed."""
    found = []
    for graph in graphs_in(root):
        opaque = (n for n in graph.node if not onnx.defs.has(n.op_type, own_domain(n.domain)))
        made = {name for node in opaque for name in node.output}
        found += [info for info in (*graph.value_info, *graph.output) if info.name in made]
    return found


def _placeholders(graph: onnx.GraphProto) -> set[str]:
    """A name such as "?", or one that a shape repeats, only says that an extent is free."""
    shapes = ([axis.dim_param for axis in _named_axes([info])] for info in graph.input)
    return {n for shape in shapes for n in shape if shape.count(n) > 1 or not is_a_name(Size(n))}
