"""Reduces the gradients, or the values, of named nodes to the ranks that own them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

import attrs
import torch.distributed as dist

from anfopt.errors import PassError, ShapeError, StrategyError
from anfopt.ir import AnfNode, CNode, FuncGraph, FuncGraphManager, TupleGetItem, weight_of
from anfopt.ir.origins import names_of
from anfopt.ops import BatchNorm, CollectiveReduce, Effects, ReduceGradient
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.strategy.source import Item, from_data, read_yaml
from anfopt.support.suggest import did_you_mean

PREFIX = "ncclreduce_"


@register_pass
@attrs.frozen
class AddReduceOp(Pass):
    """After each node in `roots`, reduce its gradient, or going forward its value, to a rank.

    `roots` maps the names of weights, inputs or calls to ranks, or is a YAML file that does.
    """

    name: ClassVar[str] = "add_reduce_op"

    roots: Path | str | Mapping[str, int]
    direction: Literal["backward", "forward"] = attrs.field(
        default="backward", validator=attrs.validators.in_(("backward", "forward"))
    )
    average: bool = False

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        if self.average and self.direction == "forward":
            raise PassError(f"pass {self.name!r}: average applies only to direction=backward")
        graph = manager.root
        order = {node: place for place, node in enumerate(graph.cnodes())}
        named, present = _named(graph), {node.name: node for node in order}
        inner = {name for each in graph.graphs()[:-1] for name in _calls_in(each)}
        nested = {w for each in graph.graphs()[:-1] for w in each.weights()}
        chosen: dict[AnfNode, tuple[Item, CollectiveReduce | ReduceGradient]] = {}
        for key, root in self._entries():
            name, op = str(key.value), self._operator(root)
            nodes = named.get(name, [])
            if name in inner or any(weight_of(node) in nested for node in nodes):
                raise key.error(
                    f"{name!r} lies inside a loop or a called graph; "
                    f"run {self.name} before the passes that split"
                )
            if not nodes:
                raise key.error(f"no node is named {name!r}{did_you_mean(name, named, cutoff=0)}")
            if len({weight_of(node) for node in nodes} - {None}) > 1:
                raise key.error(f"{name!r} was folded into several weights when it was read")
            if PREFIX + name in present:
                if _reduction(present[PREFIX + name]) != op:
                    raise key.error(f"{name!r} is already reduced, with other settings")
            elif nodes[-1] in chosen:
                raise key.error(f"{name!r} and {chosen[nodes[-1]][0]} name the same node")
            else:
                chosen[nodes[-1]] = key, op
        effects = Effects()
        for node in sorted(chosen, key=lambda n: order[n] if isinstance(n, CNode) else -1):
            key, op = chosen[node]
            twins = named[str(key.value)] if weight_of(node) else [node]
            _insert(manager, twins, key, op, effects)
            self.note(context, str(key.value), "reduced", f"{self.direction}, to {op.root_id}")
        return bool(chosen)

    def _entries(self) -> list[tuple[Item, int]]:
        try:
            is_file = isinstance(self.roots, str | os.PathLike)
            tree = read_yaml(Path(str(self.roots))) if is_file else from_data(self.roots, "roots")
        except StrategyError as error:
            raise PassError(f"the roots of pass {self.name!r}: {error}") from error
        entries = []
        for key, value in tree.pairs("a mapping from node names to ranks"):
            if not re.fullmatch("[0-9]{1,6}", text := value.text("a rank")):
                raise value.error(f"a rank is a whole number from 0, not {value}")
            if dist.is_initialized() and int(text) >= dist.get_world_size():
                raise value.error(f"no rank {text} in a job of {dist.get_world_size()} ranks")
            entries.append((key, int(text)))
        return entries

    def _operator(self, root: int) -> CollectiveReduce | ReduceGradient:
        if self.direction == "forward":
            return CollectiveReduce(root_id=root)
        return ReduceGradient(root_id=root, average=self.average)


def _named(graph: FuncGraph) -> dict[str, list[AnfNode]]:
    """The nodes that go by each name. Of several calls, the last gives the result."""
    found: dict[str, dict[AnfNode, None]] = {p.name: {p: None} for p in graph.parameters}
    for node in (*graph.cnodes(), graph.return_node):
        for weight in filter(weight_of, node.args):
            found.setdefault(weight.name, {})[weight] = None
        if not node.name.removeprefix("fused_").startswith(PREFIX):
            for name in names_of(node):
                found.setdefault(name, {})[node] = None
    return {name: list(nodes) for name, nodes in found.items()}


def _calls_in(graph: FuncGraph) -> list[str]:
    """The names of calls and weights; a called graph's parameters are not the model's."""
    own = set(graph.parameters)
    return [name for name, nodes in _named(graph).items() if not own.issuperset(nodes)]


def _reduction(node: CNode) -> object:
    """The operator of a reduce node, which may since have been fused."""
    source = node.args[0] if isinstance(node.callee, TupleGetItem) else node
    return source.callee if isinstance(source, CNode) else None


def _insert(
    manager: FuncGraphManager,
    twins: list[AnfNode],
    key: Item,
    op: CollectiveReduce | ReduceGradient,
    effects: Effects,
) -> None:
    """`twins` are one call or input, or the nodes that hold one weight."""
    node, name = twins[-1], PREFIX + str(key.value)
    uses = [use for twin in twins for use in manager.node_users[twin]]
    if not uses:
        raise key.error(f"nothing reads {key}")
    try:
        if isinstance(op, CollectiveReduce):
            new = effects.add(op, [node], name=name)
        elif any(isinstance(user.callee, BatchNorm) and index in (2, 3) for user, index in uses):
            raise ShapeError("running statistics have no gradient")
        else:
            new = CNode(op, [node], name=name)
    except ShapeError as error:
        raise key.error(f"cannot reduce {key}: {error}") from error
    if isinstance(node, CNode):  # with its serial it starts at once, not just before its first use
        new.origins, new.device, new.serial = node.origins, node.device, node.serial
    for user, index in uses:
        manager.set_edge(user, index, new)
