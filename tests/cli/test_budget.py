import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import anfopt as api
from anfopt.cli.optimizing import print_report
from anfopt.errors import BudgetError
from anfopt.ir import to_text
from anfopt.ops import Slice
from anfopt.support.sizes import format_size

MIB = 1 << 20


@pytest.fixture(scope="module")
def normed(export):
    torch.manual_seed(0)
    layers = []
    for before, after in ((3, 32), (32, 32), (32, 32)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU()]
    return export(nn.Sequential(*layers, nn.Conv2d(32, 2, 1)).eval(), torch.randn(1, 3, 256, 64))


def test_the_budget_is_met_checked_and_reported(anfopt, normed):
    ran = anfopt("optimize", normed, "-o", "o.anf", "--max-memory", "1 mib", "--report", "r.json")
    assert ran.status == 0, ran.err
    report = json.loads(Path("r.json").read_text())
    assert report["after"]["peaks"]["cpu"] <= report["budget"] == MIB
    assert report["recomputed_flops"] == report["after"]["flops"] - report["before"]["flops"] > 0
    for row in (r"budget +1.0 MiB", "predicted peak on cpu", r"recomputed work +\d", "Same answer"):
        assert re.search(row, ran.out)
    for who, summary in (("source", report["before"]), ("result", report["after"])):
        peak = max(summary["timeline_tuned"], key=lambda step: step["memory"])
        line = (
            f"{who} peaks at {format_size(peak['memory'])} on the tuned runtime, at {peak['layer']}"
        )
        assert line in ran.out


def test_under_onnx_runtime_the_peak_beside_the_budget_is_that_runtimes(normed, capsys):
    report = api.optimize(api.load(normed), max_memory="8MiB", runtime="onnxruntime").report
    print_report(report)
    printed = capsys.readouterr().out
    assert f"result peaks at {format_size(report.after.memory_plain)} under ONNX Runtime" in printed
    assert "predicted peak on cpu" not in printed


def test_a_budget_too_small_exits_1_with_one_that_fits(anfopt, normed):
    ran = anfopt("plan", normed, "-o", "p.yaml", "--max-memory", "10KiB")
    assert (ran.status, os.listdir()) == (1, [])
    smallest = re.search(r"found is (\w+)", ran.err)[1]
    assert anfopt("plan", normed, "-o", "p.yaml", "--max-memory", smallest).status == 0


def test_a_budget_is_never_ignored_or_guessed(anfopt, model, dynamic_model):
    command = ["optimize", model, "-o", "o.anf", "--max-memory"]
    assert "needs a unit" in anfopt(*command, "300").error
    assert "add the pass 'split_regions'" in anfopt(*command, "1g", "--pass", "fold_conv").error
    assert "--shape image=" in anfopt("plan", dynamic_model, "-o", "p.yaml").error


def test_a_later_pass_cannot_break_the_budget(normed):
    graph = api.load(normed)

    @attrs.frozen
    class Undo(api.Pass):
        name = "undo"

        def run(self, manager, context):
            first = graph.cnodes()[0]
            wide = first.like(first.callee, [manager.root.parameters[0], *first.args[1:]])
            manager.set_edge(manager.root.output, 1, first.like(Slice(1, 0, 2), [wide]))
            return True

    with pytest.raises(BudgetError, match="over the budget"):
        api.optimize(graph, max_memory=MIB, passes=["split_regions", Undo()])


@pytest.mark.parametrize(
    ("budget", "entries", "device"),
    [
        (None, None, "cpu"),
        ("1GiB", 'nodes: {"*": none}', "cpu"),
        ("1MiB", None, "cpu"),
        ("3MiB", None, "cpu"),
        ("1MiB", None, "cuda:0"),
        ("5MiB", 'nodes: {"9": {axis: COUT, parts: 2}}', "cpu"),
        ("3MiB", 'regions: [{from: "0", to: "2", axis: H, parts: 32}]', "cpu"),
        (None, "regions: [{axis: W, barriers: recompute}]", "cpu"),
    ],
)
def test_a_plan_reproduces_the_graph(anfopt, normed, strategy, budget, entries, device):
    given = entries and strategy(entries)
    flags = [
        *(["--max-memory", budget] if budget else []),
        *(["--strategy", given] if given else []),
    ]
    ran = anfopt("plan", normed, "-o", "p.YAML", "--device", device, *flags)
    assert ran.status == 0, ran.err
    graph, keywords = api.load(normed), {"strategy": given, "max_memory": budget, "device": device}
    want = to_text(api.optimize(graph, **keywords).graph)
    for plan in ("p.YAML", api.plan(graph, **keywords)):
        assert to_text(api.optimize(graph, strategy=plan, device=device).graph) == want


def test_a_plan_that_splits_nothing_and_a_name_that_stays_a_comment(anfopt, model):
    shutil.copy(model, name := "a\nops: 3\u2028b: \x85.pt2")
    assert anfopt("plan", name, "-o", "p.yaml").status == 0
    graph = api.load(model)
    got = to_text(api.optimize(graph, strategy="p.yaml").graph)
    assert got == to_text(api.optimize(graph).graph)
    assert "Loop" not in got


CAPPED = """
import resource, sys, psutil, torch
import anfopt.cli.running, anfopt.passes
from anfopt.cli import main
torch.set_num_threads(1)
limit = psutil.Process().memory_info().data + (80 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mappings only on Linux")
def test_run_streams_files_larger_than_the_memory_it_may_take(tmp_path):
    shape = (1, 3, 16384, 1024)  # 192 MiB in, and as much out
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 1)).eval()
    model, source, result = (tmp_path / name for name in ("m.anf", "x.npy", "y.npy"))
    api.save(api.from_torch(net, (torch.empty(shape),)), model)
    x = torch.from_numpy(np.lib.format.open_memmap(source, "w+", np.float32, shape))
    torch.add(torch.randn(3, shape[2], 1), torch.randn(1, 3, 1, shape[3]), out=x)
    flags = ["run", model, "--input", f"input={source}", "-o", result, "--max-memory", "16MiB"]
    done = subprocess.run([sys.executable, "-c", CAPPED, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got = torch.from_numpy(np.load(result, mmap_mode="r")[..., :32].copy())
    torch.testing.assert_close(got, net(x[..., :33])[..., :32])
    source.unlink()
    result.unlink()


@pytest.mark.parametrize("name", ["y.npy", "y.npz"])
def test_a_full_disk_is_an_error_before_the_run(anfopt, model, monkeypatch, name):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    np.save("x.npy", np.zeros((1, 3, 24, 20), np.float32))
    Path(name).write_text("old")
    ran = anfopt("run", model, "--input", "image=x.npy", "-o", name)
    assert f"cannot write {name}: No space left" in ran.error
    assert (sorted(os.listdir()), Path(name).read_text()) == (["x.npy", name], "old")
