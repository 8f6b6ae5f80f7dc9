"""Random well-typed graphs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from hypothesis import assume
from hypothesis import strategies as st

from ..check.compare import relative_error, tolerance
from ..errors import InputError
from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, MakeTuple, Parameter, to_text, toposort
from ..ops import Cast, evaluate
from ..ops.evaluate import lowering
from ..signature.model import example_inputs
from .builder import Builder
from .layers import LAYERS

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
) -> st.SearchStrategy[FuncGraph]:
    """Small graphs of fixed shape, with branches, shared weights and a tuple of outputs.

    `dims` are the numbers of spatial axes, and `layers` the kinds of layer to choose from. In a
    `tall` graph the input's first spatial axis has rows for many strips; None draws both kinds.
    A `wide` one has eight times the channels, enough for the runtime's vectorized kernels.
    Every node has its own origin. Rounding moves no output by more than a third of its
    tolerance, so a correct pass is not failed for the order of its sums.
    """
    if unknown := [name for name in layers if name not in LAYERS]:
        raise InputError(f"no layer is named {unknown[0]!r}; there are {', '.join(LAYERS)}")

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

    return graph()


def grow(b: Builder, layers: Sequence[str], count: int) -> None:
    """Draw `count` layers, mostly each on the last, and keep those that stay small."""
    elements, channels = _LIMITS if b.width == 1 else _WIDE_LIMITS
    for _ in range(count):
        x = b.pick(b.tensors) if b.chance(5) else b.tensors[-1]
        y = LAYERS[b.pick(layers)](b, x)
        if y.tensor.numel <= elements and y.tensor.sizes[1] <= channels:
            b.tensors.append(y)


def finished(b: Builder, inputs: Sequence[Parameter]) -> FuncGraph:
    """The graph that returns the tensors which nothing reads, and at times others."""
    made = [y for y in b.tensors if y not in inputs]
    read = {arg for node in toposort(made) for arg in node.args}
    outputs = [y for y in made if y not in read or b.chance(8)]
    return _ShownGraph("main", inputs, CNode(MakeTuple(), outputs))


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
    exact = evaluate(
        graph,
        [x.double() for x in inputs],
        load=lambda weight: _widened(weight.load()),
        lower=lambda op: lowering(Cast(torch.float64) if isinstance(op, Cast) else op),
    )
    return all(
        want.abs().max() > 0.05 and relative_error(got.double(), want) < tolerance(got.dtype) / 3
        for got, want in zip(evaluate(graph, inputs), exact, strict=True)
    )


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
