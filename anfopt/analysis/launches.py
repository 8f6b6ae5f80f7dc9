"""Counts the kernels that one call launches, from shapes alone.

A launch is an operator of torch's that reads or writes data, a convolution's bias, or a kernel of
anfopt's own. What cuDNN and cuBLAS launch for themselves within one operator is not seen.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    TupleGetItem,
    ValueNode,
    graph_of,
)
from ..ops import Collective, Concat, ConvBase, Foreign, Loop, Op, Pad, Pointwise, Slice
from ..ops.attention import Attention
from ..ops.composite import Fusion
from ..ops.loop import holds_loop
from ..ops.tracers import unwatched
from ..target import Target
from .bounds import is_fixed
from .filters import evened, joins_channels_last, takes_channels_last
from .ledger import SMALL, streamed_outputs
from .memory import own_bytes, storage_of
from .norms import norm_kernels
from .places import halo_places, output_places
from .scratch.cuda import can_fuse_attention
from .storage import Storage, is_constant, is_parked

_IDLE = ("empty", "new_empty", "_unsafe_view", "scalar_tensor", "sym_", "_local_scalar_dense")
"""How the names start of the operators that are not views, and yet launch nothing."""

Values = dict[AnfNode, Any]
"""Tensors without data, for their strides; tuples of them; or None where nothing is known."""


def launches(graph: FuncGraph, target: Target) -> int:
    """On the CPU, whose kernels are calls, each operator that computes or copies counts once."""
    with unwatched(), torch.no_grad():
        return _Counter(target).root(graph, lays_out_channels_last(graph, target))


def lays_out_channels_last(graph: FuncGraph, target: Target) -> bool:
    """Whether a GPU convolves the whole half-type tensors of a graph channels-last, as tensor
    cores want them: unless the copies back would take more launches than plain torch does."""
    wanted = any(takes_channels_last(node, whole=True) for node in graph.cnodes())
    if not (wanted and target.writes_to_places):
        return False
    if holds_loop(graph) or not all(is_fixed(node.abstract) for node in graph.all_cnodes()):
        return True
    with unwatched(), torch.no_grad():
        plain = _Counter(Target(target.device, "plain")).root(graph, False)
        return _Counter(target).root(graph, True) <= plain


def _is_launch(func: Any) -> bool:
    """Whether an operator that torch dispatches is one."""
    name: str = func.overloadpacket.__name__
    return func.namespace == "aten" and not func.is_view and not name.startswith(_IDLE)


class _Scope(NamedTuple):
    """How the nodes of a graph run."""

    is_step: bool
    channels_last: bool
    target: Target


class _Counter:
    def __init__(self, target: Target) -> None:
        self.target = target

    def root(self, graph: FuncGraph, channels_last: bool) -> int:
        storage = storage_of(graph)
        count, values = self._graph(storage, {}, _Scope(False, channels_last, self.target))
        if not self.target.writes_to_places:
            return count
        written = {place.whole for place in output_places(storage) if channels_last}
        copied = _copied_out(graph, storage)
        outputs = (values.get(node) for node in graph.outputs if node not in {*written, *copied})
        return (
            count
            + len(copied)
            + sum(isinstance(y, torch.Tensor) and not y.is_contiguous() for y in outputs)
        )

    def _graph(self, storage: Storage, given: Values, scope: _Scope) -> tuple[int, Values]:
        fused = _fused(storage, scope)
        values, total = dict(given), 0
        for node in storage.order:
            own = scope._replace(target=scope.target.on(node.device))
            args = [values[arg] if arg in values else _fresh(arg, own.target) for arg in node.args]
            count, values[node] = self._node(node, args, own, storage, node in fused)
            if count and (not own.target.is_tuned or not is_constant(node)):
                total += fused.get(node, count) if own.target.has_own_memory else count
        return total, values

    def _node(
        self, node: CNode, args: list[Any], scope: _Scope, storage: Storage, is_fused: bool
    ) -> tuple[int, Any]:
        op, target = node.callee, scope.target
        if isinstance(op, MakeTuple):
            return 0, tuple(args)
        if isinstance(op, TupleGetItem):
            known = isinstance(args[0], tuple | list)
            return 0, args[0][op.index] if known else _fresh(node, target)
        if isinstance(op, Loop):
            return self._loop(node, op, args[op.body_count :], scope, storage)
        if isinstance(op, FuncGraph) and not (target.is_tuned and Fusion.of(op)):
            given = dict[AnfNode, Any](zip(op.parameters, args, strict=True))
            count, values = self._graph(storage_of(op), given, _Scope(False, False, target))
            return count, values.get(op.output)
        if not isinstance(op, Op) or not target.has_own_memory:
            return int(own_bytes(node) > 0), None
        if isinstance(op, ConvBase):
            inner = scope.channels_last and takes_channels_last(node, not scope.is_step)
            pads = (evened(node)[0] if inner and scope.is_step else op).pads
            pads_apart = not all(0 <= before == after for before, after in pads)
            inner = inner or (len(op.stride) > 1 and _is_inner(args[0]))
            return len(node.args) - 1 + pads_apart, _stand_in(node.tensor, inner)
        if is_fused or isinstance(op, Pointwise | Concat):
            inner = scope.is_step and scope.channels_last and joins_channels_last(node)
            return 1, _stand_in(node.tensor, inner or _is_made_inner(node, args, target))
        if isinstance(op, Attention) and node.tensor.rank <= 4 and can_fuse_attention(node):
            strided = (x for x in args[:3] if isinstance(x, torch.Tensor) and x.stride(-1) != 1)
            return 1 + len(list(strided)), _fresh(node, target)  # without data, it is taken apart
        if isinstance(op, Pad) and target.is_tuned and _is_border(op):
            borders = sum(rows > 0 for pair in op.pads for rows in pair)
            return borders + bool(borders), _stand_in(node.tensor, _is_inner(args[0]))
        found = None if isinstance(op, Collective) else _dry_run(op, args)
        return found or (int(own_bytes(node) > 0), _fresh(node, target))

    def _loop(
        self, node: CNode, loop: Loop, sources: Sequence[Any], scope: _Scope, storage: Storage
    ) -> tuple[int, tuple[Any, ...]]:
        target, returned = scope.target, storage.returned(node)
        parked = [target.has_own_memory and is_parked(x) for x in node.args[loop.body_count :]]
        inner: dict[int, bool] = {}
        kept: Sequence[Any] = ()
        total = 0 if target.is_tuned else len(loop.results)  # the strips are joined
        for stage in loop.stages:
            body = graph_of(node.args[stage.body])
            assert body is not None
            windows = [
                x if (x := sources[each.source]) is None else each.read(x, 0)
                for each in stage.windows
            ]
            given = dict[AnfNode, Any](zip(body.parameters, [*kept, *windows], strict=True))
            count, values = self._graph(
                storage_of(body), given, _Scope(True, target.is_tuned, target)
            )
            made = [values.get(output) for output in body.outputs]
            for result, strip in zip(stage.writes, made, strict=False):
                inner.setdefault(result, _is_inner(strip) and result not in returned)
            kept = made[len(stage.writes) :]
            if target.is_tuned and not holds_loop(body):  # else its loops fetch and store
                count += len(stage.writes) + sum(parked[each.source] for each in stage.windows)
            total += stage.count * count
        if not target.has_own_memory:
            return total, (None,) * len(loop.results)
        return total, tuple(_stand_in(r, inner.get(i, False)) for i, r in enumerate(loop.results))


def _copied_out(graph: FuncGraph, storage: Storage) -> list[CNode]:
    """The outputs that a streamed call makes in its segment, which they must leave."""
    made = (y for y in graph.outputs if isinstance(y, CNode) and is_fixed(y.abstract))
    large = (y for y in made if y.abstract.nbytes > SMALL and not is_parked(y))
    return [y for y in large if y not in streamed_outputs(storage)] if holds_loop(graph) else []


def _fused(storage: Storage, scope: _Scope) -> Mapping[CNode, int]:
    """The launches of the nodes that a GPU's runtime has kernels of its own for."""
    found: dict[CNode, int] = {}
    if not any(scope.target.on(node.device).writes_to_places for node in storage.order):
        return found
    for kernel in norm_kernels(storage):
        found |= dict.fromkeys(kernel.activation, 0) | {kernel.node: kernel.launches}
    for place in halo_places(storage) if scope.is_step else ():
        found[place.whole] = len(place.whole.args) - 1
    return found


def _is_border(op: Pad) -> bool:
    return op.mode == "constant" and min(map(min, op.pads), default=-1) >= 0


def _is_inner(x: Any) -> bool:
    """Whether the channels of a tensor are innermost."""
    return isinstance(x, torch.Tensor) and x.dim() > 2 and x.stride(1) == 1 < x.shape[1]


def _is_made_inner(node: CNode, args: Sequence[Any], target: Target) -> bool:
    """A result lies as the first operand that spans it."""
    if isinstance(node.callee, Concat):
        return (any if target.is_tuned else all)(map(_is_inner, args))
    sizes = node.tensor.shape
    return _is_inner(next((x for x in args if getattr(x, "shape", None) == sizes), None))


def _fresh(node: AnfNode, target: Target) -> Any:
    if isinstance(node, ValueNode):
        return node.value
    is_tensor = isinstance(node.abstract, AbstractTensor) and target.has_own_memory
    return _stand_in(node.tensor, False) if is_tensor else None


@functools.lru_cache(maxsize=4096)
def _stand_in(like: AbstractTensor, inner_channels: bool) -> torch.Tensor | None:
    if not like.is_static:
        return None
    if not inner_channels or like.rank < 3:
        return torch.empty(like.sizes, dtype=like.dtype, device="meta")
    batch, channels, *size = like.sizes
    return torch.empty((batch, *size, channels), dtype=like.dtype, device="meta").movedim(-1, 1)


def _dry_run(op: Op, args: Sequence[Any]) -> tuple[int, Any] | None:
    """The launches of a lowering, and its result. None if it cannot run without data."""
    if isinstance(op, Slice) and isinstance(args[0], torch.Tensor):
        return 0, op.lower(*args)
    if op.has_effect or not op.is_pure or not any(isinstance(x, torch.Tensor) for x in args):
        return None
    lower = op.on_device("meta").lower if isinstance(op, Foreign) else op.lower
    try:
        with _Seen() as seen:
            result = lower(*args)
    except Exception:  # torch raises many types for what it cannot do without data
        return None
    return seen.count, result


class _Seen(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the whole compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += _is_launch(func)
        return func(*args, **(kwargs or {}))
