"""grid_sample, unfold and assignments to slices: read, cut, and written to each format."""

import itertools

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt import formats
from anfopt.ops import Foreign, GridSample, Unfold
from anfopt.testing import assert_equivalent, assert_region_rule

SAMPLERS = [
    GridSample(*how)
    for how in itertools.product(
        ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (False, True)
    )
]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def check(function, args, folder):
    """No operator stays opaque, and the graph and its saved forms agree with the function."""
    graph = anfopt.from_torch(Calls(function).eval(), args)
    assert not [node for node in graph.cnodes() if isinstance(node.callee, Foreign)]
    assert_equivalent(graph, function, args)
    for name in ("m.onnx", "m.pt2"):
        anfopt.save(graph, folder / name)
        run = formats.source_runner(folder / name)
        assert_equivalent(graph, lambda *xs, run=run: run(xs), args)


@pytest.mark.parametrize("rows", [(4, 3), (2, 3, 2)])
def test_grid_sample_is_cut_along_every_axis(rows):
    x, grid = torch.randn(2, 3, *[5] * len(rows)), torch.randn(2, *rows, len(rows))
    assert not assert_region_rule(GridSample(), [x, grid])


def test_grid_sample_is_written_in_every_mode(tmp_path):
    torch.manual_seed(0)
    args = torch.randn(2, 3, 5, 7), torch.randn(2, 6, 4, 2) * 1.5
    check(lambda x, grid: [op.lower(x, grid) for op in SAMPLERS], args, tmp_path)


@pytest.mark.parametrize(
    ("opset", "x", "grid", "attributes"),
    [
        (16, "5, 7", "4, 6, 2", 'mode = "bicubic", padding_mode = "border"'),
        (16, "5, 7", "4, 6, 2", "align_corners = 1"),
        (20, "3, 5, 7", "2, 4, 6, 3", 'mode = "linear", padding_mode = "reflection"'),
    ],
)
def test_grid_sample_is_read_from_onnx(opset, x, grid, attributes, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : {opset}]>
        main (float[1, 2, {x}] x, float[1, {grid}] grid) => (float[1, 2, {grid[:-3]}] y) {{
            y = GridSample<{attributes}>(x, grid)
        }}""")
    onnx.save(model, tmp_path / "source.onnx")
    graph = anfopt.load(tmp_path / "source.onnx")
    assert "GridSample" in [node.type_name for node in graph.cnodes()]
    anfopt.save(graph, tmp_path / "saved.onnx")
    for name in ("source.onnx", "saved.onnx"):
        run = formats.source_runner(tmp_path / name)
        assert_equivalent(graph, lambda *xs, run=run: run(xs))


@pytest.mark.parametrize(("size", "step"), [(3, 1), (4, 3), (2, 4)])
def test_unfold_is_cut_between_its_windows(size, step):
    assert assert_region_rule(Unfold(1, size, step), [torch.randn(2, 12, 3)]) == {3}


def test_windows_and_patches(tmp_path):
    def function(x):
        patches = F.unfold(x, (3, 2), dilation=(2, 1), padding=(2, 0), stride=(1, 2))
        return [y + 1 for y in (x.unfold(2, 4, 3), x.unfold(-1, 2, 1), patches, F.unfold(x[0], 2))]

    check(function, (torch.randn(2, 3, 11, 6),), tmp_path)


def test_assignments_to_slices(tmp_path):
    places = [slice(2), slice(3, 5), slice(-2, None), 4, -1]
    places += [slice(0, None, 2), slice(1, None, 2), slice(4, 9, 3), slice(3, None, 4)]

    def function(x):
        results = [x + 1 for _ in places]
        for y, place in zip(results, places, strict=True):
            y[:, place, 1:] = y[:, place, :-1] * 2
        return results

    check(function, (torch.randn(2, 11, 3),), tmp_path)
