"""Runs a torch operator on tensors without data, and follows what it allocates.

Many operators, such as `einsum` and `cdist`, are made of others, with intermediates of any size.
This finds those. Only what each kernel takes within itself is left to a bound.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...ir import AbstractTensor
from ...ops import Foreign
from ...ops.conv import convolution_scratch
from ...ops.tracers import unwatched
from ...target.cost import has_convolution_kernels
from .kernel import KernelCall

_CHIRP = 32
"""Numbers held for each element of a Fourier transform whose length has a large prime factor."""
_THREADS = 64
"""At most this many such transforms are taken to run at once."""


class Stored(NamedTuple):
    """An operand that is a weight."""

    tensor: AbstractTensor


@functools.lru_cache(maxsize=1024)
def dry_run_peak(op: Foreign, operands: tuple[Any, ...]) -> tuple[int, bool]:
    """The most bytes that `op` holds, its result included, and whether it ran to its end.

    An operand is an AbstractTensor, Stored, or a plain value. An operator that reads a value stops.
    """
    with unwatched(), torch.inference_mode(False), torch.no_grad():
        values = list(map(_stand_in, operands))
        weights = [v for v, o in zip(values, operands, strict=True) if isinstance(o, Stored)]
        follower = _Follower(values, weights)
        try:
            with follower:
                op.on_device("meta").lower(*values)
        except Exception:  # torch raises many types for what it cannot do without data
            return follower.peak, False
    return follower.peak, True


def call_peak(func: Any, args: Any, kwargs: Any, is_weight: Callable[[torch.Tensor], bool]) -> int:
    """The same for a call on real tensors, which stay untouched; 0 if it needs their data."""
    weights = []

    def without_data(item: torch.Tensor | torch.device) -> torch.Tensor | torch.device:
        if isinstance(item, torch.device):
            return torch.device("meta")
        made = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
        if is_weight(item):
            weights.append(made)
        return made

    # Outside inference mode an operator shows those that it is made of. Attention would then hold
    # all its scores, as it does only on tensors without data.
    whole = "scaled_dot_product" in str(func)
    try:
        with unwatched(), torch._C.DisableTorchFunction(), torch.inference_mode(whole):
            args, kwargs = tree_map_only((torch.Tensor, torch.device), without_data, (args, kwargs))
            with torch.no_grad(), _Follower([args, kwargs], weights) as follower:
                func(*args, **kwargs)
    except Exception:  # it needs the data, or will fail by itself
        return 0
    return int(follower.peak)


def real_peak(op: Foreign, args: Sequence[torch.Tensor]) -> int:
    """The same for a custom operator, which is run. Its kernel is followed where it calls torch."""
    with _Follower(args, (), inside=op.function) as follower:
        op.lower(*args)
    return int(follower.peak)


def _stand_in(operand: Any) -> Any:
    """A computed operand has its axes in reverse order, so that whatever may copy it does."""
    if isinstance(operand, Stored):
        return torch.empty(operand.tensor.sizes, dtype=operand.tensor.dtype, device="meta")
    if isinstance(operand, AbstractTensor):
        backwards = torch.empty(operand.sizes[::-1], dtype=operand.dtype, device="meta")
        return backwards.permute(*reversed(range(operand.rank))) if operand.rank else backwards
    return operand


class _Follower(TorchDispatchMode):
    """It follows the kernel of the operator `inside` too, where that is written in torch."""

    def __init__(
        self, operands: Sequence[Any], weights: Sequence[torch.Tensor], inside: Any = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inside = inside
        self.weights = {weight.untyped_storage() for weight in weights}
        self.sizes = weakref.WeakKeyDictionary({t.untyped_storage(): 0 for t in _among(operands)})
        self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the whole compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self.inside:
            device = getattr(DispatchKey, _among((args, kwargs))[0].device.type.upper())
            with self:
                return func.redispatch(DispatchKeySet(device), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        read, made = _among((args, kwargs)), _among(result)
        fresh = [t.untyped_storage() for t in made if t.untyped_storage() not in self.sizes]
        if fresh or func._schema.is_mutable:
            self.sizes.update((storage, storage.nbytes()) for storage in fresh)
            call = KernelCall(
                func.overloadpacket.__name__,
                [AbstractTensor.of(t) for t in read if t.untyped_storage() not in self.weights],
                [AbstractTensor.of(t) for t in read if t.untyped_storage() in self.weights],
                [AbstractTensor.of(t) for t in made],
            )
            self.peak = max(self.peak, sum(self.sizes.values()) + _scratch(func, call, args))
        return result


def _scratch(func: Any, call: KernelCall, args: Sequence[Any]) -> int:
    if call.name in ("convolution", "_convolution"):
        x, weight, y = AbstractTensor.of(args[0]), AbstractTensor.of(args[1]), call.results[0]
        return convolution_scratch(x, weight, y, args[6], not has_convolution_kernels(x.dtype))
    if call.name.startswith("_fft_"):
        shape = max(args[0].shape, call.results[0].sizes, key=sum)
        longest = max((shape[axis] for axis in args[1] if not _is_smooth(shape[axis])), default=0)
        elements = min(math.prod(shape), _THREADS * longest)
        return call.scratch() + _CHIRP * elements * call.results[0].dtype.to_real().itemsize
    if call.name in ("index", "gather"):  # they pick from any layout, and may convert the indices
        indices = [
            t for t in call.operands if t.dtype != call.results[0].dtype or t.dtype == torch.bool
        ]
        return call._replace(operands=indices).scratch()
    if torch.Tag.pointwise in func.tags or call.name in ("cat", "stack", "cumsum"):
        # These read any layout, and copy only what has another type than they work in.
        dtype = max((t.dtype for t in (*call.results, *call.operands)), key=lambda d: d.itemsize)
        converted = [t for t in call.operands if t.dtype != dtype]
        return call._replace(operands=converted).scratch()
    # A kernel that serves every device is written in terms of others, which a dry run cannot see.
    is_made_of_others = func.has_kernel_for_dispatch_key(DispatchKey.CompositeExplicitAutograd)
    return call.scratch() * (2 if is_made_of_others else 1)


def _is_smooth(length: int) -> bool:
    """Whether it has no prime factor over 13."""
    return length < 2 or pow(2 * 3 * 5 * 7 * 11 * 13, 64, length) == 0


def _among(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
