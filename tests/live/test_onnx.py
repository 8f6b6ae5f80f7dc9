"""Recurrent layers as ONNX spells them, read and written."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import anfopt
from anfopt import formats
from anfopt.live.saved import recording_through, saved_step

from .chains import assert_same, streamed


def save(path, node, x, y, weights):
    x, y = map(helper.make_tensor_value_info, "xy", [onnx.TensorProto.FLOAT] * 2, (x, y))
    graph, opsets = (
        helper.make_graph([node], "layer", [x], [y], weights),
        [helper.make_opsetid("", 17)],
    )
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [
        ("LSTM", 4, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu"]}),
    ],
)
def test_a_recurrent_layer_streams_and_saves(tmp_path, kind, gates, options):
    noise = np.random.default_rng(0)
    sizes = {"w": (3 * gates, 2), "r": (3 * gates, 3), "b": (6 * gates,), "h": (1, 3)}
    weights = [
        numpy_helper.from_array(noise.normal(size=(1, *size)).astype("f") / 2, name)
        for name, size in sizes.items()
    ]
    node = helper.make_node(kind, ["x", "w", "r", "b", "", "h"], ["y"], hidden_size=3, **options)
    save(tmp_path / "m.onnx", node, ["time", 1, 2], ["time", 1, 1, 3], weights)
    x = torch.randn(11, 1, 2)
    want, live = (
        formats.source_runner(tmp_path / "m.onnx")([x]),
        anfopt.stream(tmp_path / "m.onnx", x, 0),
    )
    assert_same(streamed(live, x, lambda: 2, 0, 0), want)

    step = saved_step(timeline := live._plan.timeline, 4, [0])
    anfopt.save(step, tmp_path / "step.onnx")
    assert_same(
        recording_through(formats.source_runner(tmp_path / "step.onnx"), step, timeline, [x]), want
    )


@pytest.mark.parametrize(
    ("kind", "operands", "options"),
    [
        ("Slice", [[0], [20], [2]], {}),
        ("Resize", [None, None, [1, 2, 12]], {}),
        ("AveragePool", [], {"kernel_shape": [3], "strides": [3]}),
    ],
)
def test_a_file_of_one_length_is_refused_where_it_counts_rows(tmp_path, kind, operands, options):
    names = [f"c{i}" if values else "" for i, values in enumerate(operands)]
    pairs = zip(operands, names, strict=True)
    weights = [numpy_helper.from_array(np.array(values), name) for values, name in pairs if name]
    node = helper.make_node(kind, ["x", *names], ["y"], **options)
    save(tmp_path / "m.onnx", node, [1, 2, 6], [None] * 3, weights)
    with pytest.raises(anfopt.AnfoptError, match=f"for one length.*'{kind}'"):
        anfopt.stream(tmp_path / "m.onnx", torch.zeros(1, 2, 6))
