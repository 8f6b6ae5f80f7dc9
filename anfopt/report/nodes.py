"""What became of each node of the source, read off the result by the names that nodes carry."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ..analysis.memory import node_flops
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    TupleGetItem,
    callee_of,
    graph_of,
    weight_of,
)
from ..ir.abstract import described
from ..ops import Concat, Loop, Op, Reduction, Refusal, Slice, node_type, piece_of
from ..ops.composite import Fusion
from ..passbase import PassContext
from .model import Decision, Node, Outcome
from .regions import SPAN, plain_name, region_numbers

MAX_MODULE_DEPTH = 12

Calls: TypeAlias = Mapping[CNode, CNode | None]
"""Nodes in order, each with the control-flow operator that it lies inside, if any."""

_PLUMBING = MakeTuple | TupleGetItem | Depend
_UNPLANNED: Outcome = "unplanned"
_NO_STRATEGY = "There is no strategy, and the planner was not run."
_BARRIER = "It needs statistics of its whole input, so nothing after it starts until that is made."


def nodes_of(source: FuncGraph, result: FuncGraph | None, context: PassContext) -> list[Node]:
    """The inputs, and the nodes that `anfopt show` lists but for the steps of loops."""
    calls = _listed(source)
    modules = _modules(calls)
    decisions = context.report.decisions
    fates = _Fates(calls, result, context) if result else None
    noted = _decisions_by_key(calls, decisions)
    nodes = [
        Node(p.name, (), "input", described(p.abstract), p.abstract.nbytes, 0, (), "input", "")
        for p in source.parameters
    ]
    feeds: dict[AnfNode, Sequence[int]] = {p: [i] for i, p in enumerate(source.parameters)}
    for node in calls:
        inputs = tuple(dict.fromkeys(i for arg in _read(node) for i in feeds.get(arg, ())))
        feeds[node] = inputs if isinstance(node.callee, _PLUMBING) else [len(nodes)]
        if isinstance(node.callee, _PLUMBING):
            continue
        key, outcome, reason = _key(node), _UNPLANNED, "No plan was found."
        mine = noted.get(key, [])
        if fates:
            outcome, reason = fates.of(node, [decisions[i] for i in mine])
            mine = [i for i in mine if outcome != "streamed" or decisions[i].outcome != "refused"]
        nodes.append(
            Node(
                node.name,
                modules[node],
                node_type(node),
                described(node.abstract),
                node.abstract.nbytes,
                node_flops(node),
                inputs,
                outcome,
                reason,
                tuple(fates.regions.get(key, ())) if fates else (),
                tuple(fates.devices.get(key, ())) if fates else (),
                bool(fates and key in fates.barriers),
                tuple(mine),
            )
        )
    return nodes


class _Fates:
    """Where the names of the source's nodes are found in `result`."""

    def __init__(self, calls: Calls, result: FuncGraph, context: PassContext) -> None:
        self.calls, self.context = calls, context
        self.regions: dict[str, dict[int, None]] = collections.defaultdict(dict)
        self.devices: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.own: dict[str, CNode] = {}
        self.heirs: dict[str, str] = {}
        self.kernels: dict[str, str] = {}
        self.barriers: set[str] = set()
        self.constants: set[AnfNode] = set()
        numbers, order = region_numbers(result), result.cnodes()
        carried: dict[FuncGraph, set[str]] = {}
        for graph in result.graphs():
            inside = carried[graph] = set()
            for node in order if graph is result else graph.cnodes():
                names = self._enter(node)
                names.update(*(carried[g] for arg in node.inputs if (g := graph_of(arg))))
                inside |= names
                only_moves = isinstance(node.callee, Concat | Slice) and node.is_split
                for name in names if graph is result and not only_moves else ():
                    self.devices[name][node.device or context.device] = None
                    if node in numbers:
                        self.regions[name][numbers[node]] = None
                    elif Fusion.of(node.callee):
                        self.kernels[name] = node.name
        keys = {node.name: _key(node) for node in calls}
        for node in order:
            if isinstance(node.callee, Reduction) and not node.origins:
                key = _resolved(plain_name(node), keys)
                if key is not None and (node.is_split or key in self.regions):
                    self.barriers.add(key)
        variable = {arg for node in calls for arg in node.args if _is_input(arg)}
        for node in calls:
            (self.constants if variable.isdisjoint(node.args) else variable).add(node)

    def _enter(self, node: CNode) -> set[str]:
        """Index a node of the result, and return the names that it stands for."""
        if isinstance(node.callee, _PLUMBING):
            return set()
        key = _key(node)
        if not isinstance(node.callee, Loop) and not Fusion.of(node.callee):
            if key not in self.own or node.is_split:
                self.own[key] = node
            self.heirs.update(dict.fromkeys(node.origins[1:], key))
        return {key, *node.origins}

    def of(self, node: CNode, decisions: Sequence[Decision]) -> tuple[Outcome, str]:
        key = _key(node)
        said = {decision.outcome: decision.detail for decision in decisions}
        if key not in self.own and key in self.heirs and not isinstance(node.callee, FuncGraph):
            return "merged", f"Folded or simplified away; {self.heirs[key]} now stands for it."
        if key in self.regions:
            return "streamed", self._streaming(key)
        if "split" in said:
            return "split", f"Split {said['split']}."
        if key in self.kernels:
            return "fused", f"Runs inside the kernel {self.kernels[key]}."
        if key not in self.own and key not in self.devices:
            if "removed" in said:
                return "removed", f"Removed: {said['removed']}."
            if node in self.constants:
                return "removed", "It reads no input, so it was computed ahead of time."
            return "removed", "Nothing in the result stands for it: a pass found it unnecessary."
        if "refused" in said:
            return "refused", f"Refused: {said['refused']}."
        if key in self.own and self.own[key].is_split:
            return "split", "It is computed in parts."
        return "whole", self._why_whole(node)

    def _streaming(self, key: str) -> str:
        *earlier, last = (str(number + 1) for number in self.regions[key])
        text = f"Computed strip by strip in region {last}."
        if earlier:
            text = (
                f"Computed strip by strip in each of the regions {', '.join(earlier)} and {last}, "
                "instead of being kept in memory between them."
            )
        return f"{_BARRIER} {text}" if key in self.barriers else text

    def _why_whole(self, node: CNode) -> str:
        context = self.context
        if not {"parallel", "split_regions"} & set(context.report.passes):
            return "No pass that splits was run."
        planned = context.strategy is None or context.max_memory or context.plan
        if not planned or "split_regions" not in context.report.passes:
            return "Nothing in the strategy splits it." if context.strategy else _NO_STRATEGY
        if holder := self.calls[node]:
            return f"It lies inside {holder.name}, whose branches and bodies no region enters."
        if node in self.constants:
            return "It reads no input, so there is nothing to stream."
        if obstacle := _obstacle(node):
            return f"It cannot be cut into strips: {obstacle}."
        if context.strategy is None:
            return "The planner found no region through it that would gain from streaming."
        return "Neither the strategy nor the planner put it in a region."


def _obstacle(node: CNode) -> str | None:
    """Why the node's rule refuses every axis but the batch and the channels, if it does."""
    if not isinstance(node.callee, Op) or not isinstance(node.abstract, AbstractTensor):
        return f"{node.type_name} has no region rule"
    tensors = (n.abstract for n in (node, *node.args) if isinstance(n.abstract, AbstractTensor))
    if not all(tensor.is_static for tensor in tensors):
        return "its shape is not fixed"
    if node.callee.expand(node):
        return None
    reason, sizes = "its result has no spatial extent", node.abstract.sizes
    for axis in range(2 if len(sizes) > 3 else 1, len(sizes)):
        try:
            if sizes[axis] > 1 and piece_of(node, axis, 0, 1):
                return None
        except Refusal as refusal:
            reason = str(refusal)
    return reason


def _listed(root: FuncGraph) -> Calls:
    """The root's calls, then those of the graphs that it calls other than through a loop."""
    holders: dict[FuncGraph, CNode | None] = {root: None}
    calls: dict[CNode, CNode | None] = {}
    for graph in reversed(root.graphs()):
        for node in graph.cnodes() if graph in holders else ():
            holder = calls[node] = holders[graph]
            for called in () if isinstance(node.callee, Loop) else map(graph_of, node.inputs):
                if called:
                    holders[called] = holder if called is node.callee else node
    return calls


def _read(node: CNode) -> Sequence[AnfNode]:
    """The operands whose values reach the node's result."""
    op, args = node.callee, node.args
    if isinstance(op, TupleGetItem) and callee_of(args[0]) == MakeTuple():
        assert isinstance(args[0], CNode)
        return [args[0].args[op.index]]
    return args[:1] if isinstance(op, Depend) else args


def _is_input(node: AnfNode) -> bool:
    return getattr(node, "default", ...) is None


def _key(node: CNode) -> str:
    """The name that a node hands on to whatever is made of it."""
    if isinstance(node.callee, Loop) or Fusion.of(node.callee):
        return node.name
    return node.origins[0] if node.origins else plain_name(node)


def _modules(calls: Calls) -> dict[CNode, tuple[str, ...]]:
    """The module of each node. Where no node's name has a path, the names of weights tell: then
    a node without one stays in the module of the node before it."""
    modules = {node: _scopes(node.name) for node in calls}
    if not any(modules.values()):
        latest: tuple[str, ...] = ()
        for node in calls:
            layers = filter(None, (_scopes(arg.name) for arg in node.args if weight_of(arg)))
            latest = modules[node] = next((layer[:-1] for layer in layers), latest)
    return modules


def _scopes(name: str) -> tuple[str, ...]:
    """All but the last part of a module path, or of an ONNX name such as /layer1/conv/Conv."""
    scopes = name.split("/" if "/" in name else ".")[:-1]
    return tuple(filter(None, scopes))[:MAX_MODULE_DEPTH]


def _resolved(name: str, keys: dict[str, str]) -> str | None:
    """The key of the node with this name, or of the one that was expanded to it."""
    return keys.get(name, keys.get(name.rpartition(".")[0]))


def _decisions_by_key(calls: Calls, decisions: Sequence[Decision]) -> dict[str, list[int]]:
    """A refusal of a span counts for each node from its first to its last."""
    order = list(dict.fromkeys(map(_key, calls)))
    places = {key: place for place, key in enumerate(order)}
    keys = {node.name: _key(node) for node in calls} | {key: key for key in order}
    found: dict[str, list[int]] = {}
    for number, decision in enumerate(decisions):
        ends = [decision.node] if decision.node in keys else decision.node.split(SPAN)
        known = [places[key] for end in ends if (key := _resolved(end, keys)) is not None]
        if decision.outcome != "streamed" and len(known) == len(ends):
            for key in order[known[0] : known[-1] + 1]:
                found.setdefault(key, []).append(number)
    return found
