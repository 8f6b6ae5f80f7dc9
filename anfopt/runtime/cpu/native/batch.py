"""Several kernels in one call of the library, so that the threads do not wait for Python."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from ....errors import AnfoptError, InputError
from ....ir import AnfNode
from ....ir.syntax import dtype_name
from ....target import CPU
from ...buffers import is_opaque
from ...device import Outlet
from .. import arena
from ..pages import mapped
from ..subpixel import cropped
from ..views import has_strides
from . import abi
from .launch import Launch, Source
from .library import Library

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]
"""Makes a tensor of these sizes and dense strides."""


def on_heap(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Or on huge pages, from the size at which the heap would map and fault it in afresh."""
    if (size := dtype.itemsize * math.prod(sizes)) >= CPU.cost.heap_limit:
        return mapped(size, dtype).as_strided(sizes, strides)
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")


def is_addressable(x: object) -> bool:
    """Whether `x` is an ordinary tensor on the CPU, whose memory holds just its numbers."""
    return type(x) is torch.Tensor and x.is_cpu and not (is_opaque(x) or x.is_neg())


def perform(library: Library, calls: int, count: int, words: int | bytes) -> None:
    """Runs so many abi.Calls, which lie at an address."""
    status = library.run(calls, count, words, library.parallel_for, torch.get_num_threads())
    if status == abi.Status.NO_MEMORY:
        raise MemoryError("there is no memory left for a kernel's scratch")
    if status == abi.Status.SHORT_SCRATCH:
        raise AnfoptError(
            "a CPU kernel needs more scratch than was counted for it. This is a fault in "
            "anfopt; ANFOPT_KERNELS=library avoids it"
        )


class Batch:
    """Takes the values of `inputs`, runs `launches` in order, and returns the values of `results`:
    a tuple, unless there is just one.

    A node in `offsets` lies there in the loop's block. The others are results, and come from
    `allocate`. A launch reads the result of another through a view, so by steps of its own.

    `outlets` has the results that are outputs of a step, with their numbers. If there are any, the
    first argument is the step's given memory, which takes the place of `allocate` where it suits.
    """

    def __init__(
        self,
        launches: Mapping[AnfNode, Launch],
        results: Sequence[AnfNode],
        offsets: Mapping[AnfNode, int],
        allocate: Allocator,
        outlets: Mapping[AnfNode, tuple[int, Outlet]] = MappingProxyType({}),
    ) -> None:
        read = (node for launch in launches.values() for node in launch.operands)
        self.inputs = [node for node in dict.fromkeys(read) if node not in launches]
        self.launches, self._allocate = list(launches.values()), allocate
        self._types = [(torch.Size(node.tensor.sizes), node.tensor.dtype) for node in self.inputs]
        self.outlets = outlets
        self.results = [
            (
                launches[node].result,
                offsets.get(node),
                outlets[node][0] if node in outlets else None,
            )
            for node in results
        ]
        self._is_placed = any(node in offsets for node in launches)

        # The words of a call: the block's address, each input's and its strides, each result's.
        word, count = dict[AnfNode, int](), 1
        for node in self.inputs:
            word[node], count = count, count + 1 + node.tensor.rank
        for node in results:
            word[node], count = count, count + 1
        self._pack = struct.Struct(f"{count}q").pack

        def place(node: AnfNode) -> tuple[int, int]:
            return (word[node], 0) if node in word else (0, offsets[node])

        def read_slot(source: Source) -> abi.Slot:
            (at, offset), skipped = place(source.node), source.offset
            if launch := launches.get(source.node):
                strides, crops = launch.result.strides, launch.result.crops
                skipped += sum(strides[axis] * start for axis, start, _ in crops)
            offset += source.node.tensor.dtype.itemsize * skipped
            return abi.Slot(at, offset, tuple(source.dims), tuple(source.steps))

        slots = []
        for node, launch in launches.items():
            slots.append(abi.Slot(*place(node), (-1,) * 5, tuple(launch.result.steps)))
            slots += map(read_slot, launch.sources)
        self._layers = (abi.Layer * len(launches))(*(launch.layer for launch in self.launches))
        for number, (before, node) in enumerate(itertools.pairwise(launches), 1):
            # What a launch reads is alive, so its result lies elsewhere.
            own = set(launches[node].operands)
            is_apart = before not in own and own.issuperset(launches[before].operands)
            self._layers[number].overlaps = is_apart
        self._slots = (abi.Slot * len(slots))(*slots)
        self._call = abi.Call(*self.call(0))

    def call(self, word: int) -> tuple[int, int, int, int]:
        """The fields of an abi.Call whose words start at this one."""
        return (
            ctypes.addressof(self._layers),
            len(self._layers),
            ctypes.addressof(self._slots),
            word,
        )

    def __call__(self, *tensors: torch.Tensor) -> Any:
        results, launch = self.bound(tensors)
        launch()
        return results

    def bound(self, tensors: Sequence[Any]) -> tuple[Any, Callable[[], None]]:
        """The results, still empty, and a function that computes them from what `tensors` hold."""
        given, *tensors = tensors if self.outlets else ({}, *tensors)
        words, tensors = self._words(tensors)
        results = []
        for (sizes, strides, _, crops, dtype), offset, number in self.results:
            place = given.get(number)
            if is_addressable(place) and has_strides(sizes, place.stride(), strides):
                result = place
            elif offset is None:
                result = self._allocate(sizes, strides, dtype)
            else:
                result = (
                    arena.block().view(dtype).as_strided(sizes, strides, offset // dtype.itemsize)
                )
            words.append(result.data_ptr())
            results.append(cropped(result, crops))
        launch = functools.partial(self._launch, self._pack(*words), tensors)
        return results[0] if len(results) == 1 else tuple(results), launch

    def fill(self, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        """Computes `results`, which have the strides that their launches write."""
        words, tensors = self._words(tensors)
        self._launch(self._pack(*words, *(each.data_ptr() for each in results)), tensors)

    def _words(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], Sequence[torch.Tensor]]:
        """Those before the results', and the tensors that they point into."""
        words = [arena.block().data_ptr() if self._is_placed else 0]
        for tensor, (shape, dtype) in zip(tensors, self._types, strict=True):
            if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
                raise InputError(
                    f"expected {dtype_name(dtype)} of shape {tuple(shape)} on the CPU, not "
                    f"{dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)} on {tensor.device}"
                )
            if tensor.is_neg():  # its memory holds the opposite numbers
                return self._words([each.resolve_neg() for each in tensors])
            words.append(tensor.data_ptr())
            words += tensor.stride()
        return words, tensors

    def _launch(self, words: bytes, held: object) -> None:
        """`words` point into what is `held`."""
        perform(self.launches[0].library, ctypes.addressof(self._call), 1, words)

    def seconds(self) -> collections.Counter[abi.Kind]:
        """The time that each kind of kernel has taken so far."""
        spent = collections.Counter[abi.Kind]()
        for layer in self._layers:
            spent[abi.Kind(layer.kind)] += layer.nanoseconds / 1e9
        return spent
