"""Graphs as serialized ATen calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import ModelError
from ...ir import (
    Abstract,
    AbstractTuple,
    CNode,
    FuncGraph,
    Parameter,
    Weight,
)
from ...ops import Foreign, Loop, Op
from ...ops.evaluate import lowering
from ...ops.foreign import Operand, mapped
from ..walking import translated
from .emitter import Emitter, Names, Ref, Subgraph
from .loops import encode_loop
from .tracing import Recipe, recipe


class Encoder(Emitter):
    """Writes one serialized graph, into which it inlines the graphs that are called."""

    def __init__(self, names: Names, recipes: dict[object, Recipe]) -> None:
        super().__init__(names)
        self.weights: dict[Weight, Ref] = {}
        self._recipes = recipes

    def nested(
        self, inputs: Iterable[Abstract], weights: Iterable[Weight]
    ) -> tuple[Encoder, list[Any]]:
        """The encoder of a subgraph that takes `inputs` and then `weights`, and those inputs."""
        inner = Encoder(self.names, self._recipes)
        values = [inner.placeholder(abstract) for abstract in inputs]
        inner.weights = {weight: inner.placeholder(weight.abstract) for weight in weights}
        return inner, values

    def inline(self, graph: FuncGraph, args: Sequence[Any]) -> Any:
        return translated(graph, args, self._weight, self._node)

    def _weight(self, node: Parameter) -> Ref:
        assert node.default is not None
        return self.weights[node.default]

    def _node(self, node: CNode, args: list[Any]) -> Any:
        op = node.callee
        if isinstance(op, FuncGraph):
            return self.inline(op, args)
        if isinstance(op, Loop):
            return encode_loop(self, op, args)
        if not isinstance(op, Op):
            return lowering(op)(*args)
        try:
            if isinstance(op, Foreign):
                return self._foreign(op, args)
            return self._primitive(op, args, node.abstract)
        except (ModelError, RuntimeError) as error:
            raise ModelError(
                f"cannot save {node.type_name} {node.name!r} in a .pt2: {error}"
            ) from error

    def _foreign(self, op: Foreign, operands: list[Any]) -> Any:
        if op.operand_layout != "any":
            operands = [self.compact(x, op.operand_layout == "copy") for x in operands]
        graphs = [operand for operand in operands if isinstance(operand, FuncGraph)]
        weights = list({weight: None for graph in graphs for weight in graph.weights()})
        operands = [self._subgraph(x, weights) if isinstance(x, FuncGraph) else x for x in operands]
        args, kwargs = op.arguments(operands)
        # Higher-order operators end with what they pass on to their graphs.
        lifted = args[-1] if weights and isinstance(args[-1], list) else args
        lifted += [self.weights[weight] for weight in weights]
        return self.call(op.domain, op.name, args, kwargs, op.result)

    def _subgraph(self, graph: FuncGraph, weights: list[Weight]) -> Subgraph:
        inner, inputs = self.nested((p.abstract for p in graph.parameters), weights)
        return Subgraph(self.names.fresh("graph"), inner.finish(inner.inline(graph, inputs)))

    def _primitive(self, op: Op, operands: list[Any], result: Abstract) -> Any:
        kinds = [x.abstract if isinstance(x, Ref) else x for x in operands]
        key = (op, *(kind if isinstance(kind, Abstract) else repr(kind) for kind in kinds))
        if key not in self._recipes:
            self._recipes[key] = recipe(op, kinds)
        steps, output = self._recipes[key]
        values = list(operands)
        for step in steps:
            many = isinstance(step.result, AbstractTuple)
            abstract = result if not many and output == Operand(len(values)) else step.result
            made = self.call(step.domain, step.name, *step.arguments(values), abstract)
            values += made if many else [made]
        return mapped(output, lambda item: values[item.index])
