"""Files that anfopt 0.1.0 wrote, which every later release must open. Never write them again.

They are one small network with a GroupNorm. `answer.npz` has an input, and what the torch module
made of it. A new version of a format adds a sample beside these.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import anfopt
from anfopt import formats, ops
from anfopt.ir import to_text
from anfopt.testing import assert_equivalent

SAMPLES = Path(__file__).parent / "samples"
ANSWER = {name: torch.from_numpy(array) for name, array in np.load(SAMPLES / "answer.npz").items()}
PLANNED = ["planned.anf", "planned.onnx", "planned.pt2"]


def require_the_answer(run):
    assert_equivalent(lambda _: [ANSWER["mask"], ANSWER["classes"]], run, [ANSWER["image"]])


def tuned(graph):
    module = anfopt.to_module(graph)
    return lambda image: [(result := module(image=image))["mask"], result["classes"]]


def loops(graph):
    return [node for node in graph.cnodes() if isinstance(node.callee, ops.Loop)]


def require_the_strategy(graph):
    assert [(loop.origins[0], loop.device) for loop in loops(graph)] == [("stem.0", "cpu")] * 2
    heads = [n for n in graph.cnodes() if n.type_name == "Conv2D" and n.origins == ("head",)]
    assert [node.args[0].tensor.sizes[1] for node in heads] == [1, 1]


@pytest.mark.parametrize("name", PLANNED)
def test_a_planned_model_comes_back_as_planned(name):
    graph = anfopt.load(SAMPLES / name)
    require_the_strategy(graph)
    require_the_answer(tuned(graph))


@pytest.mark.parametrize("name", ["source.anf", *PLANNED])
def test_a_model_runs_in_its_own_runtime_and_saves_again(name, tmp_path):
    anfopt.save(anfopt.load(SAMPLES / name), tmp_path / name)
    for path in (SAMPLES / name, tmp_path / name):
        require_the_answer(lambda *flat, path=path: formats.source_runner(path)(flat))


def test_a_strategy_means_the_same():
    source = anfopt.load(SAMPLES / "source.anf")
    graph = anfopt.optimize(source, strategy=SAMPLES / "strategy.yaml").graph
    require_the_strategy(graph)
    require_the_answer(tuned(graph))


def test_a_written_plan_still_applies():
    result = anfopt.optimize(anfopt.load(SAMPLES / "source.anf"), strategy=SAMPLES / "plan.yaml")
    assert loops(result.graph) and result.report.after.memory_tuned <= 16 << 10
    require_the_answer(tuned(result.graph))


def test_roots_mean_the_same(monkeypatch):
    monkeypatch.chdir(SAMPLES)
    graph = anfopt.optimize(
        anfopt.load("source.anf"), passes="add_reduce_op:roots=roots.yaml"
    ).graph
    reduced = [node for node in graph.cnodes() if node.type_name == "ReduceGradient"]
    roots = {node.args[0].name: node.callee.root_id for node in reduced}
    assert roots == {"head.weight": 0, "up.weight": 1}


@pytest.mark.parametrize("name", [*PLANNED, "version2.anf"])
def test_split_nodes_are_known_as_such_and_stay_so(name, tmp_path):
    source = anfopt.load(SAMPLES / "source.anf")
    fresh = anfopt.optimize(source, strategy=SAMPLES / "strategy.yaml").graph
    stored = anfopt.load(SAMPLES / name)
    anfopt.save(stored, tmp_path / name)
    for graph in (stored, anfopt.load(tmp_path / name), fresh):
        split = [node for node in graph.all_cnodes() if node.is_split]
        assert split == [node for node in graph.all_cnodes() if "_parallel" in node.name]
        assert set(loops(graph)) < set(split)
    again = anfopt.optimize(stored, strategy=SAMPLES / "strategy.yaml")
    assert to_text(again.graph) == to_text(stored)
    require_the_answer(tuned(stored))
