"""Distinct random graphs through the whole pipeline: `make long-run COUNT=1000 SEED=1`.

Each graph gets a random strategy, at times with a budget, and then a budget or the default plan.
It runs on noise, and then on noise with missing data, zeros, NaNs and infinities.
A failure does not end the run. It is written out as a graph and the options that were given.
"""

import collections
import hashlib
import itertools
import traceback

import pytest
import torch
import yaml
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import anfopt
from anfopt import formats
from anfopt.analysis.memory import peak_memory
from anfopt.errors import BudgetError
from anfopt.ir import CNode, FuncGraphManager, to_text
from anfopt.ops import Loop, Pointwise
from anfopt.strategy.file import dump_strategy
from anfopt.testing import assert_equivalent, assert_local, graphs, strategies

SUFFIXES = (".pt2", ".anf", ".onnx")
SAVED_ONE_IN = 8
WIDE = graphs(max_layers=8, dtypes=[torch.float32], wide=True)


def onnx_runtime_has_kernels(graph):
    dtypes = {getattr(node.abstract, "dtype", None) for node in graph.cnodes()}
    return not dtypes & {torch.float64, torch.bfloat16}


def with_nans_for_zeros(graph):
    """The same on noise, but a zero in its first input becomes a NaN inside it."""
    graph = graph.clone()
    x = graph.parameters[0]
    ones = CNode(Pointwise("div"), [x, x], origins=("ones",))
    FuncGraphManager(graph).replace(x, CNode(Pointwise("mul"), [x, ones], origins=("same",)))
    return graph


def check(graph, options, path):
    """Optimize, then compare with the unsplit graph. A refused budget must name one that holds."""
    try:
        result = anfopt.optimize(graph, **options)
    except BudgetError as error:
        options["max_memory"] = error.smallest
        result = anfopt.optimize(graph, **options)
    if "max_memory" in options:
        assert peak_memory(result.graph) <= options["max_memory"]
    module = anfopt.to_module(result.graph)
    for _ in range(2):  # the second call meets whatever the first left in its buffers
        assert_equivalent(graph, lambda *inputs: module.run_flat(inputs))
    assert_local(graph, lambda *inputs: module.run_flat(inputs), seed=len(to_text(graph)))
    if path:
        anfopt.save(result.graph, path)
        assert_equivalent(graph, lambda *inputs: formats.source_runner(path)(list(inputs)))
        assert_equivalent(graph, anfopt.load(path))
    return result.graph


def record(stem, graph, options):
    anfopt.save(graph, stem.with_suffix(".anf"))
    if strategy := options.get("strategy"):
        options = options | {"strategy": yaml.safe_load(dump_strategy(strategy))}
    stem.with_suffix(".yaml").write_text(yaml.safe_dump(options, sort_keys=False))
    stem.with_suffix(".txt").write_text(traceback.format_exc())


def test_distinct_random_graphs_keep_their_answer(pytestconfig, tmp_path):
    option = pytestconfig.option
    folder = option.graphs_folder or tmp_path
    folder.mkdir(parents=True, exist_ok=True)
    ledger = folder / "seen.txt"
    ledger.touch()
    seen, counts, failed = set(ledger.read_text().split()), collections.Counter(), []

    def run(graph, data):
        graph = with_nans_for_zeros(graph) if len(to_text(graph)) % 5 == 0 else graph
        strategy = {"strategy": data.draw(strategies(graph))}
        digest = hashlib.sha256(to_text(graph).encode()).hexdigest()[:16]
        if digest in seen or counts["graphs"] == option.graphs:
            return
        # Hypothesis favours small and repeated draws; the digest spreads these choices evenly.
        dice = int(digest, 16)
        budget = {"max_memory": max(peak_memory(graph) // (1, 2, 4, 8, 16)[dice % 5], 1)}
        plans = {"both": strategy | budget} if dice % 7 < 2 else {"strategy": strategy}
        plans |= {"budget": budget} if (dice >> 16) % 3 else {"default": {}}
        suffix = SUFFIXES[dice // 35 % (3 if onnx_runtime_has_kernels(graph) else 2)]
        saved = list(plans)[(dice >> 32) % 2] if (dice >> 40) % SAVED_ONE_IN == 0 else None
        for name, options in plans.items():
            path = tmp_path / f"model{suffix}" if name == saved else None
            counts.update([name, suffix] if path else [name])
            try:
                result = check(graph, options, path)
                counts["streamed"] += any(isinstance(n.callee, Loop) for n in result.cnodes())
            except Exception:
                failed.append(f"{digest}-{name}")
                record(folder / failed[-1], graph, options)
        seen.add(digest)
        counts["graphs"] += 1
        with ledger.open("a") as file:
            print(digest, file=file)

    batches = itertools.count()
    while missing := option.graphs - counts["graphs"]:
        size = settings(max_examples=max(missing, 10), derandomize=False, phases=[Phase.generate])
        batch = size(given(graphs(max_layers=8) | WIDE, st.data())(run))
        seed(f"{option.graphs_seed}-{next(batches)}")(batch)()
    print(f"\n{dict(counts)}; {len(failed)} failed; {len(seen)} distinct graphs in {folder}")
    if failed:
        pytest.fail(f"see {folder} for {', '.join(failed)}", pytrace=False)
