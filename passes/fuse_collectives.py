"""Joins small collectives into buckets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import attrs

from anfopt.editor import called_by
from anfopt.ir import (
    AnfNode,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    TupleGetItem,
    callee_of,
    toposort,
)
from anfopt.ops import Collective, Effects, InitialState, UpdateState
from anfopt.ops.collectives import Bucketed
from anfopt.ops.gradients import communicating_nodes
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.support.sizes import parse_size


@attrs.define
class _Bucket:
    """Collectives that start as one, and the calls that can follow once they have."""

    place: int
    members: list[CNode] = attrs.Factory(list)
    size: int = 0
    followers: list[CNode] = attrs.Factory(list)


@register_pass
@attrs.frozen
class FuseCollectives(Pass):
    """Let collectives of one kind, group, op, root and dtype share buckets of up to `bucket_size`.

    A collective joins an earlier one only across collectives of its own group, which every
    member rank sees alike, and never if its operand depends on that bucket or a later one.
    """

    name: ClassVar[str] = "fuse_collectives"

    bucket_size: str | int = "64MiB"

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        changed, limit = False, parse_size(self.bucket_size, f"the bucket_size of {self.name}")
        for graph in manager.root.graphs():
            buckets = _buckets(graph, limit)
            if shared := [bucket for bucket in buckets if len(bucket.members) > 1]:
                manager.set_edge(graph.return_node, 1, _rebuilt(graph, buckets))
                changed = True
            for bucket in shared:
                first = bucket.members[0]
                detail = f"{len(bucket.members)} of {first.type_name} in {bucket.size} bytes"
                self.note(context, first.name, "fused", detail)
        return changed


def _buckets(graph: FuncGraph, limit: int) -> list[_Bucket]:
    """Every edge leads from a bucket to a later one, so there is no cycle. The first is empty."""
    buckets = [_Bucket(0)]
    latest: dict[AnfNode, int] = {}
    unfilled: dict[Hashable, _Bucket] = {}
    plain: set[AnfNode] = set()
    """States, and collectives, that wait for nothing that the order of the buckets lacks."""
    ranks = None
    for node in graph.cnodes():
        op = node.callee
        if not isinstance(op, Collective):
            latest[node] = max((latest.get(arg, 0) for arg in node.args), default=0)
            buckets[latest[node]].followers.append(node)
            if isinstance(op, InitialState | UpdateState) and plain.issuperset(node.args):
                plain.add(node)
            if any(map(communicating_nodes, called_by(node))):
                unfilled.clear()
            continue
        *operands, state = node.args
        if state not in plain or not isinstance(op, Bucketed) or op.group.ranks != ranks:
            unfilled.clear()
        plain.update((state, node))
        ranks, bucket = op.group.ranks, _Bucket(len(buckets))
        if isinstance(op, Bucketed) and all(x.tensor.is_static for x in operands):
            key = op, operands[0].tensor.dtype, node.device
            size = op.offsets([x.abstract.nbytes for x in operands])[-1]
            needs = max(latest.get(x, 0) for x in operands)
            known = unfilled.get(key)
            if known and needs < known.place and known.size + size <= limit:
                bucket = known
            elif size < limit or len(operands) > 1:  # as its parts did before they were fused
                unfilled[key] = bucket
            bucket.size += size
        if not bucket.members:
            buckets.append(bucket)
        bucket.members.append(node)
        latest[node] = bucket.place
    return buckets


def _rebuilt(graph: FuncGraph, buckets: list[_Bucket]) -> AnfNode:
    """A new output, computed by copies of the calls that keep their places in the running order."""
    values: dict[AnfNode, AnfNode] = {}
    started: dict[AnfNode, AnfNode] = {}
    previous: CNode | None = None
    for bucket in buckets:
        if bucket.members:
            first = bucket.members[0]
            state = values.get(first.args[-1], first.args[-1])
            if previous and not (isinstance(state, CNode) and previous in state.args):
                state = CNode(UpdateState(), [state, previous], name="state")
            operands = [values.get(x, x) for each in bucket.members for x in each.args[:-1]]
            previous = first.like(first.callee, [*operands, state])
            previous.serial = bucket.members[-1].serial
            started.update(dict.fromkeys(bucket.members, previous))
            values.update(_results(bucket.members, previous))
        for node in bucket.followers:
            orders = started if isinstance(node.callee, UpdateState) else {}
            args = [orders.get(arg) or values.get(arg, arg) for arg in node.args]
            values[node] = copy = node.like(node.callee, args, node.abstract)
            copy.serial = node.serial
    assert previous is not None
    output = values[graph.output]
    if previous in toposort([output]):
        return output
    effects = Effects(CNode(UpdateState(), [previous.args[-1], previous], name="state"))
    if isinstance(output, CNode) and callee_of(output) == MakeTuple() and output.args:
        return output.like(MakeTuple(), [effects.after(output.args[0]), *output.args[1:]])
    return effects.after(output)


def _results(members: list[CNode], call: CNode) -> dict[AnfNode, AnfNode]:
    if len(members) == 1:
        return {members[0]: call}
    call.name, call.origins = f"fused_{call.name}", ()
    results: dict[AnfNode, AnfNode] = {}
    count = 0
    for member in members:
        places = range(count, count + len(member.args) - 1)
        items = [member.like(TupleGetItem(place), [call]) for place in places]
        results[member] = items[0] if len(items) == 1 else member.like(MakeTuple(), items)
        count = places.stop
    return results
