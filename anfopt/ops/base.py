"""What every operator answers: its shape, its value in torch, and its region rule."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from ..ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    Primitive,
    ShapeError,
    Shares,
    as_tensor,
)
from ..ir.abstract import dims_agree
from ..ir.errors import AnfoptError

Inputs: TypeAlias = Sequence[Abstract]
"""What is known of a node's operands."""


class Refusal(AnfoptError):
    """An operator cannot be split as asked. The message is the reason, for the report."""


class Need(NamedTuple):
    """Rows `[lo, hi)` along `axis` of an input. With no rows, the piece omits that input."""

    axis: int
    lo: int
    hi: int


class Piece(NamedTuple):
    """`op`, given `needs` of the inputs (None: all of it), yields rows `[lo, hi)` of the output.

    These are the rows asked for, or more where the operator works in blocks. `pace` is how far
    the needs move for each row of output.
    """

    op: Op
    needs: tuple[Need | None, ...]
    lo: int
    hi: int
    pace: Fraction | int = 1


class Layout(enum.Enum):
    """When a result is sure to lie in row-major order, so that no kernel has to copy it."""

    UNKNOWN = enum.auto()
    ROW_MAJOR = enum.auto()
    """Always."""
    KEPT = enum.auto()
    """If its operands do."""
    MAY_BE_CHANNELS_LAST = enum.auto()
    """If it has one channel."""


class Site(NamedTuple):
    """A node, and what its scratch depends on beside types: its target, and where operands lie.

    The fields are the facts of these names that `target` and `analysis.storage` give.
    """

    node: CNode
    is_tuned: bool
    packs_weights: bool
    fuses_attention: bool
    has_convolution_kernels: Callable[[torch.dtype], bool]
    allocates: Callable[[AnfNode], bool]
    is_contiguous: Callable[[AnfNode], bool]
    is_constant: Callable[[AnfNode], bool]

    def dense_copy(self) -> int:
        """The bytes that it takes to make the first operand dense, in any order of its axes."""
        return 0 if self.allocates(x := self.node.args[0]) else x.abstract.nbytes

    def contiguous_copy(self, index: int = 0) -> int:
        return 0 if self.is_contiguous(x := self.node.args[index]) else x.abstract.nbytes


class Op(Primitive):
    """A primitive that computes. Subclasses are frozen attrs classes."""

    __slots__ = ()

    is_elementwise: ClassVar[bool] = False
    """Whether each element comes from the same element of each broadcast operand."""

    computes_halo: ClassVar[bool] = False
    """Whether a piece also makes rows for the halo that it reads, and then drops them."""

    result_layout: ClassVar[Layout] = Layout.UNKNOWN

    rearranges: ClassVar[bool] = False
    """Whether it only moves or converts elements. Of weights, the runtime computes that once."""

    @property
    def shares(self) -> Shares:
        """An operator whose `lower` may return a view must say so, or the view is overwritten."""
        return Shares.NONE

    def can_overwrite(self, index: int) -> bool:
        """Whether a kernel can put the result in this operand, given that it has the same type."""
        return False

    @property
    def has_effect(self) -> bool:
        """Whether it does more than compute its result, and so must run in its place."""
        return False

    @property
    def is_pure(self) -> bool:
        """Whether the operands alone decide the result. If not, passes leave it as it is."""
        return not self.has_effect

    def lower(self, *args: Any, **_: Any) -> Any:
        """Compute the result with plain, traceable torch operators. Arguments stay unchanged."""
        raise NotImplementedError

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        """The region rule: how to compute rows `[lo, hi)` along `axis` of the output alone.

        Raises Refusal for an axis, never for particular rows. A piece is an operator again, so
        a box is this rule applied once per axis. Pieces away from the borders that differ only
        in position should have equal operators: then they share one step of a loop. A part of
        the rows never needs an input row that all of them together do not need.
        """
        raise Refusal(f"{self.type_name} has no region rule")

    def expand(self, node: CNode) -> AnfNode | None:
        """New nodes that compute `node` and that regions can pass through, if it needs them."""
        return None

    def settled(self, node: CNode) -> AnfNode | None:
        """For an operator of dynamic sizes: what stands for `node`, if they are now fixed."""
        return None

    has_queries: ClassVar[bool] = False
    """Whether the rows of its result are the queries of an attention, which can be cut as H."""

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        """Which output axes a strategy's N, D, H and W mean, for operators that define it."""
        return {}

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        """Floating-point operations; 0 where a shape is not fixed."""
        return 0

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        """What `lower` holds at its peak beside its operands and its result."""
        return 0

    def scratch_at(self, site: Site) -> int:
        """Its scratch, for operators whose kernel depends on the target or on layouts."""
        return self.scratch_bytes([arg.abstract for arg in site.node.args], site.node.abstract)


def spatial_axes(output: AbstractTensor, count: int) -> dict[str, int]:
    """Names for the last `count` axes, and N where a batch and a channel axis precede them."""
    names = {name: output.rank - 1 - i for i, name in enumerate("WHD"[:count])}
    return names | {"N": 0} if output.rank == count + 2 else names


def tensors(inputs: Inputs, least: int, most: int = 0) -> list[AbstractTensor]:
    """The operands of a shape rule, which must be `least` (up to `most`) tensors."""
    if not least <= len(inputs) <= max(least, most):
        wanted = f"{least} to {most}" if most else least
        raise ShapeError(f"takes {wanted} operands, not {len(inputs)}")
    return [as_tensor(abstract) for abstract in inputs]


def with_axis(inputs: Inputs, axis: int) -> AbstractTensor:
    """The one operand of a shape rule, which must have this axis."""
    (x,) = tensors(inputs, 1)
    require(0 <= axis < x.rank, f"has no axis {axis}")
    return x


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def per_channel(inputs: Inputs, *names: str) -> list[AbstractTensor]:
    """The operands of a norm: a tensor, then the vectors `names` with an element per channel."""
    x, *vectors = tensors(inputs, 1 + len(names))
    require(x.rank >= 2, "needs a channel axis")
    fits = all(v.rank == 1 and dims_agree(v.dims[0], x.dims[1]) for v in vectors)
    require(fits, f"{', '.join(names[:-1])} and {names[-1]} need one element per channel")
    return [x, *vectors]


def extent(abstract: Abstract, axis: int) -> int:
    """An extent that a region rule needs to know."""
    size = as_tensor(abstract).dims[axis]
    if not isinstance(size, int):
        raise Refusal(f"the extent of axis {axis} is not fixed")
    return size


def passed_through(op: Op, axis: int, lo: int, hi: int, inputs: Inputs) -> Piece:
    """The piece that reads the same rows of its first input, and all of the others."""
    return Piece(op, (Need(axis, lo, hi), *[None] * (len(inputs) - 1)), lo, hi)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x.contiguous()`, as a call that a trace keeps even where `x` was contiguous already."""
    result: torch.Tensor = torch.ops.aten.contiguous.default(x)
    return result


def put(values: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])


def fixed(size: Dim) -> int:
    """An extent that must be a number."""
    if not isinstance(size, int):
        raise ShapeError("an extent is not fixed")
    return size


def part_of(node: CNode, role: str, op: Op, *args: AnfNode) -> CNode:
    """A new node on the way to what will stand for `node`."""
    return CNode(op, args, name=f"{node.name}.{role}", device=node.device)


def operands_of(node: Any, op: object) -> tuple[AnfNode, ...]:
    """The operands of `node` if it is a call of `op`, else none."""
    return node.args if isinstance(node, CNode) and node.callee == op else ()
