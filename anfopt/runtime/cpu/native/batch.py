"""Several kernels in one call of the library, so that the threads do not wait for Python."""

from __future__ import annotations

import collections
import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ....errors import AnfoptError, InputError
from ....ir import AnfNode
from ....target import CPU
from .. import arena
from ..pages import mapped
from ..subpixel import cropped
from . import abi
from .launch import Launch

Allocator = Callable[[Sequence[int], Sequence[int]], torch.Tensor]
"""Makes a float32 tensor of these sizes and dense strides."""


def on_heap(sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """Or on huge pages, from the size at which the heap would map and fault it in afresh."""
    if (size := 4 * math.prod(sizes)) >= CPU.cost.heap_limit:
        return mapped(size, torch.float32).as_strided(sizes, strides)
    return torch.empty_strided(sizes, strides, dtype=torch.float32, device="cpu")


class Batch:
    """Takes the values of `inputs`, runs `launches` in order, and returns the values of `results`:
    a tuple, unless there is just one.

    A node in `offsets` lies there in the loop's block. The others are results, and come from
    `allocate`.
    """

    def __init__(
        self,
        launches: Mapping[AnfNode, Launch],
        results: Sequence[AnfNode],
        offsets: Mapping[AnfNode, int],
        allocate: Allocator,
    ) -> None:
        read = (node for launch in launches.values() for node in launch.operands)
        self.inputs = [node for node in dict.fromkeys(read) if node not in launches]
        self.launches, self._allocate = list(launches.values()), allocate
        self._shapes = [torch.Size(node.tensor.sizes) for node in self.inputs]
        self._results = [(launches[node], offsets.get(node)) for node in results]
        self._is_placed = any(node in offsets for node in launches)

        # The words of a call: the block's address, each input's and its strides, each result's.
        word, count = dict[AnfNode, int](), 1
        for node in self.inputs:
            word[node], count = count, count + 1 + node.tensor.rank
        for node in results:
            word[node], count = count, count + 1
        self._pack = struct.Struct(f"{count}q").pack

        def slot(node: AnfNode, dims: Sequence[int], written: bool = False) -> abi.Slot:
            if node not in launches:
                return abi.Slot(word[node], 0, True, tuple(dims))
            strides, crops = launches[node].strides, () if written else launches[node].crops
            offset = 0 if node in word else offsets[node]
            offset += 4 * sum(strides[axis] * start for axis, start, _ in crops)
            steps = tuple(0 if dim < 0 else strides[dim] for dim in dims)
            return abi.Slot(word.get(node, 0), offset, False, steps)

        slots = [
            each
            for node, launch in launches.items()
            for each in (slot(node, launch.result_dims, True), *(slot(*s) for s in launch.sources))
        ]
        self._layers = (abi.Layer * len(launches))(*(launch.layer for launch in self.launches))
        self._slots = (abi.Slot * len(slots))(*slots)
        self._fixed = ctypes.addressof(self._layers), len(launches), ctypes.addressof(self._slots)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        words = [arena.block().data_ptr() if self._is_placed else 0]
        for tensor, shape in zip(tensors, self._shapes, strict=True):
            if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_cpu:
                raise InputError(
                    f"expected float32 of shape {tuple(shape)} on the CPU, not {tensor.dtype} of "
                    f"shape {tuple(tensor.shape)} on {tensor.device}"
                )
            if tensor.is_neg():  # its memory holds the opposite numbers
                return self(*(each.resolve_neg() for each in tensors))
            words.append(tensor.data_ptr())
            words += tensor.stride()
        results = []
        for launch, offset in self._results:
            if offset is None:
                result = self._allocate(launch.shape, launch.strides)
            else:
                result = arena.block().as_strided(launch.shape, launch.strides, offset // 4)
            words.append(result.data_ptr())
            results.append(cropped(result, launch.crops))
        _, run, parallel_for = self.launches[0].library
        status = run(*self._fixed, self._pack(*words), parallel_for, torch.get_num_threads())
        if status == abi.Status.NO_MEMORY:
            raise MemoryError("there is no memory left for a kernel's scratch")
        if status == abi.Status.SHORT_SCRATCH:
            raise AnfoptError(
                "a CPU kernel needs more scratch than was counted for it. This is a fault in "
                "anfopt; ANFOPT_KERNELS=library avoids it"
            )
        return results[0] if len(results) == 1 else tuple(results)

    def seconds(self) -> collections.Counter[abi.Kind]:
        """The time that each kind of kernel has taken so far."""
        spent = collections.Counter[abi.Kind]()
        for layer in self._layers:
            spent[abi.Kind(layer.kind)] += layer.nanoseconds / 1e9
        return spent
