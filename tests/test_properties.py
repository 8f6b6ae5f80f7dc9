"""What must hold across the parts, on random graphs and strategies."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import anfopt
from anfopt import formats
from anfopt.analysis.memory import peak_memory
from anfopt.errors import BudgetError
from anfopt.ir import to_text
from anfopt.runtime import TunedModule
from anfopt.strategy.file import dump_strategy
from anfopt.testing import assert_equivalent, graphs, strategies

few = settings(max_examples=settings().max_examples // 4)


def optimized(graph, data):
    strategy = data.draw(strategies(graph))
    return anfopt.optimize(graph, strategy=strategy).graph, strategy


@given(graphs(), st.data())
def test_the_pipeline_keeps_the_answer_and_is_idempotent(graph, data):
    before = to_text(graph)
    result, strategy = optimized(graph, data)
    assert to_text(graph) == before
    assert_equivalent(graph, result)
    assert to_text(anfopt.optimize(result, strategy=strategy).graph) == to_text(result)


@few
@given(graphs(tall=True), st.data())
def test_a_plan_written_out_gives_the_same_graph(graph, data):
    strategy = data.draw(st.one_of(st.none(), strategies(graph)))
    budget = max(peak_memory(graph) // data.draw(st.sampled_from([1, 2, 8])), 1)
    try:
        result = anfopt.optimize(graph, strategy=strategy, max_memory=budget)
    except BudgetError as error:
        result = anfopt.optimize(graph, strategy=strategy, max_memory=error.smallest)
    written = yaml.safe_load(dump_strategy(result.strategy))
    assert to_text(anfopt.optimize(graph, strategy=written).graph) == to_text(result.graph)


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@given(graph=graphs(), data=st.data())
def test_the_tuned_runtime_equals_the_evaluator(split, graph, data):
    module = TunedModule(optimized(graph, data)[0] if split else graph)
    for seed in range(2):  # the second call meets whatever the first left in its buffers
        assert_equivalent(graph, lambda *inputs: module.run_flat(list(inputs)), seed=seed)


@few
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("suffix", [".pt2", ".anf"])
@given(graph=graphs(max_layers=4), data=st.data())
def test_a_saved_graph_gives_the_same_answer(tmp_path, suffix, split, graph, data):
    path = tmp_path / f"model{suffix}"
    formats.save(optimized(graph, data)[0] if split else graph, path)
    assert_equivalent(graph, formats.load(path))
    assert_equivalent(graph, lambda *inputs: formats.source_runner(path)(list(inputs)))


@pytest.mark.parametrize("layer", ["gate", "group_norm"])
@few
@given(data=st.data())
def test_statistics_gathered_by_strips_can_be_saved(tmp_path, layer, data):
    graph = data.draw(graphs(layers=[layer, "residual"], min_layers=2, max_layers=3, tall=True))
    formats.save(optimized(graph, data)[0], tmp_path / "model.pt2")
    assert_equivalent(graph, formats.load(tmp_path / "model.pt2"))
