"""Damaged, foreign and dangerous files get one clear error."""

import io
import json
import zipfile

import pytest
import torch
from torch._export.serde.schema import SCHEMA_VERSION

from anfopt import formats
from anfopt.errors import IRError, ModelError
from anfopt.ir import AbstractOpaque, CNode
from anfopt.ops import Foreign

X = torch.randn(1, 2, 6, 6)


@pytest.fixture(scope="module")
def records():
    buffer = io.BytesIO()
    dynamic = ({2: torch.export.Dim("h", min=4)},)
    program = torch.export.export(torch.nn.Conv2d(2, 2, 3), (X,), dynamic_shapes=dynamic)
    torch.export.save(program, buffer)
    with zipfile.ZipFile(buffer) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def written(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(f"m/{name}", data)
    return path


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def edited(records, old, new, record="models/model.json"):
    assert old.encode() in records[record]
    return records | {record: records[record].replace(old.encode(), new.encode())}


def refused(path, message, capfd, **options):
    for read in (formats.load, formats.source_runner):
        with pytest.raises(ModelError, match=message) as caught:
            read(path, **options)
        assert str(path) in str(caught.value) and "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_custom_class_in_the_sample_inputs_needs_trust(records, tmp_path, capfd):
    samples = pickled(((X, Touches(tmp_path / "ran")), {}))
    path = written(tmp_path / "m.pt2", records | {"data/sample_inputs/model.pt": samples})
    refused(path, "sample_inputs.*unrestricted pickle.*--trust", capfd)
    assert not (tmp_path / "ran").exists()
    assert formats.load(path, trust=True).cnodes()[0].type_name == "Conv2D"


def test_pickled_weights_need_trust(records, tmp_path, capfd):
    name = "data/weights/model_weights_config.json"
    table = json.loads(records[name])
    table["config"]["bias"]["use_pickle"] = True
    bias = f"data/weights/{table['config']['bias']['path_name']}"
    changes = {name: json.dumps(table), bias: pickled(torch.tensor([5.0, 6.0]))}
    path = written(tmp_path / "m.pt2", records | changes)
    refused(path, "'bias' needs unrestricted pickle", capfd)
    (y,) = formats.source_runner(path, trust=True)([X * 0])
    assert y[0, :, 0, 0].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"expr_str": "', '"expr_str": "print(1) or ', "more than arithmetic"),
        ("Symbol('", "Max('print(1)') + Symbol('", "more than arithmetic"),
        ('"guards_code": [', '"guards_code": ["print(1)"], "x": [', "the guard"),
        ('"forward_arg_names": ["', '"forward_arg_names": ["a=print(1), ', "generated code"),
        ('"parameter_name": "bias', '"parameter_name": "\\"+print(1)+\\"', "generated code"),
        (
            r"\"context\": \"[]\"",
            r"\"context\": {\"default_factory_module\": \"this\"}",
            "imports the module 'this'",
        ),
    ],
)
def test_code_in_strings_needs_trust(records, old, new, message, tmp_path, capfd):
    refused(written(tmp_path / "m.pt2", edited(records, old, new)), message, capfd)


def test_compiled_code_needs_trust(records, tmp_path, capfd):
    path = written(tmp_path / "m.pt2", records | {"data/aotinductor/model/a.so": b""})
    refused(path, "AOTInductor", capfd)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("torch.load", "may not call"),
        ("os.getcwd", "may not call"),
        ("torch.ops.aten.from_file.default", "may not call"),
        ("torch.ops.mine.blur.default", "no operator mine.blur"),
    ],
)
def test_only_tensor_operators_are_called(records, target, message, tmp_path, capfd):
    path = written(tmp_path / "m.pt2", edited(records, "torch.ops.aten.conv2d.default", target))
    refused(path, message, capfd, trust=True)


@pytest.mark.parametrize("name", ["aten.save.default", "operator.attrgetter", "aten.__class__.mro"])
def test_a_graph_cannot_hold_other_operators(name):
    with pytest.raises(IRError):
        CNode(Foreign(*name.split(".", 1), (), (), AbstractOpaque("none")), [])


def test_a_schema_mismatch_names_both_versions(records, tmp_path, capfd):
    major, minor = SCHEMA_VERSION
    path = written(tmp_path / "m.pt2", edited(records, f'"major": {major}', '"major": 99'))
    refused(path, rf"version 99\.{minor} .* version {major}\.{minor}", capfd)


def test_damaged_and_foreign_files(records, tmp_path, capfd):
    whole = written(tmp_path / "m.pt2", records).read_bytes()
    weight = records["data/weights/weight_0"]
    for data, message in [
        (b"", "empty"),
        (whole[: len(whole) // 2], "truncated"),
        (whole.replace(weight, weight[::-1]), "damaged"),
        (pickled({"w": X}), "torch.save"),
        (b"\x08\x09\x12\x07pytorch", "ONNX"),
    ]:
        (tmp_path / "m.pt2").write_bytes(data)
        refused(tmp_path / "m.pt2", message, capfd)
    for changed, message in [
        ({"data.pkl": b"", "constants.pkl": b""}, "TorchScript"),
        (records | {"models/model.json": b"{]"}, "damaged"),
        (records | {"models/model.json": b"[]"}, "damaged"),
        (records | {"data/weights/weight_0": b"1234"}, "damaged"),
        (records | {"archive_version": b"7"}, "archive version 7"),
        ({k: v for k, v in records.items() if "weight_1" not in k}, "lacks"),
    ]:
        refused(written(tmp_path / "m.pt2", changed), message, capfd)
    (tmp_path / "folder.pt2").mkdir()
    refused(tmp_path / "folder.pt2", "directory", capfd)
    refused(tmp_path / "absent.pt2", "No such file", capfd)
    refused(tmp_path / "m.pth", "must end in", capfd)
