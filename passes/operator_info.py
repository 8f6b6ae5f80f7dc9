"""How one convolution is split, and the factory in which users register their own way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, cast

import attrs
import torch

from anfopt.errors import PassError
from anfopt.ir import AnfNode, CNode, callee_of
from anfopt.ir.limits import MAX_PARTS
from anfopt.ir.origins import SPLIT_MARK, names_of
from anfopt.ops import (
    Cast,
    Concat,
    ConvBase,
    ConvTranspose,
    Op,
    Pointwise,
    Refusal,
    Slice,
    is_depthwise,
    piece_of,
)
from anfopt.strategy.model import CONV_TYPES, SplitStrategy

_OP_TYPES = [name for name in CONV_TYPES if not name.startswith("Depthwise")]
_HALF_TYPES = (torch.float16, torch.bfloat16)
_DTYPES = (torch.float32, torch.float64, *_HALF_TYPES)
_ROLES = ("input", "weight", "bias")


class UnfixedExtent(Refusal):
    """A split needs an extent that is dynamic. ParallelPass adds the flag that would fix it."""


@attrs.frozen
class SplitOpKey:
    """What picks an OperatorInfo: a type such as "Conv2D", a dtype, and whether it is depthwise."""

    op_type: str
    dtype: torch.dtype
    is_depthwise: bool = False

    @classmethod
    def of(cls, node: CNode) -> SplitOpKey:
        op = cast(ConvBase, node.callee)
        return cls(op.type_name, node.tensor.dtype, is_depthwise(op, node.args[1].tensor))


class OperatorInfo:
    """Builds the subgraph that replaces one node. The strategy's `devices` are already resolved."""

    def __init__(self, node: CNode, strategy: SplitStrategy) -> None:
        self.node = node
        self.strategy = strategy
        self.name = node.name + SPLIT_MARK

    def split(self) -> AnfNode:
        """New nodes that read the node's arguments and compute its value. Raises Refusal."""
        raise NotImplementedError

    def devices(self) -> Iterator[str | None]:
        """The device of each part in turn, without end."""
        return itertools.cycle(self.strategy.devices or [self.node.device])


class ConvInfo(OperatorInfo):
    """The built-in split of ordinary, depthwise and transposed convolutions."""

    def count(self) -> int:
        """How many parts the strategy asks for, without building any. Raises Refusal."""
        tiles = (-(-self._extent(axis)[0] // size) for axis, size in self.strategy.tile)
        count = math.prod(tiles) if self.strategy.tile else len(self.strategy.ratio)
        if count > MAX_PARTS:
            raise Refusal(f"{count} parts are more than the limit of {MAX_PARTS}")
        return count

    def split(self) -> AnfNode:
        strategy = self.strategy
        self.count()
        if strategy.tile:
            cuts = [(axis, self._tiles(axis, size)) for axis, size in strategy.tile]
        else:
            cuts = [(strategy.axis, self._shares(strategy.axis, strategy.ratio))]
        self._parts = zip(itertools.count(), self.devices())
        # Channels go last, as their parts may be several convolutions or a sum.
        return self._cut(self.node, sorted(cuts, key=lambda cut: cut[0] in ("CIN", "COUT")))

    def _extent(self, axis: str) -> tuple[int, int]:
        """The extent that a split divides, and the block that it cannot cut."""
        op = cast(ConvBase, self.node.callee)
        cin, cout = op.channels(self.node.args[1].tensor)
        if axis == "CIN":
            return cin, cin // op.groups if op.groups > 1 else 1
        if axis == "COUT":
            return cout, 1
        axes = op.named_axes(self.node.tensor)
        if axis not in axes:
            raise Refusal(f"a {op.type_name} has no axis {axis}, only {', '.join(sorted(axes))}")
        size, read = (node.tensor.dims[axes[axis]] for node in (self.node, self.node.args[0]))
        if not isinstance(size, int) or not isinstance(read, int):
            raise UnfixedExtent(f"the extent of {axis} is not fixed")
        return size, 1

    def _shares(self, axis: str, ratio: Sequence[int]) -> list[int]:
        """Borders at the rounded-up shares, moved just enough to leave no part empty."""
        extent, block = self._extent(axis)
        size, total = extent // block, sum(ratio)
        if len(ratio) > size:
            room = f"{size} groups" if block > 1 else f"an extent of {size}"
            raise Refusal(f"cannot make {len(ratio)} parts of {room} along {axis}")
        borders = [0]
        for done, share in enumerate(itertools.accumulate(ratio), 1):
            border = max(-(-size * share // total), borders[-1] + 1)
            borders.append(min(border, size - (len(ratio) - done)))
        return [border * block for border in borders]

    def _tiles(self, axis: str, size: int) -> list[int]:
        extent, block = self._extent(axis)
        if size < extent and size % block:
            raise Refusal(f"a tile of {size} along {axis} would cut groups of {block} channels")
        return [*range(0, extent, size), extent]

    def _cut(self, conv: CNode, cuts: Sequence[tuple[str, list[int]]]) -> AnfNode:
        """`conv`, divided along the first of `cuts`, each part along the rest, and merged."""
        (axis, borders), *rest = cuts
        op = cast(ConvBase, conv.callee)
        spans = list(itertools.pairwise(borders))
        if rest and axis in ("CIN", "COUT"):
            raise Refusal("a tile divides CIN or COUT, not both")
        if axis == "CIN" and op.groups == 1 and len(spans) > 1:
            return self._summed(conv, spans)
        if axis == "CIN":
            cin, cout = op.channels(conv.args[1].tensor)
            spans = [(lo * cout // cin, hi * cout // cin) for lo, hi in spans]
        index = op.named_axes(conv.tensor).get(axis, 1)
        results = []
        for lo, hi in spans:
            name, device = (self.name, None) if rest else self._next_part()
            for number, (piece, start, stop) in enumerate(self._pieces(conv, index, lo, hi)):
                piece.name, piece.device = f"{name}_{number}" if number else name, device
                whole = self._cut(piece, rest) if rest else piece
                results.append(self._rows(whole, index, start, stop, "output"))
        if len(results) == 1:
            return results[0]
        merged = self._new(Concat(index), results, f"Concat_{self.name}", self.node.device)
        merged.abstract = conv.abstract
        return merged

    def _pieces(self, conv: CNode, axis: int, lo: int, hi: int) -> Iterator[tuple[CNode, int, int]]:
        """Convolutions, and the rows of each, that together are rows `[lo, hi)` of `conv`.

        Output channels that start or end inside a group take a convolution for that group.
        """
        groups = cast(ConvBase, conv.callee).groups
        block = cast(int, conv.tensor.dims[1]) // groups if axis == 1 and groups > 1 else 1
        inner = (min(-(-lo // block) * block, hi), max(hi // block * block, lo))
        for start, stop in itertools.pairwise(sorted({lo, *inner, hi})):
            piece, first = self._piece(conv, axis, start, stop)
            if stop - start < block:
                piece, first = self._piece(piece, axis, start - first, stop - first)[0], start
            yield piece, start - first, stop - first

    def _piece(self, conv: CNode, axis: int, lo: int, hi: int) -> tuple[CNode, int]:
        """The region rule's convolution for those rows, and the first row that it yields."""
        piece = piece_of(conv, axis, lo, hi)
        args = [
            arg if need is None else self._rows(arg, *need, role)
            for arg, need, role in zip(conv.args, piece.needs, _ROLES, strict=False)
        ]
        node = self._new(piece.op, args, self.name, None)
        node.abstract = conv.tensor.resized(axis, piece.hi - piece.lo)
        return node, piece.lo

    def _summed(self, conv: CNode, spans: Sequence[tuple[int, int]]) -> AnfNode:
        """The sum over runs of input channels. Half types convolve and add in float32."""
        x, weight, *bias = conv.args
        op, dtype = cast(ConvBase, conv.callee), conv.tensor.dtype
        axis = 0 if isinstance(op, ConvTranspose) else 1
        total: CNode | None = None
        for lo, hi in spans:
            name, device = self._next_part()
            args = [self._rows(x, 1, lo, hi, "input"), self._rows(weight, axis, lo, hi, "weight")]
            args += bias if total is None else []
            if dtype in _HALF_TYPES:
                args = [self._new(Cast(torch.float32), [a], f"Cast_{name}", device) for a in args]
            part = self._new(op, args, name, device)
            part.abstract = attrs.evolve(conv.tensor, dtype=part.tensor.dtype)
            if total is not None:
                add = Pointwise("add")
                part = self._new(add, [total, part], f"AddN_{self.name}", self.node.device)
            total = part
        assert total is not None
        if dtype in _HALF_TYPES:
            return self._new(Cast(dtype), [total], f"Cast_{self.name}", self.node.device)
        return total

    def _next_part(self) -> tuple[str, str | None]:
        number, device = next(self._parts)
        return f"{self.name}{number}", device

    def _rows(self, node: AnfNode, axis: int, lo: int, hi: int, role: str) -> AnfNode:
        return sliced(node, axis, lo, hi, f"Split_{self.name}_{role}", names_of(self.node))

    def _new(self, op: Op, args: Sequence[AnfNode], name: str, device: str | None) -> CNode:
        return CNode(op, args, name=name, origins=names_of(self.node), device=device)


def sliced(
    node: AnfNode,
    axis: int,
    lo: int,
    hi: int,
    name: str,
    origins: tuple[str, ...],
    is_split: bool = True,
) -> AnfNode:
    """Rows `[lo, hi)` of `node`, cut on its own device so that only those rows travel."""
    if (lo, hi) == (0, node.tensor.dims[axis]):
        return node
    device = node.device if isinstance(node, CNode) else None
    inner = callee_of(node)
    if isinstance(inner, Slice) and (inner.axis, inner.step) == (axis, 1):
        source = cast(CNode, node)
        if source.origins == origins:
            node, lo, hi = source.args[0], lo + inner.start, hi + inner.start
    return CNode(
        Slice(axis, lo, hi), [node], name=name, origins=origins, device=device, is_split=is_split
    )


class OperatorInfoFactory:
    """Finds the OperatorInfo for a key: the one that a user registered, else the built-in one."""

    _registered: ClassVar[dict[SplitOpKey, type[OperatorInfo]]] = {}

    @classmethod
    def register(cls, key: SplitOpKey, info: type[OperatorInfo]) -> None:
        """Split the convolutions of this key with `info` from now on."""
        if key.op_type not in _OP_TYPES or not isinstance(key.dtype, torch.dtype):
            raise PassError(
                f"no node has {key}: it takes one of {', '.join(_OP_TYPES)}, and a torch.dtype"
            )
        if not (isinstance(info, type) and issubclass(info, OperatorInfo)):
            raise PassError(f"{info!r} is not a subclass of OperatorInfo")
        cls._registered[key] = info

    @classmethod
    def unregister(cls, key: SplitOpKey) -> None:
        """Undo `register`: the built-in split applies again."""
        if cls._registered.pop(key, None) is None:
            raise PassError(f"no OperatorInfo is registered for {key}")

    @classmethod
    def find(cls, key: SplitOpKey) -> type[OperatorInfo] | None:
        built_in = key.op_type in _OP_TYPES and key.dtype in _DTYPES
        return cls._registered.get(key, ConvInfo if built_in else None)
