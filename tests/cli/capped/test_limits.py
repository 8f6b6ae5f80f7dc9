"""Input past a limit gets one message, within a cap on memory and CPU time."""

import io
import json
import os
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import anfopt
from anfopt import ops  # noqa: F401
from anfopt.formats.onnx.header import deflated
from anfopt.ir import limits, parse

CONV = "Conv{(1, 1), ((1, 1), (1, 1)), (1, 1)}"
TOO_MANY = "more than 500,000 nodes"


def convolutions(count, shape):
    lines = (f"%n{i + 1} = {CONV}(%n{i}, @w)" for i in range(count))
    body = f"{' '.join(lines)} return %n{count}"
    return parse(f"weight @w: f32[2, 2, 3, 3] graph $main(%n0: f32[1, 2, {shape}]) {{ {body} }}")


@pytest.fixture
def refused(capped, tmp_path):
    """Checks the refusal of a command, in a folder that has a small m.anf."""
    anfopt.save(convolutions(1, "h, w"), tmp_path / "m.anf")

    def check(command, message):
        before = sorted(os.listdir(tmp_path))
        status, text = capped(command)
        assert status == 2 and len(re.findall("(?mi)^error:", text)) == 1, text
        assert "Warning" not in text and "TRACEBACK" not in text
        assert re.search(message, text), text
        assert sorted(os.listdir(tmp_path)) == before

    return check


def aliases(first, entry):
    lines = (f"k{i + 1}: &k{i + 1} {entry % ', '.join([f'*k{i}'] * 9)}" for i in range(12))
    return "\n".join([f"k0: &k0 {first}", *lines])


YAML = {
    "aliases": (lambda: aliases("[a]", "[%s]"), "more than 250000 values"),
    "merges": (lambda: aliases("{a: 1}", "{<<: [%s]}"), "250000 values|16 levels"),
    "cycle": (lambda: "a: &a [*a]", "16 levels"),
    "brackets": (lambda: "[" * 1_000_000, "16 levels"),
    "dashes": (lambda: "- " * 500_000, "16 levels"),
    "long": (lambda: "#" * (1 << 21), "at most 1 MiB"),
}


@pytest.mark.parametrize("case", YAML)
def test_yaml(refused, tmp_path, case):
    (tmp_path / "s.yaml").write_text(YAML[case][0]())
    refused("optimize m.anf -o out.anf --strategy s.yaml", YAML[case][1])


def test_roots_have_the_limits_of_a_strategy(refused, tmp_path):
    (tmp_path / "s.yaml").write_text("a: &a [*a]")
    refused("optimize m.anf -o out.anf --pass add_reduce_op:roots=s.yaml", "16 levels")


UNEQUAL = ", ".join(["1, 2"] * 1000)
PLANS = {
    "parts": ("ops: {Conv2D: {axis: H, parts: 1000000000}}", "at most 65536"),
    "tiles": ("nodes: {n1: {tile: {H: 1, W: 1}}}", "more than the limit of 65536"),
    "parts in all": ("ops: {Conv2D: {axis: H, parts: 60000}}", "100,000 parts in all"),
    "tiles in all": ("ops: {Conv2D: {tile: {H: 20000}}}", "100,000 parts in all"),
    "ratio": (f"regions: [{{axis: H, ratio: [{UNEQUAL}]}}]", TOO_MANY),
    "devices": ("regions: [{axis: H, parts: 60000, devices: [cpu, 'cuda:0']}]", TOO_MANY),
}


@pytest.mark.parametrize("case", PLANS)
def test_plans(refused, tmp_path, case):
    anfopt.save(convolutions(300, "1000000000, 1000"), tmp_path / "m.anf")
    (tmp_path / "s.yaml").write_text(PLANS[case][0])
    refused("optimize m.anf -o out.anf --strategy s.yaml", PLANS[case][1])


def test_steps_that_all_differ_are_counted(monkeypatch):
    monkeypatch.setattr("anfopt.passes.regions.schedule.MAX_NODES", 100)
    region = {"tile": {"H": 1}, "halo": "recompute"}
    assert anfopt.optimize(convolutions(2, "99, 4"), strategy={"regions": [region]})
    with pytest.raises(anfopt.AnfoptError, match="'n20' all differ"):
        anfopt.optimize(convolutions(20, "99, 4"), strategy={"regions": [region]})


def test_a_billion_equal_strips_are_a_small_plan(capped, tmp_path):
    anfopt.save(convolutions(3, "1000000, 1000"), tmp_path / "m.anf")
    (tmp_path / "s.yaml").write_text("regions: [{tile: {H: 1, W: 1}}]")
    assert capped("optimize m.anf -o out.anf --strategy s.yaml --no-verify").status == 0
    assert (tmp_path / "out.anf").stat().st_size < 1 << 20


def calls(depth, times):
    body = "".join(f"%y{k + 1} = $g@(%y{k}) " for k in range(times)) + f"return %y{times}"
    graphs = (
        f"graph $g{i + 1}(%y0: f32[1]) {{ {body.replace('@', str(i))} }}" for i in range(depth)
    )
    return 'graph $g0(%x: f32[1]) { %y = Pointwise{"neg"}(%x) return %y }' + "".join(graphs)


def growing():
    lines = (f"%n{i + 1} = Concat{{0}}(%n{i}, %n{i})" for i in range(20_000))
    return f"graph $g(%n0: f32[1]) {{ {' '.join(lines)} return %n20000 }}"


TEXTS = {
    "nodes": (lambda: "graph $g() {" + "%a = MakeTuple()\n" * 500_001, TOO_MANY),
    "doubling calls": (lambda: calls(30, 2), TOO_MANY),
    "deep calls": (lambda: calls(2000, 1), "more than 32 deep"),
    "brackets": (lambda: "graph $g(%x: " + "(" * 10_000_000, "more than 32 deep"),
    "rank": (lambda: f"graph $g(%x: f32[{'1, ' * 65}]) {{ return %x }}", "65 axes"),
    "elements": (lambda: f"graph $g(%x: f32[{'999999, ' * 60}]) {{ return %x }}", r"2\^50"),
    "growth": (growing, r"line 1.* 2\^50 elements"),
}


@pytest.mark.parametrize("case", TEXTS)
def test_text(refused, tmp_path, case):
    (tmp_path / "big.anf").write_text(TEXTS[case][0]())
    refused("show big.anf", TEXTS[case][1])


@pytest.mark.parametrize(
    ("name", "message"),
    [("big.anf", "64 MiB"), ("big.onnx", "2 GiB"), ("big.pt2", "not an archive")],
)
def test_huge_files(refused, tmp_path, name, message):
    with (tmp_path / name).open("wb") as file:
        file.truncate(8 << 30)
    refused(f"show {name}", message)


def test_an_endless_file(refused):
    refused("optimize m.anf -o out.anf --strategy /dev/zero", "at most 1 MiB")


@pytest.fixture(scope="module")
def zeros():
    """An archive whose one record, of 256 MiB, takes a thousandth of that."""
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("model/models/model.json", "w") as record,
    ):
        for _ in range(256):
            record.write(bytes(1 << 20))
    return buffer.getvalue()


def repacked(path, changes, method=zipfile.ZIP_STORED, start=b""):
    anfopt.save(convolutions(1, "8, 8"), path)
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    path.write_bytes(start)
    with zipfile.ZipFile(path, "a", method) as archive:
        for name, data in records.items():
            if (data := changes.get(name, lambda same: same)(data)) is not None:
                archive.writestr(f"model/{name}", data)


MODEL, SAMPLES = "models/model.json", "data/sample_inputs/model.pt"


def test_archives_that_inflate(refused, capped, tmp_path, zeros):
    path = tmp_path / "m.pt2"
    repacked(path, {MODEL: lambda _: None}, start=zeros)
    refused("show m.pt2", "it would inflate from")
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 256 << 20), struct.pack("<I", 9)))
    assert "Bad CRC" in capped("show m.pt2", memory=128 << 20).text
    repacked(path, {SAMPLES: lambda _: zeros})
    refused("show m.pt2", "sample_inputs/model.pt' would inflate")
    repacked(path, {}, zipfile.ZIP_BZIP2)
    refused("show m.pt2", "other than deflate")
    repacked(path, {}, zipfile.ZIP_DEFLATED)
    assert capped("show m.pt2").status == 0


def many_nodes(text):
    model = json.loads(text)
    model["graph_module"]["graph"]["nodes"] = [{"inputs": []}] * 500_001
    return json.dumps(model)


PROGRAMS = {
    "nodes": (many_nodes, TOO_MANY),
    "brackets": (lambda _: "[" * 10_000_000, "damaged .RecursionError"),
    "elements": (lambda text: text.replace(b'"as_int":8', b'"as_int":999999999'), r"2\^50"),
}


@pytest.mark.parametrize("case", PROGRAMS)
def test_programs(refused, tmp_path, case):
    repacked(tmp_path / "m.pt2", {MODEL: PROGRAMS[case][0]})
    refused("show m.pt2", PROGRAMS[case][1])


def onnx_model(body, shape="1", functions=""):
    head = '<ir_version: 10, opset_import: ["" : 17, "f" : 1]>'
    return onnx.parser.parse_model(
        f"{head} g (float[{shape}] x, bool c) => (float[{shape}] y) {{ {body} }} {functions}"
    )


def functions(count, body):
    head = '<domain: "f", opset_import: ["" : 17, "f" : 1]>'
    listed = (f"{head} F{i} (x) => (y) {{ {body.format(i + 1)} }}" for i in range(count))
    last = f"{head} F{count} (x) => (y) {{ y = Neg(x) }}"
    return onnx_model("y = f.F0(x)", functions=" ".join([*listed, last]))


def branches(depth):
    model = onnx_model("y = Neg(x)")
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[:] = "If", ["c"]
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Neg", input=["x"], output=[f"{name}{level}"])
            graph.output.add(name=f"{name}{level}")
    return model


def with_nodes(count):
    model = onnx_model("y = Neg(x)")
    model.graph.MergeFromString(onnx.GraphProto(node=[{}]).SerializeToString() * count)
    return model


def with_weight(*dims):
    model = onnx_model("y = Add(x, w)")
    model.graph.initializer.add(name="w", data_type=1, dims=dims, raw_data=bytes(4))
    return model


MODELS = {
    "nodes": (lambda: with_nodes(500_000), TOO_MANY),
    "doubling calls": (lambda: functions(30, "t = f.F{0}(x) y = f.F{0}(t)"), TOO_MANY),
    "deep calls": (lambda: functions(500, "y = f.F{0}(x)"), "more than 32 deep"),
    "recursion": (lambda: functions(1, "y = f.F0(x)"), "call themselves"),
    "branches": (lambda: branches(200), "nest too deeply"),
    "elements": (lambda: onnx_model("y = Neg(x)", "999999999, 999999999"), r"2\^50"),
    "weight": (lambda: with_weight(1 << 20, 1 << 20), "holds 4 bytes, but needs"),
}


@pytest.mark.parametrize("case", MODELS)
def test_onnx(refused, tmp_path, case):
    (tmp_path / "m.onnx").write_bytes(MODELS[case][0]().SerializeToString())
    refused("optimize m.onnx -o out.onnx --no-verify", MODELS[case][1])


def test_branches_within_the_limit_take_no_time(capped, tmp_path):
    (tmp_path / "m.onnx").write_bytes(branches(30).SerializeToString())
    assert capped("optimize m.onnx -o out.onnx --no-verify").status == 0


def test_an_onnx_header_that_inflates(refused, tmp_path):
    graph = convolutions(1, "8, 8")
    graph.attrs["onnx"] = {"version": 1, "model": deflated(bytes(256 << 20))}
    anfopt.save(graph, tmp_path / "m.anf")
    refused("optimize m.anf -o out.onnx", "inflates past the limit")


@pytest.mark.parametrize(
    "shape",
    [(1, 2, 1 << 20, 1 << 20), (1 << 62,) * 4, (1,) * 100, (1,) * 20_000, (-1, 2, 4, 4)],
    ids=["absent data", "overflow", "rank", "header", "negative"],
)
def test_arrays(refused, tmp_path, shape):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_2_0(file, header)
        file.write(bytes(128))
    refused("run m.anf --input n0=x.npy -o y.npy", "x.npy: it is not a whole .npy file[^\n]*\n$")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show m.anf --shape n0=1x2x999999999x999999999", r"2\^50 elements"),
        (f"show m.anf --shape n0=1x2x4x{'9' * 5000}", "positive whole numbers"),
        (f"show m.anf --shape n0={'1x' * 5000}1", "must have shape"),
        (f"optimize m.anf -o out.anf --max-memory {'9' * 400}GiB", "at most 1 EiB"),
        ("run m.anf -o y.npy --ranks 1025", "--ranks.*1024"),
        ("demo --size 1000000000", "memory"),
    ],
    ids=lambda text: text[:40],
)
def test_flags(refused, command, message):
    refused(command, message)


def test_ranks_that_cannot_fit_are_not_started(request, monkeypatch):
    monkeypatch.setattr("anfopt.cli.launching.available_memory", lambda: 1 << 30)
    monkeypatch.setattr("anfopt.cli.launching.start_processes", None)
    ran = request.getfixturevalue("anfopt")("run", "m.anf", "-o", "y.npy", "--ranks", 64)
    assert "64 ranks need" in ran.error


def test_a_graph_past_the_limits_is_not_written(tmp_path):
    with pytest.raises(anfopt.AnfoptError, match=f"cannot write .*{TOO_MANY}"):
        anfopt.save(parse(calls(30, 2)), tmp_path / "m.pt2")


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[3] / "docs/limits.md").read_text()
    units = {"": 1, "Mi": 1 << 20, "MiB": 1 << 20, "GiB": 1 << 30, "EiB": 1 << 60}

    def value(figure):
        number, _, unit = figure.partition(" ")
        base, _, power = number.replace(",", "").partition("^")
        return int(base) ** int(power or 1) * units[unit]

    stated = {name: value(figure) for figure, name in re.findall(r"\| ([^|]+) \| `(\w+)` \|", page)}
    defined = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert stated == defined
