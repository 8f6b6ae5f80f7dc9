"""RMSNorm is one class, and that is enough to read, stream, run and write it."""

import onnx
import pytest
import torch
from torch import nn

import anfopt
from anfopt import formats
from anfopt.check.compare import relative_error, tolerance
from anfopt.ops import Loop
from anfopt.ops.lanes import RMSNorm
from anfopt.testing import assert_equivalent, assert_region_rule

STRIPS = {"regions": [{"tile": {"H": 4}}]}


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.RMSNorm(8, **options)
        for weight in self.norm.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        return self.norm(self.conv(x).movedim(1, 3) * 1e-3)  # small enough for eps to matter


def streams(graph):
    """Whether there is a loop, and the norm is among what its step does."""
    loops = [node for node in graph.cnodes() if isinstance(node.callee, Loop)]
    inner = [node for called in graph.graphs() if called is not graph for node in called.cnodes()]
    return loops and any(isinstance(node.callee, RMSNorm) for node in inner)


def test_it_is_cut_along_every_axis_but_its_own():
    x, weight = torch.randn(2, 5, 3, 4, dtype=torch.float64), torch.randn(3, 4).double()
    assert assert_region_rule(RMSNorm(2), [x, weight]) == {2, 3}


@pytest.mark.parametrize("suffix", [".pt2", ".onnx", ".anf"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"eps": 1e-6}),
        (torch.float32, {"elementwise_affine": False}),
        (torch.float16, {}),
    ],
)
def test_it_streams_and_is_saved(dtype, options, suffix, tmp_path):
    torch.manual_seed(0)
    module, x = Block(**options).to(dtype).eval(), torch.randn(1, 3, 64, 6, dtype=dtype)
    graph = anfopt.optimize(anfopt.from_torch(module, (x,)), strategy=STRIPS).graph
    assert streams(graph)
    path = tmp_path / f"model{suffix}"
    anfopt.save(graph, path)
    for got in (anfopt.to_module(anfopt.load(path))(x), *formats.source_runner(path)([x])):
        assert relative_error(got, module(x)) <= tolerance(dtype)


@pytest.mark.parametrize(
    ("attributes", "recognized"), [("axis = 3, epsilon = 0.5", True), ("stash_type = 11", False)]
)
def test_onnx_has_it_too(attributes, recognized, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 11, opset_import: ["" : 23]>
        main (float[1, 2, 64, 3] x) => (float[1, 2, 64, 3] y) <float[3] w = {{1, -2, 3}}> {{
            pooled = MaxPool<kernel_shape = [3, 1], pads = [1, 0, 1, 0]>(x)
            y = RMSNormalization<{attributes}>(pooled, w)
        }}""")
    onnx.save(model, tmp_path / "source.onnx")
    graph = anfopt.optimize(anfopt.load(tmp_path / "source.onnx"), strategy=STRIPS).graph
    assert bool(streams(graph)) == recognized
    if recognized:
        anfopt.save(graph, tmp_path / "saved.onnx")
        for name in ("source.onnx", "saved.onnx"):
            run = formats.source_runner(tmp_path / name)
            assert_equivalent(graph, lambda x, run=run: run([x]))
