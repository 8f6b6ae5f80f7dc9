"""Slices that run backwards, where ONNX Runtime clamps otherwise than Python does."""

import itertools

import onnx
import onnxruntime
import pytest
import torch

import anfopt

BOUNDS = [-(2**63), -9, -3, 0, 2, 9, 2**31 - 1, 2**63 - 1]


@pytest.mark.parametrize("rows", [5, "n"])
@pytest.mark.parametrize("step", [-1, -2])
def test_a_backward_slice_takes_the_rows_that_onnx_runtime_takes(rows, step, tmp_path):
    cases = list(itertools.product(BOUNDS, BOUNDS))
    outputs = ", ".join(f"float[?, ?] y{i}" for i in range(len(cases)))
    constants = "".join(
        f", int64[1] a{i} = {{{a}}}, int64[1] b{i} = {{{b}}}" for i, (a, b) in enumerate(cases)
    )
    body = " ".join(
        f"s{i} = Slice(x, a{i}, b{i}, axis, step) y{i} = Concat<axis = 1>(s{i}, x)"
        for i in range(len(cases))
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 17]> g (float[2, {rows}] x) => ({outputs}) '
        f"<int64[1] axis = {{1}}, int64[1] step = {{{step}}}{constants}> {{ {body} }}"
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3  # ONNX's own shape rule differs from it, and it says so
    x = torch.arange(10.0).reshape(2, 5)
    want = onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})
    got = anfopt.to_module(anfopt.load(path)).run_flat([x])
    for case, a, b in zip(cases, got, want, strict=True):
        assert a.tolist() == b.tolist(), case
