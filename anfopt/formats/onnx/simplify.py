"""Rebuilds a graph: infers shapes, folds the arithmetic on them, and recognizes operators."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch

from ...analysis.shapes import Shapes
from ...ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    Primitive,
    TupleGetItem,
    ValueNode,
    as_tensor,
    graph_of,
    items_of,
    weight_of,
    with_extents,
)
from ...ir.limits import MAX_NODES
from ...ops import Concat, Loop, OnnxOp, Op, Pointwise, Reshape
from ...ops.composite import COMPOSITE_TYPE
from ...ops.counted import mark_counted
from ...ops.folding import elements_in, folded
from ...ops.foreign import Foreign
from ...ops.measures import Measures
from ...ops.open_loop import refitted
from ...ops.patterns import fuse
from ...ops.portable import Portable, recognized
from ...ops.source import SourceCall
from .constants import evaluate
from .header import OLDEST_OPSET
from .inference import inferred
from .unpinning import unpin
from .values import ABSENT, ORDINARY, UNKNOWN

_SMALL = 1024


def simplify(root: FuncGraph, limit: float = _SMALL, unroll: bool = False) -> FuncGraph:
    """A copy in which constants of up to `limit` elements are computed.

    With `unroll`, the steps of a `Loop` with a fixed count take its place.
    """
    shapes = Shapes(root)
    builder = _Builder(shapes, limit, MAX_NODES if unroll else 0)
    parameters = [Parameter(p.name, _input(p, shapes)) for p in root.parameters]
    graph = FuncGraph(root.name, parameters, builder.apart(root, parameters), dict(root.attrs))
    unpin(graph, shapes)
    for old, new in zip(root.parameters, parameters, strict=True):
        new.abstract = _input(old, shapes, declared=True)
    fuse(graph)
    return graph


def _input(parameter: Parameter, shapes: Shapes, declared: bool = False) -> Abstract:
    """With symbols that can be computed with; if `declared`, with the file's expressions again."""
    if (dims := shapes.dims(parameter)) is None:
        return parameter.abstract
    pairs = zip(parameter.tensor.dims, dims, strict=True)
    kept = tuple(old if declared and old in shapes.claims else new for old, new in pairs)
    return AbstractTensor(parameter.tensor.dtype, kept)


class _Builder:
    """`room` is the number of nodes that unrolling may still add."""

    def __init__(self, shapes: Shapes, limit: float, room: int) -> None:
        self.shapes, self.limit, self.room = shapes, limit, room
        self.sequences: dict[AnfNode, list[AnfNode]] = {}
        self.results: dict[tuple[object, ...], Abstract] = {}
        self.measures = Measures()

    def apart(self, graph: FuncGraph, args: Sequence[AnfNode]) -> AnfNode:
        """`inline` into a graph of its own, which reads sizes from nothing but `args`."""
        outer, self.measures = self.measures, Measures()
        for arg in args:
            self.measures.note(arg)
        output, self.measures = self.inline(graph, args), outer
        return output

    def inline(self, graph: FuncGraph, args: Sequence[AnfNode]) -> AnfNode:
        new: dict[AnfNode, AnfNode] = dict(zip(graph.parameters, args, strict=True))
        nodes = graph.cnodes()
        used: dict[AnfNode, set[int]] = {}
        for node in nodes:
            if isinstance(node.callee, TupleGetItem):
                used.setdefault(node.args[0], set()).add(node.callee.index)
        for node in nodes:
            operands = [new.get(arg, arg) for arg in node.args]
            op = node.callee
            if isinstance(op, OnnxOp):
                new[node] = self._foreign(node, op, operands, used.get(node, {0}))
                mark_counted(node, operands, new[node])
            elif isinstance(op, TupleGetItem) and (items := _items(operands[0])):
                new[node] = items[op.index]
            elif isinstance(op, Loop):
                new[node] = refitted(node, operands)
            elif isinstance(op, FuncGraph) and COMPOSITE_TYPE in op.attrs:
                new[node] = node.like(op, operands)
            elif isinstance(op, FuncGraph):
                new[node] = self.inline(op, operands)
            else:
                new[node] = self._emit(node, op, operands)
            self.measures.note(new[node])
        return new.get(graph.output, graph.output)

    def _foreign(self, node: CNode, op: OnnxOp, args: list[AnfNode], used: set[int]) -> AnfNode:
        if op.subgraphs:
            return self._unrolled(node, op, args) or self._control(node, op, args)
        if self.room and (joined := self._sequence(node, op, args)):
            return joined
        op = attrs.evolve(op, result=inferred(op, args, self.shapes))
        if (value := self.shapes.constant(node.like(op, args))) is not None:
            return Parameter.weight(node.name, value)
        made = self._recognized(node, *_as_expand(op, args), used)
        return made or self._emit(node, op, args)

    def _recognized(
        self, node: CNode, op: OnnxOp, args: list[AnfNode], used: set[int]
    ) -> AnfNode | None:
        if (op.type_name, len(args)) == ("onnx.Identity", 1) and op.version >= OLDEST_OPSET:
            return args[0]
        rulers = self.measures.ruler
        call = SourceCall(op, args, lambda op, *xs: self._emit(node, op, xs), rulers=rulers)
        if not is_readable(op, args) or not (made := recognized(call, used)):
            return None
        return node.like(MakeTuple(), made) if isinstance(op.result, AbstractTuple) else made[0]

    def _emit(self, source: CNode, op: Primitive | FuncGraph, args: Sequence[AnfNode]) -> AnfNode:
        """A call in the place of `source`, or its value if that is a small constant."""
        if isinstance(op, OnnxOp):
            result = self.shapes.named(op.result)
            if op.is_pure and result != op.result:  # equal calls select equally many elements
                result = self.results.setdefault((op, *args), result)
            op = attrs.evolve(op, result=result)
        node = source.like(op, args)
        if isinstance(op, Op) and (made := op.settled(node)):
            return self._emit(source, made.callee, made.args) if isinstance(made, CNode) else made
        if isinstance(result := node.abstract, AbstractTensor) and None in (result.shape or ()):
            node.abstract = self._derived(node, result)
        node.abstract = self.shapes.named(node.abstract)
        if isinstance(op, Portable) and not op.is_folded:
            return node
        return folded(node, self._is_small, evaluate, source.name) or node

    def _is_small(self, abstract: Abstract) -> bool:
        return elements_in(abstract) <= self.limit

    def _derived(self, node: CNode, result: AbstractTensor) -> AbstractTensor:
        """With symbols for what a shape rule leaves open, which the operands' shapes decide."""
        op, tensors = node.callee, [x for x in node.args if isinstance(x.abstract, AbstractTensor)]
        shapes = [dims for x in tensors if (dims := self.shapes.dims(x)) is not None]
        if not isinstance(op, Op) or isinstance(op, Foreign | Loop) or len(shapes) < len(tensors):
            return result
        if isinstance(op, Pointwise):
            return AbstractTensor(result.dtype, self.shapes.broadcast(shapes))
        recipe, sizes = (op, [x.abstract for x in node.args]), [n for dims in shapes for n in dims]
        extents = (
            self.shapes.derived(recipe, axis, of=sizes) if n is None else n
            for axis, n in enumerate(result.dims)
        )
        return AbstractTensor(result.dtype, tuple(extents))

    def _unrolled(self, node: CNode, op: OnnxOp, args: list[AnfNode]) -> AnfNode | None:
        """The steps of a `Loop` that is known to run a fixed number of them, such as anfopt's."""
        if (op.domain, op.op_type) != ("", "Loop") or op.subgraphs.start < 2 or not self.room:
            return None
        limit, going, *carried = args[: op.subgraphs.start]
        body, captured = graph_of(args[op.subgraphs.start]), args[op.subgraphs.stop :]
        count, true = _number(limit), Parameter.weight("going", torch.tensor(True))
        if body is None or count is None or not 0 < count * (1 + len(body.cnodes())) < self.room:
            return None
        self.room -= count * (1 + len(body.cnodes()))
        steps, going = [], true if isinstance(going, ValueNode) else going
        for step in range(count):
            if not _number(going):
                return None
            index = Parameter.weight("step", torch.tensor(step))
            going, *made = _items(self.inline(body, [index, true, *carried, *captured]))
            carried, scanned = made[: len(carried)], made[len(carried) :]
            steps.append(scanned)
        if not all(getattr(x.abstract, "is_static", False) for step in steps for x in step):
            return None
        for parts in zip(*steps, strict=True):
            rows = [self._emit(node, Reshape((1, *x.tensor.sizes)), [x]) for x in parts]
            carried.append(self._emit(node, Concat(0), rows))
        return node.like(MakeTuple(), carried) if len(carried) > 1 else carried[0]

    def _sequence(self, node: CNode, op: OnnxOp, args: list[AnfNode]) -> AnfNode | None:
        """Follow a sequence that is only appended to, so that joining it is a plain Concat."""
        items = self.sequences.get(args[0]) if args else None
        match op.domain, op.op_type, items:
            case "", "SequenceEmpty", _:
                items = []
            case "", "SequenceInsert", list() if len(args) == 2:
                items = [*items, args[1]]
            case "", "ConcatFromSequence", [first, *_] if not op.get("new_axis"):
                shape = getattr(first.abstract, "shape", None)
                return (
                    self._emit(node, Concat(op.get("axis") % len(shape)), items) if shape else None
                )
            case _:
                return None
        made = node.like(op, args)
        self.sequences[made] = items
        return made

    def _control(self, node: CNode, op: OnnxOp, args: list[AnfNode]) -> AnfNode:
        """An operator with subgraphs. It keeps only the captured values that they still read."""
        inputs, captured = args[: op.subgraphs.start], args[op.subgraphs.stop :]
        bodies = [body for index in op.subgraphs if (body := graph_of(args[index]))]
        is_branch = (op.domain, op.op_type, len(inputs), len(bodies)) == ("", "If", 1, 2)
        if is_branch and (test := weight_of(inputs[0])) and test.abstract.numel == 1:
            chosen = op.get("then_branch" if test.load().item() else "else_branch")
            output = self.inline(bodies[chosen - op.subgraphs.start], captured)
            return output if isinstance(op.result, AbstractTuple) else _items(output)[0]
        built, read = [], set()
        for body in bodies:
            own = body.parameters[: len(body.parameters) - len(captured)]
            fresh = [Parameter(p.name, self.shapes.named(_unnamed(p.abstract))) for p in own]
            lifted = [Parameter(value.name, value.abstract) for value in captured]
            given = [v if weight_of(v) else p for v, p in zip(captured, lifted, strict=True)]
            outer, self.shapes = self.shapes, self.shapes.nested()
            output, self.shapes = self.apart(body, [*fresh, *given]), outer
            nodes = {arg for user in FuncGraph("", (), output).cnodes() for arg in user.args}
            read |= {i for i, parameter in enumerate(lifted) if parameter in nodes}
            built.append((body.name, fresh, lifted, output))
        kept = sorted(read)
        graphs = [
            FuncGraph(name, [*fresh, *(lifted[i] for i in kept)], output)
            for name, fresh, lifted, output in built
        ]
        result = _unnamed(op.result)
        items, made = list(items_of(result)), [items_of(g.output.abstract) for g in graphs]
        if is_branch:
            items = list(map(_either, *made, items))
        elif op.type_name == "onnx.Loop":  # a carried value is the first one, or that of a step
            carried = zip(inputs[2:], made[0][1:], items, strict=False)
            for i, (first, later, declared) in enumerate(carried):
                items[i] = _sharper(_either(first.abstract, later, declared), declared)
        result = AbstractTuple(tuple(items)) if isinstance(result, AbstractTuple) else items[0]
        operands = [*inputs, *map(ValueNode, graphs), *(captured[i] for i in kept)]
        return node.like(attrs.evolve(op, result=self.shapes.named(result)), operands)


def _as_expand(op: OnnxOp, args: list[AnfNode]) -> tuple[OnnxOp, list[AnfNode]]:
    """A constant of a dynamic shape, as the broadcast that can be made strip by strip."""
    result = op.result
    is_dynamic = isinstance(result, AbstractTensor) and not result.is_static
    if op.type_name != "onnx.ConstantOfShape" or not is_dynamic:
        return op, args
    one = attrs.evolve(op, result=AbstractTensor(as_tensor(result).dtype, (1,)))
    value = evaluate(one, [torch.ones(1, dtype=torch.int64)])
    if not isinstance(value, torch.Tensor):
        return op, args
    filler = Parameter.weight("constant", value.reshape(()))
    return attrs.evolve(op, op_type="Expand", attributes=()), [filler, *args]


def is_readable(op: OnnxOp, args: Sequence[AnfNode]) -> bool:
    """Whether rules apply: it is ONNX's own operator, on types that torch computes with."""
    kinds = [t for t in (*(arg.abstract for arg in args), *items_of(op.result)) if t != ABSENT]
    ordinary = all(getattr(kind, "dtype", None) in ORDINARY for kind in kinds)
    return ordinary and not op.domain and op.version >= OLDEST_OPSET


def _items(node: AnfNode) -> Sequence[AnfNode]:
    return node.args if isinstance(node, CNode) and isinstance(node.callee, MakeTuple) else ()


def _number(node: AnfNode) -> int | None:
    """The value of a constant with one element."""
    weight = weight_of(node)
    return int(weight.load().item()) if weight and weight.abstract.numel == 1 else None


def _unnamed(abstract: Abstract) -> Abstract:
    """Without the symbols that a file declares, which need not mean what they do elsewhere."""
    return with_extents(abstract, lambda size: None)


def _sharper(found: Abstract, declared: Abstract) -> Abstract:
    """What the file declares, unless that leaves extents open and more was found."""
    is_open = declared == UNKNOWN or not getattr(declared, "is_static", True)
    return found if is_open and getattr(found, "shape", None) is not None else declared


def _either(a: Abstract, b: Abstract, declared: Abstract) -> Abstract:
    """What holds for a value that comes from one of two branches."""
    if not (isinstance(a, AbstractTensor) and isinstance(b, AbstractTensor)):
        return a if a == b != UNKNOWN else declared
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return AbstractTensor(a.dtype, None)
    pairs = zip(a.shape, b.shape, strict=True)
    return AbstractTensor(a.dtype, tuple(m if m == n else None for m, n in pairs))
