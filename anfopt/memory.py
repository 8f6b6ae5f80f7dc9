"""Predicts working memory and work from shapes alone."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import attrs
import torch

from .cost import CostModel
from .ir import AnfNode, CNode, FuncGraph, TupleGetItem, graph_of
from .ops import (
    Conv,
    ConvBase,
    Foreign,
    GroupNorm,
    Load,
    Loop,
    MaxPool,
    Moments,
    Op,
    Permute,
    Reshape,
    Slice,
)
from .ops.composite import Kernel
from .ops.statistics import accumulator
from .storage import Storage, allocates


def own_bytes(node: CNode) -> int:
    """The size of the buffer that a call may allocate for its result."""
    op = node.callee
    if isinstance(op, Slice | Permute | Load) or not isinstance(op, Op | FuncGraph):
        return 0
    if isinstance(op, Reshape):
        before, after = ([n for n in t.tensor.sizes if n > 1] for t in (node.args[0], node))
        return 0 if before == after else node.abstract.nbytes
    return node.abstract.nbytes


def scratch_bytes(node: CNode, packed: bool = True) -> int:
    """What a call's kernel allocates and frees again; `packed` is for the tuned CPU kernels."""
    op, result = node.callee, node.abstract.nbytes
    operand = node.args[0].abstract.nbytes if node.args else 0
    match op:
        case ConvBase() if node.tensor.dtype == torch.float64:  # unfolded into columns
            columns = operand // math.prod(op.stride) if isinstance(op, Conv) else operand
            return result + columns * math.prod(node.args[1].tensor.sizes[2:])
        case ConvBase() if packed:
            plain = isinstance(op, Conv) and all(before == after for before, after in op.pads)
            return (0 if allocates(node.args[0]) else operand) + (0 if plain else result)
        case ConvBase():  # reordered to a blocked layout and back
            return operand + result
        case MaxPool():
            return operand // 2 + operand * any(map(any, op.pads)) if packed else 2 * result
        case Moments():
            return node.args[0].tensor.numel * accumulator(node.tensor.dtype).itemsize
        case GroupNorm():
            return operand
        case Foreign():
            return max((a.abstract.nbytes for a in node.args if isinstance(a, CNode)), default=0)
    return 0


class Peak(NamedTuple):
    """The most working memory in use on a device, and the call that is running then."""

    size: int
    node: CNode


@attrs.frozen
class Prediction:
    """Follows the buffers of a graph as the tuned runtime, or else plain torch, allocates them."""

    tuned: bool = True

    def peaks(
        self, graph: FuncGraph, default: str, owned: int = 0, outputs_given: bool = False
    ) -> dict[str, Peak]:
        """The peak on each device that computes.

        The first `owned` parameters count until their last use. With `outputs_given`, loops
        write the graph's outputs into memory that the caller provides.
        """
        storage = Storage(graph)
        held: dict[AnfNode, tuple[str, int]] = {
            p: (default, CostModel.of(default).footprint(p.abstract.nbytes))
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

        peaks: dict[str, Peak] = {}
        for node in storage.order:
            op, device = node.callee, (node.device if self.tuned else None) or default
            footprint = CostModel.of(device).footprint
            extra = footprint(scratch_bytes(node, self.tuned and device == "cpu"))
            if isinstance(op, Loop):
                for source in storage.recycled(node).values() if self.tuned else ():
                    free(node.args[op.body_count + source])
                for item in storage.users[node]:
                    index = item.callee.index if isinstance(item.callee, TupleGetItem) else None
                    if index is None or not (outputs_given and index in storage.returned(node)):
                        parked = self.tuned and index in op.host
                        hold(item, "cpu" if parked else device, item.abstract.nbytes)
                extra = self._step(node, op, device)
                # Plain torch stacks the strips, reorders the stack, and then joins the stages.
                extra = extra if self.tuned else max(extra, 2 * node.abstract.nbytes)
            elif kernel := Kernel.of(op):
                sizes = [footprint(output.abstract.nbytes) for output in kernel.outputs]
                # A tuple holds all of its items until its last use; then each lives on alone.
                hold(node, device, sum(sizes))
                tuples[node] = storage.users[node] if kernel.is_tuple else []
                if not self.tuned:
                    extra = self.peaks(kernel.graph, device)[device].size - sum(sizes)
                elif device == "cpu":
                    extra = footprint(kernel.block_bytes)
                fetched = (a for a in node.args if a in held and held[a][0] != device)
                extra += sum(arg.abstract.nbytes for arg in fetched)
            elif isinstance(op, FuncGraph):
                hold(node, device, node.abstract.nbytes)
                inner = (peak.size for peak in self.peaks(op, device).values())
                extra = max(0, max(inner, default=0) - node.abstract.nbytes)
            elif isinstance(op, Op):
                if self.tuned and (index := storage.overwritten(node)) is not None:
                    free(node.args[index])
                hold(node, device, footprint(own_bytes(node)))
                fetched = (a for a in node.args if a in held and held[a][0] != device)
                extra += sum(arg.abstract.nbytes for arg in fetched if not isinstance(op, Slice))
            if (
                isinstance(op, Op | FuncGraph)
                and live[device] + extra > peaks.get(device, (-1,))[0]
            ):
                peaks[device] = Peak(live[device] + extra, node)
            done.add(node)
            for root in dying.get(node, ()):
                for item in tuples.pop(root, ()):
                    if isinstance(item.callee, TupleGetItem) and storage.last[item] not in done:
                        home = held[root][0]
                        hold(item, home, CostModel.of(home).footprint(item.abstract.nbytes))
                free(root)
        return peaks

    def _step(self, node: CNode, loop: Loop, device: str) -> int:
        most = 0
        for number, windows in {stage.body: len(stage.windows) for stage in loop.stages}.items():
            body = graph_of(node.args[number])
            assert body is not None
            kept = len(body.parameters) - windows
            peak = self.peaks(body, device, kept, self.tuned).get(device, (0,))[0]
            if device != "cpu" and not any(isinstance(n.callee, Loop) for n in body.cnodes()):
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
