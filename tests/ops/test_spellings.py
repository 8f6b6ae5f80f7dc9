"""Source operators that are read as a few primitives, so that regions pass through them."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt import formats
from anfopt.ops import Foreign, OnnxOp, Take
from anfopt.testing import assert_equivalent, assert_region_rule


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def after_a_convolution(function):
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Calls(function)).eval()


def whole_nodes(graph):
    """Those that read the input and are left out of strips along H."""
    result = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 4}}]})
    assert_equivalent(graph, result.graph)
    left = (node for node in result.report.nodes if node.outcome in ("whole", "refused"))
    return [node.type for node in left if "reads no input" not in node.reason]


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x.float().square()


def quantized(x):
    codebook = torch.linspace(-1, 1, 120).view(30, 4)
    codes = torch.cdist(x.movedim(1, -1).reshape(-1, 4), codebook).argmin(1)
    return F.embedding(codes, codebook)


STREAMED = {
    "vector quantizer": quantized,
    "autocast off": without_autocast,
    "channels reordered": lambda x: x[:, [2, 0, 0, 3]],
    "channel shuffle": lambda x: F.channel_shuffle(x, 2),
    "channels tiled": lambda x: x.repeat(1, 3, 1, 1),
    "ellipsis": lambda x: torch.einsum("bc...,dc->bd...", x, torch.arange(8.0).view(2, 4)),
    "filter by FFT": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.tensor([1, 2j, 0, -1])),
    "parts of a spectrum": lambda x: torch.view_as_real(torch.fft.fft2(x, dim=(1, 3)).conj() * 2),
    "L1 norm": lambda x: F.normalize(x, p=1),
    # Torch has no kernels for these, but composes them of other operators.
    "distance": lambda x: F.pairwise_distance(x[:, :2], x[:, 2:]),
    "diff": lambda x: x.diff(dim=2),
    "tensor_split": lambda x: torch.hstack(x.tensor_split(3, 1)[::-1]),
    "tile": lambda x: x.tile(2, 1, 1),
}


@pytest.mark.parametrize("name", STREAMED)
def test_it_streams(name):
    module, x = after_a_convolution(STREAMED[name]), torch.randn(1, 3, 12, 6)
    graph = anfopt.from_torch(module, (x,))
    assert_equivalent(graph, module, [x])
    assert not whole_nodes(graph)


def test_a_composite_with_an_unknown_part_stays_as_it_came():
    graph = anfopt.from_torch(Calls(torch.argsort), (torch.randn(1, 3, 12, 6),))
    assert [n.type_name for n in graph.cnodes() if isinstance(n.callee, Foreign)] == [
        "aten.argsort"
    ]


def test_a_transform_is_not_cut_along_its_own_axes():
    x = torch.randn(2, 3, 4)
    node = anfopt.from_torch(Calls(lambda x: torch.fft.rfft2(x, dim=(0, -1))), (x,)).cnodes()[0]
    assert assert_region_rule(node.callee, [x]) == {0, 2}


def test_rows_out_of_order_are_cut_along_the_other_axes():
    rows = (2, 0, 1, 0)
    assert assert_region_rule(Take(1, rows), [torch.randn(2, 3, 4), torch.tensor(rows)]) == {1}


WINDOWS = ", ".join(str(1 + 2 * tap + row) for tap in range(2) for row in range(8))
ONNX_NODES = {
    "one row": ("int64 i = {-1}", "Gather<axis = 1>(map, i)"),
    "a table": ("int64[2, 2] i = {3, -4, 1, 1}", "Gather<axis = 1>(map, i)"),
    "windows": (f"int64[2, 8] i = {{{WINDOWS}}}", "Gather<axis = 2>(map, i)"),
    "assignment": (
        "int64[1, 2, 2] i = {0, 1, 0, 2}",
        "ScatterND(map, i, part)",
    ),
    "L1": ("int64[1] i = {1}", "ReduceL1(map, i)"),
    "L2": ("int64[1] i = {-1}", "ReduceL2<keepdims = 0>(map, i)"),
    "einsum": ("float[4] i = {1, 2, 3, 4}", 'Einsum<equation = "bc...,c->b...">(map, i)'),
}


@pytest.mark.parametrize("name", ONNX_NODES)
def test_it_streams_from_onnx(name, tmp_path):
    constant, node = ONNX_NODES[name]
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        main (float[1, 4, 12, 6] x) => (float[] y) <{constant}> {{
            map = MaxPool<kernel_shape = [3, 1], pads = [1, 0, 1, 0]>(x)
            part, rest = Split<axis = 1, num_outputs = 2>(map)
            y = {node}
        }}""")
    onnx.save(model, tmp_path / "source.onnx")
    graph = anfopt.load(tmp_path / "source.onnx")
    assert not [node for node in graph.cnodes() if isinstance(node.callee, OnnxOp)]
    assert not whole_nodes(graph)
    anfopt.save(graph, tmp_path / "saved.onnx")
    for file in ("source.onnx", "saved.onnx"):
        run = formats.source_runner(tmp_path / file)
        assert_equivalent(graph, lambda x, run=run: run([x]))


@pytest.mark.parametrize(("gated", "kinds"), [("x", ["Mish"]), ("z", ["Softplus", "Tanh", "Mul"])])
def test_mish_is_joined_from_its_three_nodes(gated, kinds, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        main (float[9] x, float[9] z) => (float[9] y) {{
            soft = Softplus(x)  gate = Tanh(soft)  y = Mul({gated}, gate)
        }}""")
    onnx.save(model, tmp_path / "m.onnx")
    graph, run = anfopt.load(tmp_path / "m.onnx"), formats.source_runner(tmp_path / "m.onnx")
    assert [node.type_name for node in graph.cnodes() if node.type_name != "MakeTuple"] == kinds
    assert_equivalent(graph, lambda *xs: run(xs))
