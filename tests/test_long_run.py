"""Distinct random graphs through the whole pipeline: `make long-run COUNT=1000 SEED=1`.

A fixed graph gets a random strategy, at times with a budget, and then a budget or the default plan.
A dynamic one is planned once, for one of the three runtimes, and called at several sizes.
Each runs on noise, and on noise with missing data, zeros, NaNs and infinities. Some are saved.
A failure does not end the run. It is written out as a graph and the options that were given.

Plain dice draw the graphs: nothing is shrunk here, and Hypothesis repeats itself.
"""

import collections
import contextlib
import gc
import hashlib
import itertools
import random
import traceback

import pytest
import torch
import yaml

import anfopt
from anfopt import formats
from anfopt.analysis.memory import peak_memory
from anfopt.errors import BudgetError, InputError, ShapeError
from anfopt.ir import CNode, FuncGraphManager, Parameter, to_text
from anfopt.ops import Loop, OpenLoop, Pointwise
from anfopt.signature.model import example_inputs
from anfopt.strategy.file import dump_strategy
from anfopt.target import Target
from anfopt.testing import random_graphs
from anfopt.testing.assertions import assert_same, run_flat
from anfopt.testing.builder import Builder
from anfopt.testing.layers import LAYERS, SIZE_FREE
from anfopt.testing.locality import Marked
from anfopt.testing.random_strategies import random_strategy

pytestmark = pytest.mark.filterwarnings("error::anfopt.pipeline.sized.BudgetWarning")

DYNAMIC_ONE_IN = 5
SAVED_ONE_IN = 16
DTYPES = (torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16)
SUFFIXES = {"torch": (".pt2", ".anf", ".onnx"), "plain": (".pt2",), "onnxruntime": (".onnx",)}


def with_nans_for_zeros(graph):
    """The same on noise, but a zero in its first input becomes a NaN inside it."""
    x = graph.parameters[0]
    ones = CNode(Pointwise("div"), [x, x], origins=("ones",))
    FuncGraphManager(graph).replace(x, CNode(Pointwise("mul"), [x, ones], origins=("same",)))
    return graph


def with_whole_filters(graph):
    """Its filters become whole numbers, most of them zero."""
    manager = FuncGraphManager(graph)
    for weight, node in graph.weights().items():
        if node.tensor.rank > 2:
            values = weight.load()
            whole = (values / values.abs().max() * 1.4).round()
            manager.replace(node, Parameter.weight(node.name, whole))
    return graph


def drawn(b, layers):
    """A graph of fixed shape, or None if its answer would hang on the order of its sums."""
    dtype = b.pick(DTYPES) if b.width == 1 else torch.float32
    inputs = random_graphs.random_inputs(b, b.pick((1, 2, 2, 3)), dtype, tall=b.chance())
    random_graphs.grow(b, layers, min(b.integer(1, 8), b.integer(1, 8)))
    if b.tensors == inputs:
        return None
    graph = random_graphs.finished(b, inputs)
    graph = with_nans_for_zeros(graph) if b.chance(5) else graph
    graph = with_whole_filters(graph) if b.chance(10) else graph
    return graph if random_graphs.is_well_conditioned(graph) else None


class Oracle:
    """What a graph of fixed shape gives, worked out once for all that are checked against it.

    `marks` seeds the places of the awkward values. Without it there are none.
    """

    def __init__(self, graph, marks=None):
        self.graph, self.inputs = graph, example_inputs(graph)
        self.want = run_flat(graph, self.inputs)
        self.marks = marks
        self.marked = Marked(graph, seed=marks) if marks is not None else None

    def check(self, model):
        assert_same(run_flat(model, self.inputs), self.want)

    def check_again_and_again(self, model):
        """The last call meets whatever the NaNs left in its buffers."""
        self.check(model)
        if self.marked:
            self.marked.check(model)
            self.check(model)


class Trial:
    """One way to optimize a graph, and the oracles of the sizes that the result is called at."""

    def __init__(self, b, graph, oracles, options):
        self.graph, self.oracles, self.options = graph, oracles, options
        self.runtime = options.get("runtime", "torch")
        suffixes = [s for s in SUFFIXES[self.runtime] if s != ".onnx" or suits_onnx_runtime(graph)]
        self.suffix = b.pick(suffixes) if b.chance(SAVED_ONE_IN) else None

    def run(self, folder):
        """Optimize, and compare with the unsplit graph. Returns words for what was covered."""
        planned = self.planned()
        if budget := self.options.get("max_memory"):
            self.check_budget(planned, budget)
        module = anfopt.to_module(planned)
        for oracle in self.oracles:
            oracle.check_again_and_again(lambda *inputs: module.run_flat(inputs))
            if self.runtime != "torch":  # the module closed its loops for each size
                oracle.check(planned)
        if self.suffix:
            anfopt.save(planned, path := folder / f"model{self.suffix}")
            stock, loaded = formats.source_runner(path), anfopt.load(path)
            for oracle in self.oracles:
                oracle.check(lambda *inputs: stock(list(inputs)))
                oracle.check(loaded)
        loops = {n.type_name for n in planned.cnodes() if isinstance(n.callee, Loop | OpenLoop)}
        return [self.runtime, self.suffix or "not saved", *loops]

    def planned(self):
        """A refused budget must name one that holds."""
        try:
            return anfopt.optimize(self.graph, **self.options).graph
        except BudgetError as error:
            self.options["max_memory"] = error.smallest
            return anfopt.optimize(self.graph, **self.options).graph

    def check_budget(self, planned, budget):
        if "max_shape" not in self.options:
            assert peak_memory(planned) <= budget
        elif self.runtime != "torch":  # which warns, where it plans a size over the budget
            for oracle in self.oracles:
                fixed = formats.fix_shapes(planned, sizes_of(oracle.graph))
                assert peak_memory(fixed, Target(runtime=self.runtime)) <= budget

    def record(self, stem):
        anfopt.save(self.graph, stem.with_suffix(".anf"))
        options = dict(self.options)
        if strategy := options.get("strategy"):
            options["strategy"] = yaml.safe_load(dump_strategy(strategy))
        stem.with_suffix(".yaml").write_text(yaml.safe_dump(options, sort_keys=False))
        sizes = [(sizes_of(oracle.graph), oracle.marks) for oracle in self.oracles]
        stem.with_suffix(".txt").write_text(f"{sizes} {self.suffix}\n{traceback.format_exc()}")


def suits_onnx_runtime(graph):
    dtypes = {getattr(node.abstract, "dtype", None) for node in graph.cnodes()}
    return not dtypes & {torch.float64, torch.bfloat16}


def sizes_of(graph):
    return {p.name: list(p.tensor.sizes) for p in graph.parameters}


def random_budget(b, graph):
    return {"max_memory": max(peak_memory(graph) // b.pick((1, 2, 4, 8, 16)), 1)}


def fixed_trials(b):
    if not (graph := drawn(b, list(LAYERS))):
        return []
    strategy, budget = {"strategy": random_strategy(b, graph)}, random_budget(b, graph)
    plans = (strategy | budget if b.chance(4) else strategy), ({} if b.chance(3) else dict(budget))
    oracles = [Oracle(graph, marks=b.integer(0, 1 << 30))]
    return [Trial(b, graph, oracles, options) for options in plans]


def dynamic_trials(b):
    """The drawn size is the largest. Of two smaller ones, those count that the graph takes."""
    if not (largest := drawn(b, SIZE_FREE)):
        return []
    shape = largest.parameters[0].tensor.sizes
    axes = {axis for axis, n in enumerate(shape) if axis != 1 and n > 1 and not b.chance(4)}
    try:
        graph = random_graphs.loosened(largest, axes or {2})
    except ShapeError:
        return []
    sized = [largest]
    for _ in range(2):
        sizes = [b.integer(1, n) if axis in axes else n for axis, n in enumerate(shape)]
        with contextlib.suppress(InputError):
            fixed = formats.fix_shapes(graph, dict.fromkeys(sizes_of(largest), sizes))
            sized += [fixed] if random_graphs.is_well_conditioned(fixed) else []
    marked = b.pick(sized)
    oracles = [Oracle(each, b.integer(0, 1 << 30) if each is marked else None) for each in sized]
    runtime = b.pick([r for r in SUFFIXES if r != "onnxruntime" or suits_onnx_runtime(graph)])
    options = {"runtime": runtime, "max_shape": sizes_of(largest)}
    if b.chance():
        options |= random_budget(b, largest)
    elif runtime != "torch" or b.chance():
        options["strategy"] = random_strategy(b, largest, ops=False, nodes=False)
    return [Trial(b, graph, oracles, options)]


@pytest.fixture
def frozen_heap():
    """Spares each full collection a walk over all of torch's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_heap")
def test_distinct_random_graphs_keep_their_answer(pytestconfig, tmp_path):
    option = pytestconfig.option
    folder = option.graphs_folder or tmp_path
    folder.mkdir(parents=True, exist_ok=True)
    ledger = folder / "seen.txt"
    ledger.touch()
    seen, counts, failed = set(ledger.read_text().split()), collections.Counter(), []
    for draw in itertools.count():
        if counts["fixed"] + counts["dynamic"] == option.graphs:
            break
        dice = random.Random(f"{option.graphs_seed}-{draw}")
        b = Builder(dice.randint, dice.choice((1, 1, random_graphs.WIDE)))
        kind = "dynamic" if b.chance(DYNAMIC_ONE_IN) else "fixed"
        trials = dynamic_trials(b) if kind == "dynamic" else fixed_trials(b)
        digest = trials and hashlib.sha256(to_text(trials[0].graph).encode()).hexdigest()[:16]
        if not trials or digest in seen:
            continue
        for index, trial in enumerate(trials):
            try:
                counts.update(trial.run(tmp_path))
            except Exception:
                failed.append(f"{digest}-{kind}-{index}")
                trial.record(folder / failed[-1])
        seen.add(digest)
        counts[kind] += 1
        with ledger.open("a") as file:
            print(digest, file=file)
    print(f"\n{dict(counts)}; {len(failed)} failed; {len(seen)} distinct graphs in {folder}")
    if failed:
        pytest.fail(f"see {folder} for {', '.join(failed)}", pytrace=False)
