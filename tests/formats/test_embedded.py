"""Whatever is edited in a saved file, anfopt computes what the file's own runtime does.

`samples/derived.onnx` and `samples/branches.onnx` were written by anfopt 0.1.0. Never write them
again. The second has an `If`, a function and strings, and its graph has the attribute "kept".
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import anfopt
from anfopt import formats, ops
from anfopt.formats.onnx.header import RECORD, deflated, graphs_in, inflated
from anfopt.signature.model import example_inputs
from anfopt.testing import assert_equivalent

SAMPLES = Path(__file__).parent / "samples"
STREAMED = {"version": 1, "regions": [{"from": "stem", "to": "stem", "tile": {"H": 2}}]}


class Net(nn.Module):
    """Its file has tensors of 1 KiB that the embedded graph does not name, or stores twice.

    `samples/derived.onnx` is this network, streamed.
    """

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 512, (3, 1), padding=(1, 0))
        self.groups = nn.GroupNorm(256, 512, affine=False)
        self.ones = nn.Parameter(torch.ones(512))
        self.twice = nn.Parameter(torch.rand(512) + 0.5)

    def forward(self, x):
        y = self.groups(self.stem(x)).sin()
        y = nn.functional.instance_norm(y, weight=self.ones, bias=self.twice).sin()
        return nn.functional.group_norm(y, 2, self.ones, self.twice)


def save_net(path):
    torch.manual_seed(0)
    graph = anfopt.from_torch(Net().eval(), torch.randn(1, 1, 12, 3))
    anfopt.save(anfopt.optimize(graph, strategy=STREAMED).graph, path)
    return path


@pytest.fixture(scope="module", params=["now", "0.1.0"])
def original(request, tmp_path_factory):
    if request.param == "0.1.0":
        return SAMPLES / "derived.onnx"
    return save_net(tmp_path_factory.mktemp("saved") / "m.onnx")


def is_planned(path):
    return any(isinstance(node.callee, ops.Loop) for node in anfopt.load(path).cnodes())


def require_runs_as_the_file(path, before=None):
    """With `before`, the file that was edited, also require that the edit shows."""
    graph = anfopt.load(path)
    inputs, run = example_inputs(graph), formats.source_runner(path)
    module = anfopt.to_module(graph)
    assert_equivalent(lambda *x: run(x), lambda *x: module.run_flat(x), inputs)
    if before:
        pairs = zip(run(inputs), formats.source_runner(before)(inputs), strict=False)
        assert any(a.shape != b.shape or (a - b).abs().max() > 1e-3 for a, b in pairs)


def float_tensors(model):
    tensors = [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]
    return [tensor for tensor in tensors if tensor.data_type == onnx.TensorProto.FLOAT]


def shaken(tensor):
    values = numpy_helper.to_array(tensor)
    return values + np.cos(np.arange(values.size, dtype="f")).reshape(values.shape) / 2


def nodes(model, op_type):
    return [n for graph in graphs_in(model.graph) for n in graph.node if n.op_type == op_type]


def test_edits_that_change_no_answer_keep_the_plan(original, tmp_path):
    assert is_planned(original)
    model = onnx.shape_inference.infer_shapes(onnx.load(original))
    model.doc_string = "a note"
    model.metadata_props.add(key="labels", value="a, b")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    assert is_planned(tmp_path / "m.onnx")
    require_runs_as_the_file(tmp_path / "m.onnx")


@pytest.mark.parametrize("storage", ["raw", "floats", "external"])
def test_each_edited_tensor_counts(original, storage, tmp_path):
    planned = {}
    for index in range(len(float_tensors(onnx.load(original)))):
        model, path = onnx.load(original), tmp_path / f"{index}.onnx"
        tensor = float_tensors(model)[index]
        values, large = shaken(tensor), len(tensor.raw_data) >= 1024
        if not large:
            continue
        if storage == "floats":
            tensor.CopyFrom(helper.make_tensor(tensor.name, 1, values.shape, values.flatten()))
        else:
            tensor.raw_data = values.tobytes()
        onnx.save(model, path, save_as_external_data=storage == "external")
        require_runs_as_the_file(path, original)
        planned[tensor.name] = is_planned(path)
    assert planned["stem.weight"] and len(planned) == 7 and not all(planned.values())


def change_epsilon(model):
    (epsilon,) = nodes(model, "InstanceNormalization")[0].attribute
    epsilon.f = 0.5


def change_a_node_in_a_loop(model):
    for node in nodes(model, "Conv"):
        del node.input[2]


def change_the_output(model):
    model.graph.output[0].name = nodes(model, "Sin")[0].output[0]


def change_an_operator(model):
    nodes(model, "Sin")[0].op_type = "Cos"


@pytest.mark.parametrize(
    "edit", [change_epsilon, change_a_node_in_a_loop, change_the_output, change_an_operator]
)
def test_an_edited_graph_counts(original, edit, tmp_path):
    model = onnx.load(original)
    edit(model)
    onnx.save(model, tmp_path / "m.onnx")
    require_runs_as_the_file(tmp_path / "m.onnx", original)


def swap_branches(model):
    first, second = nodes(model, "If")[0].attribute
    first.name, second.name = second.name, first.name


def change_a_word(model):
    (words,) = (tensor for tensor in model.graph.initializer if tensor.string_data)
    words.string_data[0] = b"other"


def change_a_function(model):
    model.functions[0].node[0].op_type = "Mul"


@pytest.mark.parametrize("edit", [swap_branches, change_a_word, change_a_function])
@pytest.mark.parametrize("again", [False, True], ids=["0.1.0", "now"])
def test_edited_branches_strings_and_functions_count(edit, again, tmp_path):
    def answers(path):
        run = formats.source_runner(path)
        return [
            [x.tolist() for x in run([torch.ones(2) * 3, torch.tensor(c)])] for c in (True, False)
        ]

    path = shutil.copy(SAMPLES / "branches.onnx", tmp_path / "m.onnx")
    if again:
        anfopt.save(anfopt.load(path), path)
    before, model = answers(path), onnx.load(path)
    assert anfopt.load(path).attrs["kept"]
    edit(model)
    onnx.save(model, path)
    anfopt.save(anfopt.load(path), tmp_path / "back.onnx")
    assert answers(tmp_path / "back.onnx") == answers(path) != before


@pytest.mark.parametrize("damage", ["weights", "json", "version"])
def test_a_damaged_record_is_passed_over(damage, tmp_path):
    model = onnx.load(save_net(tmp_path / "m.onnx"))
    (entry,) = (entry for entry in model.metadata_props if entry.key == RECORD)
    record = json.loads(inflated(entry.value))
    if damage == "weights":
        record["weights"]["stem.bias"] = record["weights"]["twice"]
    record["version"] += damage == "version"
    entry.value = deflated(json.dumps(record).encode()[: -1 if damage == "json" else None])
    onnx.save(model, tmp_path / "m.onnx")
    require_runs_as_the_file(tmp_path / "m.onnx")


def test_an_edited_sample_of_the_first_release_runs_as_the_file(tmp_path):
    model = onnx.load(SAMPLES / "planned.onnx")
    for tensor in float_tensors(model):
        tensor.raw_data = (numpy_helper.to_array(tensor) * np.float32(1.25)).tobytes()
    onnx.save(model, tmp_path / "m.onnx")
    require_runs_as_the_file(tmp_path / "m.onnx", SAMPLES / "planned.onnx")


def swapped(record):
    places = record["weights"]
    first, second = [key for key in places if "norm" in key or "stem.1" in key][:2]
    places[first], places[second] = places[second], places[first]
    return record


PT2_EDITS = {
    "weights": ("data/weights/weight_", lambda data: (np.frombuffer(data, "f") * 1.25).tobytes()),
    "program": ("models/model.json", lambda data: data.replace(b"aten.silu", b"aten.relu")),
    "record": ("extra/anfopt.json", lambda data: json.dumps(swapped(json.loads(data))).encode()),
    "cut record": ("extra/anfopt.json", lambda data: data[:-1]),
}


@pytest.mark.parametrize("edit", PT2_EDITS)
@pytest.mark.parametrize("again", [False, True], ids=["0.1.0", "now"])
def test_an_edited_pt2_runs_as_the_file(edit, again, tmp_path):
    source, (part, change) = SAMPLES / "planned.pt2", PT2_EDITS[edit]
    if again:
        anfopt.save(anfopt.load(source), source := tmp_path / "again.pt2")
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "m.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if part in name else old.read(name))
    require_runs_as_the_file(tmp_path / "m.pt2", None if "record" in edit else source)
    assert is_planned(tmp_path / "m.pt2") == (edit == "weights")
