"""A file, a graph or a module, as a graph for each size."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence

from .. import formats
from ..errors import InputError
from ..ir import AbstractTensor, FuncGraph
from ..pipeline.arguments import unfixed_inputs, with_shapes
from ..pipeline.orders import KEY
from ..pipeline.sized import Sized
from ..pipeline.sizes import Sizes, described, roomy_sizes
from ..runtime.module import MAX_SIZES
from ..signature.model import Signature
from ..support.recent import Recent
from .layouts import Layout, sliding_axes
from .refitting import Rigid, for_sizes

_EXPORT = (
    "Export it with dynamic sizes: dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},) in torch.export"
)


class OtherSizes(enum.Enum):
    """What a model that was exported at one size does with data of another."""

    REFUSED = enum.auto()
    OFFERED = enum.auto()
    """Refused too, with word of --any-size if the model is fully convolutional."""
    TAKEN = enum.auto()
    """The user vouches for what no graph shows: that its code does the same at each size."""


class Model:
    """What does not depend on the size is done once, and all sizes share its weights."""

    def __init__(
        self, graph: FuncGraph, device: str, other_sizes: OtherSizes = OtherSizes.REFUSED
    ) -> None:
        self.source, self.signature, self._other_sizes = graph, Signature.of(graph), other_sizes
        self._device, self._recent = device, Recent[FuncGraph](MAX_SIZES)
        self.tensors = {
            p.name: p.tensor for p in graph.parameters if isinstance(p.abstract, AbstractTensor)
        }

    @functools.cached_property
    def graph(self) -> FuncGraph:
        graph = Sized(self.source, device=self._device).graph
        recorded = {key: value for key, value in self.source.attrs.items() if key == KEY}
        return FuncGraph(graph.name, graph.parameters, graph.output, graph.attrs | recorded)

    def layout(self, name: str, count: int | None, rank: int) -> Layout:
        """That of an input. What the graph does not tell follows the data, which has `rank` axes,
        `count` of them spatial if that is known."""
        dims = self.tensors[name].shape
        dims = (None,) * (rank if count is None else count + 2) if dims is None else dims
        if name in self._sliding:
            return Layout.of(dims, self._sliding[name])
        return Layout.guessed(dims, max(len(dims) - 2, 0) if count is None else count)

    @functools.cached_property
    def _sliding(self) -> Mapping[str, tuple[int, ...]]:
        try:
            graph = self._fixed(self.graph, roomy_sizes(self.graph))
        except InputError:
            return {}
        return {} if unfixed_inputs(graph) else sliding_axes(graph)

    def at(self, shapes: Sizes) -> FuncGraph:
        """Raises InputError for sizes that it refuses, and Rigid if it takes only its own."""
        return self._recent.get(tuple(shapes.items()), functools.partial(self._at, shapes))

    def _at(self, shapes: Sizes) -> FuncGraph:
        exported = {name: self._as_exported(name, shape) for name, shape in shapes.items()}
        if self._other_sizes is OtherSizes.REFUSED:
            exported = dict(shapes)
        self.signature.bind(exported)
        graph = self._fixed(self.graph, exported)
        if exported == shapes:
            return graph
        try:
            other = for_sizes(graph, shapes)
        except (Rigid, InputError) as error:
            raise type(error)(
                f"the model was exported for {described(exported)} and cannot take "
                f"{described(shapes)}, since {error}. {_EXPORT}"
            ) from error
        if self._other_sizes is OtherSizes.OFFERED:
            raise Rigid(
                f"the model was exported for {described(exported)}, not {described(shapes)}. "
                f"{_EXPORT}. Or pass --any-size, if its code does the same at every size"
            )
        return other

    def is_refitted(self, shapes: Sizes) -> bool:
        return any(self._as_exported(name, shape) != shape for name, shape in shapes.items())

    def _as_exported(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """With the model's own extents, where it has fixed the batch or the spatial ones."""
        dims = self.tensors[name].shape
        if dims is None or len(dims) != len(shape):
            return tuple(shape)
        pairs = list(zip(dims, shape, strict=True))
        if all(old == new or not isinstance(old, int) for old, new in pairs):
            return tuple(shape)
        layout = self.layout(name, None, len(dims))
        free = (*layout.spatial, layout.batch)
        return tuple(
            old if isinstance(old, int) and axis in free else new
            for axis, (old, new) in enumerate(pairs)
        )

    @staticmethod
    def _fixed(graph: FuncGraph, shapes: Sizes) -> FuncGraph:
        unfixed = unfixed_inputs(graph)
        graph = with_shapes(graph, {name: shapes[name] for name in shapes if name in unfixed})
        return formats.for_torch(graph)
