"""Convolves channels-last, and makes results where they would otherwise be copied to.

A step's new rows are written beside the room for their halo, so that only the halo is copied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...analysis.filters import evened, joins_channels_last, takes_channels_last
from ...analysis.places import Place, can_write, halo_places, output_places
from ...analysis.storage import Storage
from ...ir import AbstractTensor, AnfNode, CNode
from ...ops import AvgPool, Concat, ConvBase, MaxPool, Pointwise, Upsample
from ..device import Device, Kernel, Scope
from .norms import Norm

Kernels = dict[CNode, Kernel]


def with_channels_last(plain: Kernels, device: Device, scope: Scope) -> Kernels:
    """Torch convolves channels-last if the filters lie so. They are laid out once."""
    kernels, is_step = dict(plain), scope.role == "step"
    for node, kernel in plain.items():
        if kernel.device != device:
            continue
        if takes_channels_last(node, whole=not is_step):
            x, weight, *bias = node.args
            filters = scope.weights.placed(weight, device.place, inner_channels=True)
            run = functools.partial(_convolve, _evened(node) if is_step else kernel.run, filters)
            kernels[node] = Kernel(run, [x, *bias], device)
        elif is_step and joins_channels_last(node):
            assert isinstance(node.callee, Concat)
            kernels[node] = kernel._replace(run=functools.partial(_joined, node.callee.axis))
    return kernels


def _evened(node: CNode) -> Callable[..., Any]:
    op, first = evened(node)
    if op == node.callee:
        return op.lower
    rows = node.tensor.sizes[2]
    return lambda *args: op.lower(*args).narrow(2, first, rows)


def _joined(axis: int, *parts: torch.Tensor) -> torch.Tensor:
    return torch.cat([part.movedim(1, -1) for part in parts], axis - 1).movedim(-1, 1)


def _convolve(run: Callable[..., Any], filters: torch.Tensor, x: Any, *bias: Any) -> Any:
    return run(x, filters, *bias)


def with_places(plain: Kernels, device: Device, scope: Scope) -> Kernels:
    """The places are those of halos in a step, and those of the outputs in any other graph."""
    instead: dict[CNode, Kernels] = {}
    for place in (halo_places if scope.role == "step" else output_places)(scope.storage):
        kernel = plain.get(place.chain[0])
        if not kernel or kernel.device != device:
            continue
        if isinstance(kernel.run, Norm) or can_write(place.chain[0]):
            instead.update(_placed(place, plain, scope.storage))
    pairs = (instead.get(node, {node: kernel}).items() for node, kernel in plain.items())
    return {node: kernel for each in pairs for node, kernel in each}


def _placed(place: Place, plain: Kernels, storage: Storage) -> Iterator[tuple[CNode, Kernels]]:
    """For each node of the place, the kernels that run when it would have."""
    (first, *followers), join = place
    device, new = plain[first].device, place.chain[-1]
    before, write, operands = _writer(first, plain[first])
    if join is new:
        make = functools.partial(_output, write, join.tensor)
        yield first, before | {first: Kernel(make, operands, device)}
        return
    assert isinstance(join.callee, Concat)
    axis = join.callee.axis
    sizes = [part.tensor.sizes[axis] for part in join.args]
    rows = [(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    own = rows.pop(join.args.index(new))
    make = functools.partial(_with_room, write, join.tensor, joins_channels_last(join), own)
    made = {first: before | {(buffer := _twin(first)): Kernel(make, operands, device)}}
    for node in followers:
        kernel = plain[node]._replace(operands=[buffer, *node.args[1:]])
        made[node] = {(buffer := _twin(node)): kernel}
    if len(storage.users[new]) > 1:  # a value that nothing reads would never be freed
        made[new][new] = Kernel(lambda x: x.narrow(*own), [buffer], device)
    halos = [part for part in join.args if part is not new]
    made[join] = {join: Kernel(functools.partial(_filled, rows), [buffer, *halos], device)}
    yield from made.items()


def _twin(node: CNode) -> CNode:
    """Stands for another value that the node's kernel makes."""
    return node.like(node.callee, node.args, node.abstract)


def _writer(node: CNode, kernel: Kernel) -> tuple[Kernels, Callable[..., Any], Sequence[AnfNode]]:
    """The kernels to run first, a function that takes the result as `out`, and its operands."""
    op = node.callee
    if isinstance(kernel.run, Norm):
        return {}, kernel.run, kernel.operands
    if isinstance(op, ConvBase):
        *operands, bias = kernel.operands
        unbiased = _twin(node)
        return {unbiased: kernel._replace(operands=operands)}, _biased, [unbiased, bias]
    if isinstance(op, Concat):
        return {}, _side_by_side, node.args
    if isinstance(op, Upsample):
        return {}, functools.partial(_repeated, op.factors), node.args
    if isinstance(op, MaxPool | AvgPool):
        reduce = torch.amax if isinstance(op, MaxPool) else torch.mean
        return {}, functools.partial(_pooled, reduce, op.kernel), node.args
    assert isinstance(op, Pointwise)
    if op.fn == "relu":  # its own form with a result makes a temporary
        return {}, functools.partial(torch.clamp_min, min=0), node.args
    return {}, functools.partial(getattr(torch.ops.aten, op.fn).out, **dict(op.options)), node.args


def _biased(y: torch.Tensor, bias: torch.Tensor, *, out: torch.Tensor) -> None:
    torch.add(y, bias.view(-1, *[1] * (y.dim() - 2)), out=out)


def _side_by_side(*parts: torch.Tensor, out: torch.Tensor) -> None:
    torch.cat(parts, 1, out=out)


def _repeated(factors: Sequence[int], x: torch.Tensor, *, out: torch.Tensor) -> None:
    for axis, factor in reversed(list(enumerate(factors, 2))):
        x, out = x.unsqueeze(axis + 1), out.unflatten(axis, (-1, factor))
    out.copy_(x)


def _pooled(
    reduce: Callable[..., Any], kernel: Sequence[int], x: torch.Tensor, *, out: torch.Tensor
) -> None:
    for axis, size in reversed(list(enumerate(kernel, 2))):
        x = x.unflatten(axis, (-1, size))
    reduce(x, list(range(3, x.dim(), 2)), out=out)


def _output(write: Callable[..., Any], like: AbstractTensor, *args: Any) -> torch.Tensor:
    result: torch.Tensor = args[0].new_empty(like.sizes, dtype=like.dtype)
    write(*args, out=result)
    return result


def _with_room(
    write: Callable[..., Any],
    like: AbstractTensor,
    inner_channels: bool,
    rows: tuple[int, int, int],
    *args: Any,
) -> torch.Tensor:
    """A buffer of which only `rows` are written."""
    batch, channels, *size = like.sizes
    shape = (batch, *size, channels) if inner_channels else like.sizes
    buffer: torch.Tensor = args[0].new_empty(shape, dtype=like.dtype)
    buffer = buffer.movedim(-1, 1) if inner_channels else buffer
    write(*args, out=buffer.narrow(*rows))
    return buffer


def _filled(
    places: Sequence[tuple[int, int, int]], buffer: torch.Tensor, *halos: torch.Tensor
) -> torch.Tensor:
    for rows, halo in zip(places, halos, strict=True):
        buffer.narrow(*rows).copy_(halo)
    return buffer
