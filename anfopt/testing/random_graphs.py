"""Random well-typed graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from hypothesis import assume, reject
from hypothesis import strategies as st

from ..check.compare import relative_error, tolerance
from ..errors import InputError
from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, MakeTuple, Parameter, to_text, toposort
from ..ops import Cast, evaluate
from ..ops.evaluate import lowering
from ..signature.model import example_inputs
from .assertions import leaves
from .builder import Builder
from .examples import Plant, examples_of
from .layers import LAYERS
from .planting import plant_in, varied

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
WIDE = 8
"""The factor on channels that fills the runtime's vectorized kernels."""

_LIMITS, _WIDE_LIMITS = (100_000, 32), (200_000, 96)
"""The most elements and channels of a layer's result."""


class _ShownGraph(FuncGraph):
    """A graph that hypothesis reports in the text form, ready to paste into a test."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"parse('''\n{to_text(self)}''')"


def graphs(
    *,
    dims: Sequence[int] = (2, 1, 3),
    dtypes: Sequence[torch.dtype] = _DTYPES,
    layers: Sequence[str] = tuple(LAYERS),
    min_layers: int = 1,
    max_layers: int = 6,
    tall: bool | None = None,
    wide: bool = False,
    plant: Plant | Sequence[Plant] = (),
) -> st.SearchStrategy[FuncGraph]:
    """Small graphs of fixed shape, with branches, shared weights and a tuple of outputs.

    `dims` are the numbers of spatial axes, and `layers` the kinds of layer to choose from. In a
    `tall` graph the input's first spatial axis has rows for many strips; None draws both kinds.
    A `wide` one has eight times the channels, enough for the runtime's vectorized kernels.
    Each graph holds one of the examples, patterns or rules in `plant`, or near misses of it.
    An example is a graph or its text form, and keeps its rank and channels.
    Every node has its own origin. Rounding moves no output by more than a third of its
    tolerance, so a correct pass is not failed for the order of its sums.
    """
    if unknown := [name for name in layers if name not in LAYERS]:
        raise InputError(f"no layer is named {unknown[0]!r}; there are {', '.join(LAYERS)}")
    sources = (
        [plant] if isinstance(plant, Plant) or not isinstance(plant, Iterable) else list(plant)
    )
    if strange := [each for each in sources if not isinstance(each, Plant)]:
        kind = type(strange[0]).__name__
        raise InputError(f"plant takes patterns, rules, graphs and their text, not a {kind}")
    examples = [examples_of(each, tuple(dims)) for each in sources]

    @st.composite
    def planted(draw: st.DrawFn) -> FuncGraph:
        b = Builder.drawing(draw)
        example = varied(b, b.pick(examples)(b), dtypes)
        inputs = [Parameter(p.name, p.abstract) for p in example.parameters]
        count = b.integer(0, max_layers)
        before = b.integer(0, count)
        outputs = plant_in(b, example, _surrounded(b, inputs, layers, before))
        b.tensors += filter(_takes_layers, outputs)
        grow(b, layers, count - before if b.tensors else 0)
        result = finished(b, inputs, [y for y in outputs if y not in b.tensors or b.chance()])
        try:
            assume(is_well_conditioned(result) and (_is_finite(result) or not _is_finite(example)))
        except RuntimeError:  # torch has no kernel for the type, or refuses a near miss
            reject()
        return result

    @st.composite
    def graph(draw: st.DrawFn) -> FuncGraph:
        b = Builder.drawing(draw, WIDE if wide else 1)
        inputs = random_inputs(
            b, b.pick(dims), b.pick(dtypes), b.chance() if tall is None else tall
        )
        grow(b, layers, b.integer(min_layers, max_layers))
        assume(b.tensors != inputs)
        result = finished(b, inputs)
        assume(is_well_conditioned(result))
        return result

    return planted() if examples else graph()


def _takes_layers(node: AnfNode) -> bool:
    x = node.abstract
    is_float = isinstance(x, AbstractTensor) and x.dtype.is_floating_point
    return is_float and node.tensor.numel > 0 and 3 <= node.tensor.rank <= 5


def _surrounded(
    b: Builder, inputs: Sequence[Parameter], layers: Sequence[str], count: int
) -> list[AnfNode]:
    """For each input, the last tensor of its type that `count` layers make."""
    b.tensors += filter(_takes_layers, inputs)
    grow(b, layers, count if b.tensors else 0)
    latest = {y.abstract: y for y in b.tensors if y not in inputs}
    return [latest.pop(x.abstract, x) for x in inputs]


def grow(b: Builder, layers: Sequence[str], count: int) -> None:
    """Draw `count` layers, mostly each on the last, and keep those that stay small."""
    elements, channels = _LIMITS if b.width == 1 else _WIDE_LIMITS
    for _ in range(count):
        x = b.pick(b.tensors) if b.chance(5) else b.tensors[-1]
        y = LAYERS[b.pick(layers)](b, x)
        if y.tensor.numel <= elements and y.tensor.sizes[1] <= channels:
            b.tensors.append(y)


def finished(b: Builder, inputs: Sequence[Parameter], wanted: Sequence[AnfNode] = ()) -> FuncGraph:
    """The graph that returns `wanted`, the tensors which nothing reads, and at times others."""
    made = [y for y in b.tensors if y not in inputs]
    read = {arg for node in toposort([*made, *wanted]) for arg in node.args}
    outputs = [y for y in made if y not in read or b.chance(8)]
    return _ShownGraph("main", inputs, CNode(MakeTuple(), dict.fromkeys([*wanted, *outputs])))


def loosened(graph: FuncGraph, axes: Collection[int]) -> FuncGraph:
    """The graph with symbols for these axes of its inputs. Raises ShapeError if it needs them."""
    inputs = []
    for p in graph.parameters:
        dims = (f"s{axis}" if axis in axes else n for axis, n in enumerate(p.tensor.sizes))
        inputs.append(Parameter(p.name, AbstractTensor(p.tensor.dtype, tuple(dims))))
    new: dict[AnfNode, AnfNode] = dict(zip(graph.parameters, inputs, strict=True))
    for node in graph.cnodes():
        new[node] = node.like(node.callee, [new.get(arg, arg) for arg in node.args])
    return _ShownGraph(graph.name, inputs, new[graph.output])


def random_inputs(b: Builder, count: int, dtype: torch.dtype, tall: bool) -> list[Parameter]:
    """One or two inputs with `count` spatial axes. They become the first tensors of `b`."""
    sizes = [b.integer(3, (24, 13, 7)[count - 1]) for _ in range(count)]
    if tall:
        sizes[0] = b.integer(32, 96)
    batch, channels = b.pick((1, 1, 2, 3)), b.pick((2, 3, 4, 1, 6)) * b.width
    abstract = AbstractTensor(dtype, (batch, channels, *sizes))
    inputs = [Parameter(name, abstract) for name in ("xy" if b.chance(5) else "x")]
    b.tensors += inputs
    return inputs


def is_well_conditioned(graph: FuncGraph) -> bool:
    """Whether every output is far from zero, and close to what float64 gives."""
    inputs = example_inputs(graph)
    exact = in_float64(graph, inputs)
    return all(
        want.abs().max() > 0.05 and relative_error(_widened(got), want) <= tolerance(got.dtype) / 3
        for got, want in zip(evaluate(graph, inputs), exact, strict=True)
    )


def _is_finite(graph: FuncGraph) -> bool:
    """Whether all its values are. A near miss may pool a window that is nothing but padding."""
    every = FuncGraph("all", graph.parameters, CNode(MakeTuple(), graph.cnodes()))
    values = leaves(evaluate(every, example_inputs(graph)))
    return all(value.isfinite().all() for value in values if torch.is_tensor(value))


def in_float64(
    graph: FuncGraph,
    inputs: Sequence[torch.Tensor],
    change: Callable[[torch.Tensor], torch.Tensor] = lambda weight: weight,
) -> list[torch.Tensor]:
    exact = evaluate(
        graph,
        list(map(_widened, inputs)),
        load=lambda weight: change(_widened(weight.load())),
        lower=lambda op: lowering(Cast(torch.float64) if isinstance(op, Cast) else op),
    )
    return leaves(exact)


def _widened(tensor: Any) -> Any:
    return tensor.double() if torch.is_tensor(tensor) and tensor.is_floating_point() else tensor
