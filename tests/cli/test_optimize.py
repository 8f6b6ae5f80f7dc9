import json
import os
import sys
from pathlib import Path

import attrs
import pytest
import torch

from anfopt import Pass, load
from anfopt.check import running, saved
from anfopt.cli import optimizing
from anfopt.ir import Parameter
from anfopt.passbase import registry

REGION = "regions: [{axis: H, parts: 4}]"


@attrs.frozen
class Spoil(Pass):
    """Changes the last bias a little."""

    name = "spoil"

    def run(self, manager, context):
        last = [n for n in manager.root.cnodes() if n.type_name == "Conv2D"][-1]
        manager.set_edge(last, 3, Parameter.weight("bias", last.args[2].default.load() + 0.01))
        return True


def test_the_saved_file_is_split_checked_and_reported(anfopt, model, net, strategy):
    ran = anfopt("optimize", model, "-o", "out.pt2", "--strategy", strategy(), "--report", "r.JSON")
    assert ran.status == 0, ran.err
    assert sorted(os.listdir()) == ["out.pt2", "r.JSON"]
    x = torch.randn(1, 3, 24, 20)
    torch.testing.assert_close(torch.export.load("out.pt2").module()(x), net(x))
    assert [node.type_name for node in load("out.pt2").cnodes()].count("Conv2D") == 4
    report = json.loads(Path("r.JSON").read_text())
    assert report["version"] == 1
    assert report["before"]["flops"] >= 2 * 24 * 20 * 9 * (3 * 8 + 8 * 2)
    assert report["before"]["nodes"] == 4
    assert [check["subject"] for check in report["checks"]] == [
        "out.pt2 under plain torch",
        "out.pt2 on the tuned runtime",
    ]
    for words in ("before", "after", "FLOPs", "working memory", "weights", "Same answer"):
        assert words in ran.out


def test_the_text_form_is_written_with_its_weights(anfopt, model, strategy):
    assert anfopt("optimize", model, "-o", "o.ANF", "--strategy", strategy(REGION)).status == 0
    assert sorted(os.listdir()) == ["o.ANF", "o.ANF.safetensors"]
    assert anfopt("verify", model, "o.ANF").status == 0


@pytest.mark.parametrize("name", ["out.pt2", "out.anf"])
def test_a_mismatch_exits_1_and_writes_only_the_report(anfopt, model, monkeypatch, name):
    monkeypatch.setitem(registry, "spoil", Spoil)
    Path(name).write_text("old")
    ran = anfopt("optimize", model, "-o", name, "--pass", "spoil", "--report", "r.json")
    assert ran.status == 1
    assert "differs from model.pt2" in ran.err
    assert sorted(os.listdir()) == [name, "r.json"]
    assert json.loads(Path("r.json").read_text())["failure"]["kind"] == "mismatch"
    assert Path(name).read_text() == "old"

    assert anfopt("optimize", model, "-o", name, "--pass", "spoil", "--no-verify").status == 0
    assert anfopt("verify", model, name).status == 1


def data_of(page):
    return json.loads(Path(page).read_text().split('application/json">')[1].split("</script>")[0])


def test_the_page_is_written_with_pictures_of_both_checks(anfopt, model, monkeypatch):
    monkeypatch.setitem(registry, "spoil", Spoil)
    for status, flags in ((0, []), (1, ["--pass", "spoil"])):
        ran = anfopt("optimize", model, "-o", "o.anf", "--report", "r.HTML", *flags)
        data = data_of("r.HTML")
        assert (ran.status, data["model"]) == (status, "model.pt2")
        assert [check["ok"] for check in data["checks"]] == [not status] * 2
        assert [c["outputs"][0]["views"][0]["size"] for c in data["checks"]] == [[24, 20]] * 2
    assert "Only the report r.HTML was written." in ran.err


def test_the_page_is_written_when_no_plan_fits(anfopt, model):
    ran = anfopt("optimize", model, "-o", "o.pt2", "--max-memory", "1KiB", "--report", "r.html")
    assert (ran.status, os.listdir()) == (1, ["r.html"])
    assert data_of("r.html")["failure"]["message"] in ran.err


def test_a_wrong_tuned_runtime_is_a_mismatch(anfopt, model, monkeypatch):
    monkeypatch.setattr(saved, "tuned_runner", lambda *_: lambda _: [torch.ones(1, 2, 24, 20)])
    ran = anfopt("optimize", model, "-o", "out.pt2")
    assert (ran.status, os.listdir()) == (1, [])
    assert "tuned runtime differs" in ran.err


def test_a_source_too_large_to_run_is_computed_in_bands(anfopt, net, export, strategy, monkeypatch):
    large = export(net, torch.randn(1, 3, 256, 64))
    graph = load(large)
    room = running.memory_to_check(graph) - 1
    monkeypatch.setattr(running, "available_memory", lambda: room)
    flags = ["-o", "out.pt2", "--strategy", strategy("regions: [{axis: H, parts: 16}]")]
    ran = anfopt("optimize", large, *flags)
    assert ran.status == 0, ran.err
    assert "tuned runtime against model.pt2 computed in 4 bands" in ran.out

    monkeypatch.setitem(registry, "spoil", Spoil)
    ran = anfopt("optimize", large, *flags, "--pass", "spoil", "--pass", "split_regions")
    assert ran.status == 1
    assert "bands" in ran.err


def test_with_no_room_to_compare_nothing_is_written(anfopt, model, monkeypatch):
    monkeypatch.setattr(running, "available_memory", lambda: 0)
    error = anfopt("optimize", model, "-o", "out.pt2", "--report", "r.json").error
    assert "would not fit" in error and "--no-verify" in error
    assert not os.listdir()
    assert anfopt("optimize", model, "-o", "out.pt2", "--no-verify").status == 0


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
@pytest.mark.parametrize("name", ["o.pt2", "o.onnx", "o.anf"])
@pytest.mark.parametrize("failing", ["report", "model"])
def test_the_model_and_the_report_are_written_together(
    anfopt, model, monkeypatch, failing, name, flags
):
    """The last step of a write fails, as it does over a file that another user owns."""
    replace, barred = os.replace, Path("r.json" if failing == "report" else name).absolute()

    def refusing(source, target):
        if Path(target) == barred:
            raise PermissionError(1, "Operation not permitted")
        replace(source, target)

    old = [name, "r.json"] if flags else [name]
    for each in old:
        Path(each).write_text("old")
    monkeypatch.setattr(os, "replace", refusing)
    ran = anfopt("optimize", model, "-o", name, "--report", "r.json", *flags)
    assert f"cannot write {barred.name}" in ran.error
    left = {path.name: path.read_text() for path in Path().iterdir() if path.suffix != ".staged"}
    assert left == dict.fromkeys(old, "old")


def test_the_report_does_not_take_the_place_of_the_model(anfopt, model):
    Path("r.json").symlink_to("o.pt2")
    assert "own file" in anfopt("optimize", model, "-o", "o.pt2", "--report", "r.json").error


def test_planning_for_an_absent_gpu_is_checked_on_the_cpu(anfopt, model, strategy):
    ran = anfopt("optimize", model, "-o", "o.pt2", "--strategy", strategy(), "--device", "cuda:63")
    assert ran.status == 0, ran.err
    assert "no cuda:63" in ran.out
    assert "Same answer" in ran.out


def test_every_refusal_is_printed(anfopt, model, strategy):
    too_many = strategy("ops: {Conv2D: {axis: H, parts: 99}}")
    ran = anfopt("optimize", model, "-o", "o.pt2", "--strategy", too_many, "--no-verify")
    refused = ran.out.partition("refused (2)")[2]
    assert "stem.0" in refused
    assert "head" in refused


def test_shape_fixes_a_dynamic_input(anfopt, dynamic_model, strategy):
    flags = [dynamic_model, "-o", "o.pt2", "--strategy", strategy(REGION)]
    assert anfopt("optimize", *flags, "--shape", "image = 1X3x40x20").status == 0
    assert load("o.pt2").parameters[0].tensor.sizes == (1, 3, 40, 20)
    assert anfopt("verify", dynamic_model, "o.pt2").status == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shape", "image"], "NAME=VALUE"),
        (["--shape", "image=1x0x4"], "positive whole numbers"),
        (["--shape", "image=1", "--shape", "image=2"], "twice"),
        (["--shape", "imag=1x3x24x20"], "image"),
        (["--device", "gpu"], "cuda:0"),
        (["--pass", "paralel"], "'parallel'"),
        (["--strategy", "absent.yaml"], "absent.yaml"),
        (["--report", "r.pdf"], ".json or .html"),
    ],
)
def test_bad_flags_leave_the_output_alone(anfopt, model, flags, words):
    Path("o.pt2").write_text("old")
    assert words in anfopt("optimize", model, "-o", "o.pt2", *flags).error
    assert Path("o.pt2").read_text() == "old"


@pytest.mark.parametrize("output", ["o.txt", "absent/o.pt2", "folder.pt2"])
def test_the_output_path_is_checked_before_the_model_is_read(anfopt, output):
    os.mkdir("folder.pt2")
    assert f"cannot write {output}" in anfopt("optimize", "absent.pt2", "-o", output).error


def test_a_truncated_model_is_named(anfopt, model):
    Path("[bold]cut.pt2").write_bytes(model.read_bytes()[:500])
    assert "[bold]cut.pt2" in anfopt("optimize", "[bold]cut.pt2", "-o", "o.pt2").error


@pytest.mark.parametrize(
    ("raised", "status", "words"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 2, "out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 2, "out of memory"),
        (ZeroDivisionError("oops"), 2, "ANFOPT_TRACEBACK"),
    ],
)
def test_a_failure_midway_leaves_no_file(anfopt, model, monkeypatch, raised, status, words):
    def fail(*_, **__):
        raise raised

    monkeypatch.setattr(optimizing, "check_saved", fail)
    ran = anfopt("optimize", model, "-o", "o.pt2")
    assert (ran.status, os.listdir()) == (status, [])
    assert words in ran.err


def test_a_missing_extra_is_named_before_the_model_is_read(anfopt, monkeypatch):
    monkeypatch.delitem(sys.modules, "anfopt.formats.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "anfopt.formats.onnx.reading", None)
    assert "anfopt[onnx]" in anfopt("optimize", "absent.pt2", "-o", "out.onnx").error
