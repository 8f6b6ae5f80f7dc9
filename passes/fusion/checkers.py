"""Which sums of a composite may become atomic adds."""

from __future__ import annotations

import math
from typing import ClassVar

import torch

from anfopt.ir import AnfNode, CNode, Depend, FuncGraph, FuncGraphManager, MakeTuple, TupleGetItem
from anfopt.ops import Refusal
from anfopt.ops.composite import as_sum, is_sum

from .scope import CPU_LEAST_BYTES


def readers_of(manager: FuncGraphManager, call: CNode) -> dict[CNode, int]:
    """The nodes that stand for outputs of a composite, and the index of each. Raises Refusal."""
    assert isinstance(call.callee, FuncGraph)
    if call.callee.outputs == (call.callee.output,):
        return {call: 0}
    found = {}
    for user in manager.users(call):
        if not isinstance(user.callee, TupleGetItem):
            raise Refusal(f"{user.type_name} {user.name!r} reads the whole tuple of its results")
        found[user] = user.callee.index
    return found


class AtomicAddChecker:
    """The rules on structure. A subclass adds its target's rule on shapes."""

    target: ClassVar[str]

    @staticmethod
    def of(target: str) -> AtomicAddChecker:
        return next(
            cls for cls in (GpuChecker, AscendChecker, CpuChecker) if cls.target == target
        )()

    def check(self, manager: FuncGraphManager, call: CNode, caller: FuncGraph) -> dict[int, CNode]:
        """The sums to make atomic, by their places among the outputs. Raises Refusal."""
        assert isinstance(call.callee, FuncGraph)
        candidates = self.find_candidates(manager, call.callee)
        for node in candidates.values():
            if not node.args[0].tensor.is_static:
                raise Refusal("the shape of the sum's operand is not fixed")
            self.check_shape(node.args[0].tensor.sizes, as_sum(node).axes, node.tensor.dtype)
        for reader, index in readers_of(manager, call).items():
            for user in manager.users(reader) if index in candidates else ():
                if isinstance(user.callee, Depend | MakeTuple) and user is not caller.output:
                    raise Refusal(f"the sum is read by a {user.type_name} that is not the output")
        return candidates

    def find_candidates(self, manager: FuncGraphManager, graph: FuncGraph) -> dict[int, CNode]:
        outputs = enumerate(graph.outputs)
        found = {i: node for i, node in outputs if isinstance(node, CNode) and is_sum(node)}
        if not found:
            raise Refusal("no output is a ReduceSum")
        after_sum: set[AnfNode] = set()
        for node in graph.cnodes():
            if any(is_sum(arg) or arg in after_sum for arg in node.args):
                after_sum.add(node)
        for node in found.values():
            if len(manager.node_users[node]) > 1:
                raise Refusal("the sum is also read inside the kernel")
            if node in after_sum:
                raise Refusal("another ReduceSum feeds the sum")
        return found

    def check_shape(
        self, sizes: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        """Raise Refusal unless this target gains by summing `axes` of `sizes` atomically."""
        raise NotImplementedError


class GpuChecker(AtomicAddChecker):
    target = "gpu"

    def check_shape(
        self, sizes: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        count = math.prod(sizes[axis] for axis in axes)
        if len(sizes) - 1 in axes and count < 1024:
            raise Refusal(f"it sums the last axis, and only {count} elements: fewer than 1024")


class AscendChecker(AtomicAddChecker):
    target = "ascend"

    def check_shape(
        self, sizes: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        if dtype != torch.float32:
            raise Refusal(f"ascend adds only float32 atomically, not {dtype}")
        # Where the first axis that is longer than 1 is summed, this product is 1.
        if (outer := math.prod(sizes[: min(axes)])) >= 32:
            raise Refusal(f"the axes before the sum make {outer} tasks, enough for its 32 cores")


class CpuChecker(AtomicAddChecker):
    target = "cpu"

    def check_shape(
        self, sizes: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        if (size := math.prod(sizes) * dtype.itemsize) < CPU_LEAST_BYTES:
            raise Refusal(f"it sums only {size} bytes: fewer than {CPU_LEAST_BYTES}")
        if (count := math.prod(sizes[axis] for axis in axes)) < 16:
            raise Refusal(f"only {count} elements go into each result, too few to repay zeroing it")
