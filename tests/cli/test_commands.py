import os
import subprocess
import sys

import torch

from anfopt import load, save
from anfopt.cli import benching
from anfopt.pipeline.running import DEFAULT_PASSES


def test_show_lists_names_types_shapes_and_figures(anfopt, model):
    rows = {line.split()[0]: line.split()[1:] for line in anfopt("show", model).out.split("\n")[:6]}
    assert rows["head"] == ["Conv2D", "float32", "1x2x24x20", "138.2", "k", "3.8", "KiB"]
    assert rows["image"][:3] == ["input", "float32", "1x3x24x20"]


def test_show_lists_the_steps_of_a_loop(anfopt, model, strategy):
    plan = strategy("regions: [{axis: H, parts: 6}]")
    anfopt("optimize", model, "-o", "o.anf", "--strategy", plan, "--no-verify")
    out = anfopt("show", "o.anf").out
    assert "Loop" in out
    assert "Conv2D" in out.partition("figures are for one call")[2]
    with open("o.anf") as file:
        assert file.readline().startswith("# weights:")
        assert anfopt("show", "o.anf", "--ir").out == file.read()


def test_show_names_the_flag_for_a_dynamic_model(anfopt, dynamic_model):
    assert "--shape image=" in anfopt("show", dynamic_model).out
    assert "1x2x50x20" in anfopt("show", dynamic_model, "--shape", "image=1x3x50x20").out


def test_names_stay_text_and_whole(anfopt, model):
    graph, name = load(model), "[/bold]:smile:" + "x" * 300
    graph.cnodes()[0].name = name + "\x1b[2J"
    save(graph, "odd.anf")
    assert name + "\\x1b[2J  Conv2D" in anfopt("show", "odd.anf").out


def test_verify_refuses_models_with_different_inputs(anfopt, model, net, export):
    other = export(net, torch.randn(1, 3, 8, 8))
    assert "1x3x8x8" in anfopt("verify", model, other).error


def test_passes_lists_options(anfopt):
    out = anfopt("passes").out
    assert "single_user_only=False" in out
    assert f"The default pipeline: {', '.join(DEFAULT_PASSES)}" in out


def test_a_closed_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    code = "from anfopt.cli.terminal import say; say('a'); say('b')"
    done = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_bench_measures_each_engine(anfopt, model, dynamic_model, measure_in_process, monkeypatch):
    measure_in_process(benching)
    monkeypatch.setattr(benching, "matmul_rate", lambda device: 1e9)
    assert "--shape image=" in anfopt("bench", dynamic_model).error
    assert "no cuda:63" in anfopt("bench", model, "--device", "cuda:63").error
    ran = anfopt("bench", model, "--max-memory", "1MiB")
    assert ran.status == 0, ran.err
    _, plain, tuned, planned, _ = ran.out.splitlines()
    assert "plain torch" in plain
    assert "tuned runtime" in tuned
    assert "optimized" in planned
    assert all(float(row.split()[-2]) < 1e-4 for row in (tuned, planned))


def test_demo_measures_before_and_after(anfopt, measure_in_process):
    measure_in_process(benching)
    assert "multiple of 4" in anfopt("demo", "--size", "30").error
    ran = anfopt("demo", "--size", "64")
    assert ran.status == 0, ran.err
    before, after = ran.out.splitlines()[-2:]
    assert before.startswith("before: eager torch")
    assert float(after.split()[-1]) < 1e-4
