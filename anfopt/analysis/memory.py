"""Predicts working memory and work from shapes alone."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, TupleGetItem, callee_of, graph_of
from ..ops import Load, Loop, Op, Permute, Reshape, Slice
from ..ops.composite import Kernel
from ..ops.loop import holds_loop
from ..target.cost import CostModel
from .scratch import scratch_bytes
from .storage import Storage, is_contiguous


def own_bytes(node: CNode) -> int:
    """The size of the buffer that a call may allocate for its result."""
    op = node.callee
    if isinstance(op, Slice | Permute | Load) or not isinstance(op, Op | FuncGraph):
        return 0
    if isinstance(op, Reshape):
        before, after = ([n for n in t.tensor.sizes if n > 1] for t in (node.args[0], node))
        return 0 if before == after else node.abstract.nbytes
    return node.abstract.nbytes


def reordered(storage: Storage) -> list[CNode]:
    """The outputs that the tuned CPU runtime may have to copy, to return them contiguous.

    Left out are those from the heap, which are counted twice already, and a loop's results,
    whose strips are written to their places.
    """
    return [
        node
        for node in storage.outputs
        if isinstance(node, CNode)
        and isinstance(node.abstract, AbstractTensor)
        and not 0 < own_bytes(node) < CostModel.of("cpu").heap_limit
        and not (
            isinstance(node.callee, TupleGetItem) and isinstance(callee_of(node.args[0]), Loop)
        )
        and not is_contiguous(node)
    ]


class Peak(NamedTuple):
    """The most working memory in use on a device, and the call that is running then."""

    size: int
    node: CNode


@attrs.frozen
class Prediction:
    """Follows the buffers of a graph as the tuned runtime, or else plain torch, allocates them.

    `cost` describes another runtime, on whatever device.
    """

    tuned: bool = True
    cost: CostModel | None = None

    def peaks(
        self,
        graph: FuncGraph,
        default: str,
        owned: int = 0,
        outputs_given: bool = False,
        called: bool = False,
    ) -> dict[str, Peak]:
        """The peak of the `timeline` on each device that computes."""
        peaks: dict[str, Peak] = {}
        for node, device, size, _ in self.timeline(graph, default, owned, outputs_given, called):
            if size > peaks.get(device, (-1,))[0]:
                peaks[device] = Peak(size, node)
        return peaks

    def timeline(
        self,
        graph: FuncGraph,
        default: str,
        owned: int = 0,
        outputs_given: bool = False,
        called: bool = False,
    ) -> Iterator[tuple[CNode, str, int, int]]:
        """Each call, its device, the most bytes in use there, and how many are whole tensors.

        The first `owned` parameters count until their last use. With `outputs_given`, loops
        write the graph's outputs into memory that the caller provides. A graph that is `called` by
        another returns its outputs in any layout.
        """
        storage = Storage(graph)
        held: dict[AnfNode, tuple[str, int]] = {
            p: (default, self._cost(default).footprint(p.abstract.nbytes))
            for p in graph.parameters[:owned]
        }
        live = collections.Counter({default: sum(size for _, size in held.values())})
        dying: dict[CNode, list[AnfNode]] = collections.defaultdict(list)
        for root, last in storage.last.items():
            dying[last].append(root)
        tuples: dict[AnfNode, list[CNode]] = {}
        done: set[CNode] = set()

        def hold(node: AnfNode, device: str, size: int) -> None:
            held[node] = device, size
            live[device] += size

        def free(node: AnfNode) -> None:
            device, size = held.pop(node, ("", 0))
            live[device] -= size

        for node in storage.order:
            op, device = node.callee, (node.device if self.tuned else None) or default
            cost = self._cost(device)
            in_place, footprint = self.tuned and cost.in_place, cost.footprint
            extra = footprint(scratch_bytes(node, self.tuned and device == "cpu", cost.in_place))
            if isinstance(op, Loop):
                for source in storage.recycled(node).values() if in_place else ():
                    free(node.args[op.body_count + source])
                for item in storage.users[node]:
                    index = item.callee.index if isinstance(item.callee, TupleGetItem) else None
                    returned = index in storage.returned(node)
                    if not (in_place and outputs_given and returned):
                        where = "cpu" if self.tuned and index in op.host else device
                        hold(item, where, cost.stored(item.abstract.nbytes, returned))
                extra = self.step_bytes(node, op, device)
                # Plain torch stacks the strips, reorders the stack, and then joins the stages.
                extra = extra if self.tuned else max(extra, 2 * node.abstract.nbytes)
            elif kernel := Kernel.of(op):
                sizes = [footprint(output.abstract.nbytes) for output in kernel.outputs]
                # A tuple holds all of its items until its last use; then each lives on alone.
                hold(node, device, sum(sizes))
                tuples[node] = storage.users[node] if kernel.is_tuple else []
                if not in_place:  # its operators run one by one
                    extra = self.peaks(kernel.graph, device)[device].size - sum(sizes)
                elif device == "cpu":
                    extra = footprint(kernel.block_bytes)
                fetched = (a for a in node.args if a in held and held[a][0] != device)
                extra += sum(arg.abstract.nbytes for arg in fetched)
            elif isinstance(op, FuncGraph):
                hold(node, device, node.abstract.nbytes)
                extra = max(0, self._called_bytes(op, device) - node.abstract.nbytes)
            elif isinstance(op, Op):
                if self.tuned and (index := storage.overwritten(node)) is not None:
                    free(node.args[index])
                hold(node, device, footprint(own_bytes(node)))
                bodies = filter(None, map(graph_of, node.args))
                extra += max((self._called_bytes(body, device) for body in bodies), default=0)
                fetched = (a for a in node.args if a in held and held[a][0] != device)
                extra += sum(arg.abstract.nbytes for arg in fetched if not isinstance(op, Slice))
            if isinstance(op, Op | FuncGraph):
                yield node, device, live[device] + extra, live[device]
            done.add(node)
            for root in dying.get(node, ()):
                for item in tuples.pop(root, ()):
                    if isinstance(item.callee, TupleGetItem) and storage.last[item] not in done:
                        home = held[root][0]
                        hold(item, home, self._cost(home).footprint(item.abstract.nbytes))
                free(root)
        if self.tuned and default == "cpu" and not (called or outputs_given or self.cost):
            copied = reordered(storage)
            size = live[default] + sum(node.abstract.nbytes for node in copied)
            if copied:
                yield copied[0], default, size, live[default]

    def _called_bytes(self, graph: FuncGraph, device: str) -> int:
        peaks = self.peaks(graph, device, called=True).values()
        return max((peak.size for peak in peaks), default=0)

    def _cost(self, device: str) -> CostModel:
        return self.cost or CostModel.of(device)

    def step_bytes(self, node: CNode, loop: Loop, device: str) -> int:
        """The most that any step of a loop takes, beside the loop's sources and results."""
        most = 0
        for number, windows in {stage.body: len(stage.windows) for stage in loop.stages}.items():
            body = graph_of(node.args[number])
            assert body is not None
            kept = len(body.parameters) - windows
            peak = self.peaks(body, device, kept, self.tuned, called=True).get(device, (0,))[0]
            if device != "cpu" and not holds_loop(body):
                # Windows may come from the host, and strips wait for their copy to it.
                staged = sum(p.abstract.nbytes for p in body.parameters[kept:])
                peak += 2 * staged + body.output.abstract.nbytes * bool(loop.host)
            most = max(most, peak)
        return most


def peak_memory(graph: FuncGraph, *, tuned: bool = True, device: str = "cpu") -> int:
    """Working memory in bytes on the fullest device, tuned or else under plain torch."""
    return max((peak.size for peak in Prediction(tuned).peaks(graph, device).values()), default=0)


def node_flops(node: CNode) -> int:
    op = node.callee
    if isinstance(op, Loop):
        bodies = [graph_of(arg) for arg in node.args[: op.body_count]]
        each = [total_flops(body) if body else 0 for body in bodies]
        return sum(stage.count * each[stage.body] for stage in op.stages)
    if isinstance(op, FuncGraph):
        return total_flops(op)
    inputs = [arg.abstract for arg in node.args]
    return op.flops(inputs, node.abstract) if isinstance(op, Op) else 0


def total_flops(graph: FuncGraph) -> int:
    """Floating-point operations of one call, every step of every loop included."""
    return sum(map(node_flops, graph.cnodes()))
