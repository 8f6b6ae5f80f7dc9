"""Shape rules compute with sizes that are not fixed."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import anfopt
from anfopt import formats, ops
from anfopt.check.compare import compare_outputs
from anfopt.ir import AbstractTensor, Parameter, toposort, weight_of
from anfopt.ir.symbolic import value_of
from anfopt.testing import graphs
from anfopt.testing.layers import LAYERS

FROM_FIXED_SHAPES = ops.Expand | ops.Reshape | ops.Resize | ops.Take
"""Their attributes hold extents, so they are read only where those are fixed."""


def tensor(*dims):
    return AbstractTensor(torch.float32, dims)


def at(abstract, known):
    dims = (n if isinstance(n, int) else n and value_of(n, known) for n in abstract.dims)
    return AbstractTensor(abstract.dtype, tuple(dims))


def freed(node, symbols):
    """The abstract of a value that an input decides, with symbols for some extents."""
    leaves = [node, *(arg for each in toposort([node]) for arg in each.args)]
    if not any(isinstance(leaf, Parameter) and not weight_of(leaf) for leaf in leaves):
        return node.abstract
    return AbstractTensor(node.tensor.dtype, tuple(symbols.get(n, n) for n in node.tensor.dims))


@pytest.mark.parametrize("layer", LAYERS)
@given(data=st.data())
def test_a_symbolic_result_at_given_sizes_is_the_result_on_those_sizes(layer, data):
    graph = data.draw(graphs(layers=[layer], dtypes=[torch.float32], max_layers=1, tall=False))
    for node in graph.cnodes():
        if not isinstance(node.callee, ops.Op) or isinstance(node.callee, FROM_FIXED_SHAPES):
            continue
        extents = {n for arg in node.args for n in getattr(arg.abstract, "shape", ())}
        # Equal extents get one symbol. An extent of 1 may be broadcast, and so stays a number.
        free = {n: f"s{n}" for n in sorted(extents - {1}) if data.draw(st.booleans())}
        if isinstance(node.callee, ops.LayerNorm):
            free.pop(node.tensor.sizes[-1], None)
        inputs = [freed(arg, free) for arg in node.args]
        known = {symbol: n for n, symbol in free.items()}
        assert at(node.callee.infer(inputs), known) == node.abstract


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(1, 3, 1), (2, 3, 2), (3, 2, 1), (4, 5, 1)]
)
def test_one_expression_holds_for_a_pool_that_rounds_up(kernel, stride, dilation):
    for pad, size in itertools.product(range(kernel // 2 + 1), range(4, 16)):
        op = ops.MaxPool((kernel,), (stride,), ((pad, pad),), True, (dilation,))
        made = op.lower(torch.zeros(1, 1, size))
        assert at(op.infer([tensor(1, 1, "h")]), {"h": size}) == AbstractTensor.of(made)


def test_sizes_that_cancel_are_seen_to_be_equal():
    x, weight, two = tensor("n", 4, "2*h"), tensor(4, 4, 2), ((2,), ((0, 0),), (1,))
    down = ops.Conv(*two).infer([x, weight])
    assert down == tensor("n", 4, "h")
    assert ops.ConvTranspose(*two).infer([down, weight]) == ops.Upsample((2,)).infer([down]) == x
    assert ops.Concat(2).infer([down, down]) == x
    assert ops.Pointwise("add").infer([tensor("h + 1"), tensor("1 + h")]) == tensor("h + 1")
    assert ops.Pointwise("add").infer([tensor("h"), tensor("w")]) == tensor(None)
    assert ops.Pad(((1, 2),)).infer([tensor(None)]) == tensor(None)


@pytest.mark.parametrize("route", [".pt2", ".onnx .pt2", ".pt2 .onnx"])
def test_computed_sizes_are_saved(route, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, ceil_mode=True)),
        *(nn.ConvTranspose2d(4, 4, 3, 2), nn.PixelShuffle(2), nn.ZeroPad2d(1), nn.Flatten(2)),
    ).eval()
    sizes = ({2: Dim.AUTO, 3: Dim.AUTO},)
    graph = anfopt.from_torch(module, (torch.randn(1, 3, 40, 44),), dynamic_shapes=sizes)
    for suffix in route.split():
        anfopt.save(anfopt.optimize(graph).graph, path := tmp_path / f"model{suffix}")
        x = torch.randn(1, 3, 37, 50)
        assert all(c.ok for c in compare_outputs(formats.source_runner(path)([x]), [module(x)]))
        graph = anfopt.load(path)
