"""Seeds for random operators, by their names, so that two forms of a model can be compared."""

from __future__ import annotations

import zlib

import attrs
import onnx

from ...ir import FuncGraph, FuncGraphManager, ValueNode
from ...ops.foreign_onnx import RANDOM, Attribute, OnnxOp
from .header import graphs_in


def seed(model: onnx.ModelProto) -> bool:
    """Give a seed to each random operator that has none, and say whether there was any."""
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    free = [n for n in nodes if n.op_type in RANDOM and all(a.name != "seed" for a in n.attribute)]
    for node in free:
        node.attribute.append(onnx.helper.make_attribute("seed", _of(node.name or node.output[0])))
    return bool(free)


def seeded(source: FuncGraph) -> FuncGraph:
    """A copy with the seeds that `seed` gives to its file."""
    graph = source.clone()
    manager = FuncGraphManager(graph)
    for node in graph.all_cnodes():
        if (
            isinstance(op := node.callee, OnnxOp)
            and op.op_type in RANDOM
            and op.get("seed") is None
        ):
            attributes = (*op.attributes, Attribute("seed", "float", _of(node.name)))
            manager.set_edge(node, 0, ValueNode(attrs.evolve(op, attributes=attributes)))
    return graph


def _of(name: str) -> float:
    return float(zlib.crc32(name.encode()) >> 8)  # float32 holds 24 bits
