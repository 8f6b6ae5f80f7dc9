"""The node tests that ship in the onnx package. Run this file to print how many pass."""

import collections
import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import anfopt
from anfopt import formats
from anfopt.check.compare import compare_outputs
from anfopt.errors import ModelError
from anfopt.formats.onnx.header import graphs_in
from anfopt.formats.onnx.values import DTYPES, from_bytes
from anfopt.ir import AbstractTensor

SHARES = 8
VERSIONS = onnx.__version__, onnxruntime.__version__
RUNNING = {("1.24.0", "1.32.0"): [216, 233, 230, 234, 217, 230, 221, 230]}
"""How many of each share run, by the releases that ship the tests and that run them."""


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_input(value):
    if isinstance(value, list):
        return [as_input(item) for item in value]
    if value is None:
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        return value.astype(object)
    is_proto = isinstance(value, onnx.TensorProto)
    array = onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if code not in DTYPES:
        return array
    abstract = AbstractTensor(DTYPES[code], array.shape)
    return from_bytes(np.frombuffer(bytearray(array.tobytes()), np.uint8), abstract)


def frozen(model, inputs):
    """With all inputs but the first as initializers, as real models have their settings."""
    if len(inputs) < 2 or not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
        return None
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.ir_version = max(copy.ir_version, 4)
    for info, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        copy.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), info.name))
    del copy.graph.input[1:]
    return copy


def size(model):
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    return sum(node.op_type not in ("Constant", "Identity") for node in nodes)


def require_same(got, want, where):
    wrong = [str(each) for each in compare_outputs(got, want) if not each.ok]
    assert not wrong, f"{where}: {wrong}"


def check(model, inputs, folder):
    """Returns what was checked."""
    source, saved = folder / "source.onnx", folder / "saved.onnx"
    onnx.save(model, source)
    graph = anfopt.load(source)
    anfopt.save(anfopt.optimize(graph).graph, saved)
    written = onnx.load(saved)
    assert size(written) <= size(model), "the graph grew"
    assert written.graph.input == model.graph.input, "the inputs changed"
    assert written.graph.output == model.graph.output, "the outputs changed"
    try:
        want = formats.source_runner(source)(inputs)
    except ModelError:
        return ["saved"]  # all else must run on torch too
    require_same(formats.source_runner(saved)(inputs), want, "ONNX Runtime")
    module = anfopt.to_module(formats.seeded(anfopt.load(saved)))
    require_same(module.run_flat(inputs), want, "torch")
    return ["saved", "ONNX Runtime", "torch"]


def run(chosen, folder):
    counts, faults = collections.Counter(), []
    for case in chosen:
        given = case.data_sets[0][0]
        # The operators that a function is expanded to are frozen in tests of their own.
        fixed = None if "_expanded" in case.name else frozen(case.model, given)
        for form, model in (("as shipped", case.model), ("frozen", fixed)):
            try:
                if model is not None:
                    inputs = [as_input(x) for x in given[: len(model.graph.input)]]
                    counts.update((form, done) for done in check(model, inputs, folder))
            except Exception as error:
                faults.append(f"{case.name}, {form}: {type(error).__name__}: {error}"[:400])
    return counts, faults


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests_round_trip_and_run_in_torch(share, tmp_path):
    chosen = cases()[share::SHARES]
    counts, faults = run(chosen, tmp_path)
    assert not faults, "\n".join(faults)
    assert counts["as shipped", "saved"] == len(chosen)
    assert counts["as shipped", "torch"] == counts["as shipped", "ONNX Runtime"]
    assert counts["as shipped", "torch"] >= RUNNING.get(VERSIONS, [len(chosen) / 2] * SHARES)[share]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        totals, failures = run(cases(), Path(scratch))
    print(*failures, f"{len(cases())} node tests", *sorted(totals.items()), sep="\n")
