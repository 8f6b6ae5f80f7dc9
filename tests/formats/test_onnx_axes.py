"""The names of input axes promise nothing: ONNX Runtime checks none of them."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import anfopt
from anfopt import formats
from anfopt.cli import main
from anfopt.pipeline.sizes import largest_sizes, small_sizes
from anfopt.signature.model import Signature, example_shapes

NAMES = ["n", "dynamic", "?", "a.b", "h-w", "2*n", "batch size", "in", "3d", "größe", "ﬁ"]


def saved(path, body, outputs="float[?, ?] out", **inputs):
    opsets = '"" : 17, "com.microsoft" : 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 9, opset_import: [{opsets}]> g () => ({outputs}) {{ {body} }}"
    )
    for name, dims in inputs.items():
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
    for name, value in {"zero": [0], "one": [1]}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    onnx.save(model, path)
    return path


def require_same(source, *shapes, suffix=".onnx"):
    path = source.with_name(f"saved{suffix}")
    anfopt.save(anfopt.optimize(anfopt.load(source)).graph, path)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    want = formats.source_runner(source)(inputs)
    torch.testing.assert_close(list(formats.source_runner(path)(inputs)), list(want))
    return path


def fixed_at(source, **shapes):
    return formats.fix_shapes(anfopt.load(source), shapes)


def shapes_of(graph):
    return [parameter.abstract.shape for parameter in graph.parameters]


CROP = "size = Shape<end = 1>(y) out = Slice(x, zero, size, zero)"


@pytest.mark.parametrize("name", NAMES)
def test_two_inputs_with_one_axis_name_may_differ(tmp_path, name):
    source = saved(tmp_path / "m.onnx", CROP, x=[name, 3], y=[name, 3])
    path = require_same(source, (7, 3), (4, 3))
    assert list(onnx.load(path).graph.input) == list(onnx.load(source).graph.input)


@pytest.mark.parametrize("name", ["n", "?", "a.b"])
def test_two_axes_of_one_input_may_differ(tmp_path, name):
    body = "size = Shape<start = 1>(x) out = Slice(x, zero, size, zero)"
    require_same(saved(tmp_path / "m.onnx", body, x=[name, name]), (7, 4))


def test_an_unknown_operator_is_not_believed_about_a_shared_name(tmp_path):
    body = f"y = com.microsoft.Gelu(z) {CROP}"
    source = saved(tmp_path / "m.onnx", body, x=["n", 3], z=["n", 3])
    model = onnx.load(source)
    model.graph.value_info.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 3]))
    onnx.save(model, source)
    anfopt.save(anfopt.optimize(anfopt.load(source)).graph, tmp_path / "saved.onnx")
    (out,) = formats.source_runner(tmp_path / "saved.onnx")([torch.ones(7, 3), torch.ones(4, 3)])
    assert out.shape == (4, 3)
    fixed = fixed_at(source, x=(7, 3), z=(4, 3))
    assert fixed.output.abstract.items[0].shape != (7, 3)


@pytest.mark.parametrize("name", NAMES)
def test_any_axis_name_converts_to_pt2(tmp_path, name):
    body = "a = Relu(x) out = Concat<axis = 0>(a, y)"
    source = saved(tmp_path / "m.onnx", body, x=[name, 3], y=[name, 3])
    require_same(source, (7, 3), (4, 3), suffix=".pt2")


@pytest.mark.parametrize("body", ["out = Add(x, y)", "out = Concat<axis = 1>(x, y)"])
def test_axes_that_must_be_equal_convert_to_pt2(tmp_path, body):
    source = saved(tmp_path / "m.onnx", body, x=["n", 3], y=["n", 3])
    require_same(source, (5, 3), (5, 3), suffix=".pt2")


def test_a_broadcast_along_a_shared_name_converts_to_pt2(tmp_path):
    source = saved(tmp_path / "m.onnx", "out = Add(x, y)", x=["n", 3], y=["n", 3])
    require_same(source, (1, 3), (5, 3), suffix=".pt2")


def test_names_suggest_the_sizes_that_are_not_given(tmp_path):
    dims = {"x": ["b", "n"], "y": ["b", "n"], "z": ["b", "n + 1"]}
    source = saved(tmp_path / "m.onnx", "out = Concat<axis = 1>(x, y, z)", **dims)
    made_up = example_shapes(Signature.of(anfopt.load(source)))
    assert made_up == {"x": [2, 96], "y": [2, 96], "z": [2, 97]}
    for given in ({"x": (3, 5)}, {"y": (3, 5)}, {"z": (3, 6)}):
        assert shapes_of(fixed_at(source, **given)) == [(3, 5), (3, 5), (3, 6)]
    x, y, z = shapes_of(fixed_at(source, x=(3, 5), y=(3, 8)))
    assert (x, y, z[0]) == ((3, 5), (3, 8), 3) and isinstance(z[1], str)


@pytest.mark.parametrize("flags", [[], ["--max-shape", "x=40x64", "--max-memory", "1MiB"]])
def test_the_check_keeps_axes_with_one_name_equal(tmp_path, flags):
    source = saved(tmp_path / "m.onnx", "out = Add(x, y)", x=["h", "w"], y=["h", "w"])
    args = ["optimize", str(source), "-o", str(tmp_path / "out.onnx"), *flags]
    assert main(args) == 0


def test_smaller_sizes_keep_what_the_names_say(tmp_path):
    dims = {"x": ["h", "w"], "y": ["h", "w"], "z": ["h", "w + 1"]}
    graph = anfopt.load(saved(tmp_path / "m.onnx", "out = Concat<axis = 1>(x, y, z)", **dims))
    largest = largest_sizes(graph, {"x": (400, 640)})
    found = [sizes for sizes, _ in small_sizes(graph, largest)]
    assert len(found) == 3
    for sizes in found:
        h, w = sizes["x"]
        assert sizes == {"x": (h, w), "y": (h, w), "z": (h, w + 1)}
