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
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("x", ["time", 1, 2]), ("y", ["time", 1, 1, 3]))
    )
    graph = helper.make_graph([node], "layer", [x], [y], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx")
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
