"""Layers with dynamic extents are read as operators that are right at every size."""

import functools
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import anfopt
from anfopt import formats, ops
from anfopt.check.compare import compare_outputs
from anfopt.ir import AbstractTensor, CNode, Parameter, Size
from anfopt.ir.symbolic import value_of
from anfopt.testing import assert_region_rule

pytest.importorskip("onnxruntime")

SHAPES = [(1, 1, 1), (1, 2, 5), (2, 7, 4), (3, 6, 13), (1, 23, 18)]


def attention(x):
    n, c, h, w = x.shape
    q = x.flatten(2).transpose(1, 2).view(n, -1, 2, c // 2).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q * 0.5, q + 1).transpose(1, 2).reshape(n, -1, c)
    return y.transpose(1, 2).reshape(n, c, h, w) + x


def channel_shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)


def spelt_shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, c // 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, c // 4, 2 * h, 2 * w)


def excitation(x):
    n, c = x.shape[:2]
    return x * F.adaptive_avg_pool2d(x, 1).view(n, c).sigmoid().view(n, c, 1, 1).expand_as(x)


def resizing(scale, mode):
    return lambda x: F.interpolate(x, scale_factor=scale, mode=mode)


def doubling(mode):
    return lambda x: F.interpolate(x, (2 * x.shape[2], 2 * x.shape[3]), mode=mode)


LAYERS = {
    "group norm": lambda x: F.group_norm(x, 2, torch.arange(8.0), torch.ones(8)),
    "attention": attention,
    "channel shuffle": channel_shuffle,
    "spelt shuffle": spelt_shuffle,
    "excitation": excitation,
    "squeeze": lambda x: (x.unsqueeze(2) * 2).squeeze(2) + x.mean((2, 3))[..., None, None],
    "batch of planes": lambda x: x.flatten(0, 1).tanh().unflatten(0, (-1, 8)),
    "chunks": lambda x: torch.stack(x.chunk(2, 1), 2) * x.split([7, 1], 1)[1].unsqueeze(1),
    "linear": resizing(2.0, "bilinear"),
    "cubic": resizing((4.0, 2.0), "bicubic"),
    "halved": resizing(0.5, "bilinear"),
    "thinned": resizing(0.5, "nearest"),
    "linear by sizes": doubling("bilinear"),
    "nearest by sizes": doubling("nearest"),
    "crop": lambda x: x[..., 1:-1, 2::2],
    "trimmed": lambda x: F.pad(x, (2, 2))[..., :-2],
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "uncounted pool": lambda x: F.avg_pool2d(x, 2, 2, 1, True, count_include_pad=False),
    "filled": lambda x: torch.cat([x, torch.ones_like(x.relu())], 1),
    "reflected": lambda x: F.pad(x, (1, 0, 1, 1), "reflect"),
}

STREAMED = [
    *("group norm", "spelt shuffle", "excitation", "cubic", "halved", "crop", "filled"),
    *("max pool", "average pool"),
]


class Layer(nn.Module):
    """After a strided convolution, so that the layer's sizes are computed ones."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.function = nn.Conv2d(3, 8, 3, 2, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


@functools.cache
def exported(name):
    """The dynamic graph of a layer, and the model that it must agree with."""
    module, x = Layer(LAYERS[name]).eval(), torch.randn(2, 3, 22, 26)
    graph = anfopt.from_torch(module, (x,), dynamic_shapes=(dict.fromkeys((0, 2, 3), Dim.AUTO),))
    graph.attrs["signature"].update(guards=[], ranges={})  # torch rules out small sizes
    return graph, lambda xs: [module(*xs)]


def traced(name, folder):
    module, x = Layer(LAYERS[name]).eval(), torch.randn(2, 3, 22, 26)
    file, axes = io.BytesIO(), {"x": {0: "n", 2: "h", 3: "w"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    (path := folder / "source.onnx").write_bytes(file.getvalue())
    return anfopt.load(path), formats.source_runner(path)


def inputs_of(name):
    generator = torch.Generator().manual_seed(0)
    for n, h, w in SHAPES:
        if min(h, w) > 1 or name not in ("halved", "thinned", "reflected"):
            yield torch.randn(n, 3, 2 * h - 1, 2 * w, generator=generator)


def at(abstract, known):
    dims = (n if isinstance(n, int) else value_of(n, known) for n in abstract.dims)
    return AbstractTensor(abstract.dtype, tuple(dims))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_read_and_saved_for_every_size(name, suffix, tmp_path):
    graph, source = exported(name) if suffix == ".pt2" else traced(name, tmp_path)
    opaque = [n for n in graph.cnodes() if isinstance(n.callee, ops.Foreign | ops.OnnxOp)]
    assert [n.type_name for n in opaque if len(getattr(n.abstract, "shape", ())) > 1] == []
    assert all(isinstance(n.args[0], Parameter) for n in opaque if n.type_name == "onnx.Shape")
    for path in (tmp_path / "saved.onnx", tmp_path / "saved.pt2"):
        anfopt.save(graph, path)
        run = formats.source_runner(path)
        for x in inputs_of(name):
            with torch.no_grad():
                assert all(c.ok for c in compare_outputs(run([x]), source([x]))), (path, x.shape)


@pytest.mark.parametrize("name", LAYERS)
def test_rules_hold_at_a_size_and_fixing_it_leaves_no_dynamic_operator(name):
    graph, source = exported(name)
    (parameter,), x = graph.parameters, torch.randn(2, 3, 14, 17)
    known = dict(zip(parameter.tensor.dims, x.shape, strict=True))
    values = {parameter: x}
    for node in graph.cnodes():
        if isinstance(node.abstract, AbstractTensor) and isinstance(node.callee, ops.Op):
            args = [
                values[a]
                if a in values
                else a.default.load()
                if isinstance(a, Parameter)
                else a.value
                for a in node.args
                if a in values or not isinstance(a, CNode)
            ]
            values[node] = node.callee.lower(*args)
            assert AbstractTensor.of(values[node]) == at(node.abstract, known)
            if isinstance(node.callee, ops.Regroup | ops.ExpandTo | ops.Crop | ops.Rescale):
                assert_region_rule(node.callee, args)
    fixed = formats.fix_shapes(graph, {parameter.name: x.shape})
    dynamic = ops.Regroup | ops.ExpandTo | ops.Crop | ops.Rescale | ops.Ruler | ops.Foreign
    assert not [node for node in fixed.cnodes() if isinstance(node.callee, dynamic)]
    assert all(c.ok for c in compare_outputs(ops.evaluate(fixed, [x]), source([x])))


@pytest.mark.parametrize("name", STREAMED)
def test_a_layer_is_streamed_at_every_size(name, tmp_path):
    graph, source = traced(name, tmp_path)
    strategy = {"version": 1, "regions": [{"tile": {"H": 2, "W": 4}}]}
    planned = anfopt.optimize(
        graph, strategy=strategy, max_shape={"x": (3, 3, 48, 40)}, runtime="onnxruntime"
    ).graph
    made = (node for node in planned.cnodes() if isinstance(node.abstract, AbstractTensor))
    maps = {n.type_name for n in made if any(isinstance(d, str) for d in n.tensor.dims[2:])}
    assert maps == {"TupleGetItem"}
    anfopt.save(planned, tmp_path / "planned.onnx")
    run = formats.source_runner(tmp_path / "planned.onnx")
    for x in inputs_of(name):
        assert all(c.ok for c in compare_outputs(run([x]), source([x]))), x.shape


def test_an_axis_is_parted_alone_only_if_no_other_takes_its_odd_row():
    h, w = Size("h"), Size("w")
    alone, _ = ops.Regroup.between((h, w), (h // 2, 2, w))
    assert alone.runs == ((1, 2), (1, 1))
    op, ruled = ops.Regroup.between((h, w), (h // 2, 2, h * w // (h // 2 * 2)))
    rulers = [torch.empty(value_of(size, {"h": 3, "w": 2})) for size in ruled]
    assert op.lower(torch.zeros(3, 2), *rulers).shape == (1, 2, 3)
