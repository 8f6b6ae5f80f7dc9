"""Pads, crops and resizing by amounts that depend on sizes stream in a file that stays dynamic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.formats import source_runner

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")


def to_a_multiple(mode):
    def joined(x, inner):
        h, w = x.shape[2:]
        return inner(F.pad(x, (0, -w % 4, 0, -h % 4), mode), 2)[..., :h, :w]

    return joined


def centred(x, inner):
    y = inner(x, 2)
    h, w = x.shape[2] - y.shape[2] + 2, x.shape[3] - y.shape[3] + 2
    return F.pad(y, (w // 2, w - w // 2, h // 2, h - h // 2), value=0.5) + F.pad(x, (1,) * 4)


def to_the_skip(mode, **options):
    return lambda x, inner: x + F.interpolate(inner(x, 1), x.shape[2:], mode=mode, **options)


def pooled(x, _):
    return x + F.interpolate(x.mean((2, 3), keepdim=True), x.shape[2:], mode="bilinear")


JOINS = {
    "pooled": pooled,
    "zeros to a multiple": to_a_multiple("constant"),
    "reflected to a multiple": to_a_multiple("reflect"),
    "repeated to a multiple": to_a_multiple("replicate"),
    "centred": centred,
    "nearest": to_the_skip("nearest"),
    "bilinear": to_the_skip("bilinear"),
    "corners": to_the_skip("bilinear", align_corners=True),
    "bicubic": to_the_skip("bicubic"),
    "three times": lambda x, inner: F.interpolate(inner(x, 1), scale_factor=3, mode="bilinear"),
}


class Net(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.first, self.middle = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.last, self.join = nn.Conv2d(8, 1, 3, padding=1), join

    def inner(self, x, factor):
        y = self.middle(F.max_pool2d(x, 2))
        return F.interpolate(y, scale_factor=factor) if factor > 1 else y

    def forward(self, x):
        return self.last(self.join(self.first(x), self.inner))


def assert_streams(graph, source, folder):
    """No tensor of eight channels can be whole in this budget."""
    options = {"max_shape": (1, 1, 601, 403), "max_memory": "7MiB", "runtime": "onnxruntime"}
    planned = anfopt.optimize(graph, **options).graph
    anfopt.save(planned, folder / "planned.onnx")
    ours = source_runner(folder / "planned.onnx")
    for h, w in [(6, 5), (7, 9), (601, 403), (602, 402), (598, 37), (35, 399), (1203, 14)]:
        x = torch.randn(1, 1, h, w)
        got, want = ours([x])[0], source(x)
        assert got.shape == want.shape and relative_error(got, want) < 1e-4, (h, w)


@pytest.mark.parametrize(
    ("name", "opset"), [*((name, 20) for name in JOINS), ("corners", 11), ("centred", 11)]
)
def test_from_onnx(name, opset, tmp_path):
    torch.manual_seed(0)
    path, axes = tmp_path / "source.onnx", {"x": {2: "h", 3: "w"}}
    example = (torch.randn(1, 1, 37, 43),)
    model = Net(JOINS[name]).eval()
    options = {"dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    torch.onnx.export(model, example, path, input_names=["x"], **options)
    run = source_runner(path)
    assert_streams(anfopt.load(path), lambda x: run([x])[0], tmp_path)


@pytest.mark.parametrize("name", ["centred", "nearest", "bilinear"])
def test_an_input_that_is_smaller_than_a_pooling_window(name, tmp_path):
    """ONNX Runtime pools it to one row."""
    torch.manual_seed(0)
    path, example = tmp_path / "source.onnx", (torch.randn(1, 1, 37, 43),)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}, "dynamo": False}
    torch.onnx.export(Net(JOINS[name]).eval(), example, path, **options)
    result = anfopt.optimize(anfopt.load(path), max_shape=(1, 1, 601, 403), max_memory="7MiB")
    anfopt.save(result.graph, tmp_path / "planned.onnx")
    ours, source = source_runner(tmp_path / "planned.onnx"), source_runner(path)
    for h, w in [(1, 1), (1, 40), (300, 1), (2, 3)]:
        x = torch.randn(1, 1, h, w)
        (got,), (want,) = ours([x]), source([x])
        assert got.shape == want.shape and relative_error(got, want) < 1e-4, (h, w)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_computed_pad_that_is_left_whole_becomes_onnx(mode, tmp_path):
    class Padded(nn.Module):
        def forward(self, x):
            pads = (1, x.shape[3] % 3, x.shape[2] % 4 - (mode != "circular"), 2)
            return F.pad(x, pads, mode, 0.5 if mode == "constant" else None)

    shapes = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    program = torch.export.export(Padded(), (torch.randn(1, 2, 11, 8),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "source.pt2")
    anfopt.save(anfopt.load(tmp_path / "source.pt2"), tmp_path / "m.onnx")
    run = source_runner(tmp_path / "m.onnx")
    for h, w in [(11, 8), (14, 11), *([] if mode == "circular" else [(10, 7), (12, 9)])]:
        x = torch.randn(1, 2, h, w)
        assert torch.equal(run([x])[0], Padded()(x))


@pytest.mark.parametrize(
    "name", ["reflected to a multiple", "centred", "nearest", "corners", "pooled"]
)
def test_from_torch(name, tmp_path):
    torch.manual_seed(0)
    model, free = Net(JOINS[name]).eval().requires_grad_(False), torch.export.Dim.AUTO
    shapes = ({2: free, 3: free},)
    program = torch.export.export(model, (torch.randn(1, 1, 37, 43),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "source.pt2")
    assert_streams(anfopt.load(tmp_path / "source.pt2"), model, tmp_path)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_a_stride(mode, tmp_path):
    text = f"""<ir_version: 8, opset_import: ["" : 13]>
        net (float[1, 1, h, w] x) => (float[1, 1, ?, ?] y) {{
            a = Conv<auto_pad = "{mode}">(x, wide)
            b = Conv<auto_pad = "{mode}", strides = [2, 2]>(a, inner)
            c = MaxPool<auto_pad = "{mode}", strides = [2, 1], kernel_shape = [3, 3]>(b)
            y = Conv<auto_pad = "{mode}", strides = [2, 2]>(c, narrow)
        }}"""
    model, generator = onnx.parser.parse_model(text), torch.Generator().manual_seed(0)
    for name, shape in {
        "wide": (32, 1, 3, 3),
        "inner": (32, 32, 3, 5),
        "narrow": (1, 32, 1, 4),
    }.items():
        values = torch.randn(shape, generator=generator).numpy()
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path := tmp_path / "source.onnx")
    run = source_runner(path)
    assert_streams(anfopt.load(path), lambda x: run([x])[0], tmp_path)
