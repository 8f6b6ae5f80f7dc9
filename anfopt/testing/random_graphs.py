"""Random well-typed graphs."""

from __future__ import annotations

from collections.abc import Sequence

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
_MAX_ELEMENTS = 100_000
_MAX_CHANNELS = 32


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
        b = Builder(draw, 8 if wide else 1)
        inputs = _inputs(b, b.pick(dims), b.pick(dtypes), b.chance() if tall is None else tall)
        b.tensors += inputs
        for _ in range(b.integer(min_layers, max_layers)):
            x = b.pick(b.tensors) if b.chance(5) else b.tensors[-1]
            y = LAYERS[b.pick(layers)](b, x)
            if y.tensor.numel <= _MAX_ELEMENTS * (1 + wide) and y.tensor.sizes[
                1
            ] <= _MAX_CHANNELS * (1 + 2 * wide):
                b.tensors.append(y)
        made = b.tensors[len(inputs) :]
        assume(made)
        read = {arg for node in toposort(made) for arg in node.args}
        outputs: list[AnfNode] = [y for y in made if y not in read or b.chance(8)]
        result = _ShownGraph("main", inputs, CNode(MakeTuple(), outputs))
        assume(_well_conditioned(result))
        return result

    return graph()


def _inputs(b: Builder, count: int, dtype: torch.dtype, tall: bool) -> list[Parameter]:
    sizes = [b.integer(3, (24, 13, 7)[count - 1]) for _ in range(count)]
    if tall:
        sizes[0] = b.integer(32, 96)
    batch, channels = b.pick((1, 1, 2, 3)), b.pick((2, 3, 4, 1, 6)) * b.width
    abstract = AbstractTensor(dtype, (batch, channels, *sizes))
    return [Parameter(name, abstract) for name in ("xy" if b.chance(5) else "x")]


def _well_conditioned(graph: FuncGraph) -> bool:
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
