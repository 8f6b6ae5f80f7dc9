"""One dynamic graph on the tuned runtime, at every size."""

import contextlib
import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, event, given, note, settings
from hypothesis import strategies as st
from torch import nn

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.check.compare import relative_error
from anfopt.errors import BudgetError, InputError, ModelError, ShapeError, StrategyError
from anfopt.formats import fix_shapes
from anfopt.ir import AbstractTensor, FuncGraph, FuncGraphManager, Parameter, to_text, weight_of
from anfopt.ir.variables import Variables, settled
from anfopt.ops import evaluate
from anfopt.ops.loop import holds_loop
from anfopt.passes.regions.planner import Planner
from anfopt.pipeline.modules import tuned_module
from anfopt.pipeline.orders import Orders
from anfopt.pipeline.sized import BudgetWarning, Sized
from anfopt.runtime.weights import Store
from anfopt.target import CPU
from anfopt.testing import graphs

MIB = 1 << 20
LARGEST = (1, 3, 600, 256)


class Net(nn.Module):
    """A norm, an upsampling that joins its convolution, and a resize to a skip's size."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.down = nn.Sequential(nn.Conv2d(16, 16, 3, 4, 1), nn.GroupNorm(2, 16), nn.SiLU())
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3, padding=1))
        self.head = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x):
        skip = self.stem(x)
        low = self.up(self.down(skip))
        return self.head(skip + F.interpolate(low, skip.shape[2:], mode="bilinear"))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def graph(net):
    free = (dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),)
    return anfopt.from_torch(net, (torch.randn(1, 3, 40, 36),), None, free)


@pytest.fixture(scope="module")
def result(graph):
    return anfopt.optimize(graph, max_shape=LARGEST, max_memory="6MiB")


@pytest.fixture
def searches(monkeypatch):
    calls, search = [], Planner.search
    monkeypatch.setattr(Planner, "search", lambda *args: calls.append(1) or search(*args))
    return calls


def image(rows, columns):
    torch.manual_seed(rows)
    return torch.randn(1, 3, rows, columns) + torch.linspace(-1, 1, rows)[:, None]


def at(rows, columns):
    return {"x": (1, 3, rows, columns)}


def assert_same(module, net, *sizes):
    for size in sizes:
        got, want = module(image(*size)), net(image(*size))
        assert got.shape == want.shape and relative_error(got, want) < 1e-4


def test_a_module_takes_the_sizes_of_its_source_and_no_others(graph, net):
    module = anfopt.to_module(graph)
    assert_same(module, net, (9, 7), (40, 36), (133, 61))
    assert_same(copy.deepcopy(module), net, (9, 7), (10, 7))
    assert relative_error(module.run_flat([image(8, 8)])[0], net(image(8, 8))) < 1e-4
    for wrong in (torch.zeros(2, 3, 8, 8), torch.zeros(1, 3, 8), torch.zeros(1, 3, 2, 8)):
        with pytest.raises(InputError):
            module(wrong)


def test_without_orders_a_large_input_is_planned_for_speed(graph):
    sized = Sized(graph)
    assert not holds_loop(sized.planned(at(16, 16)))
    planned, fixed = sized.planned(at(4000, 3000)), fix_shapes(graph, at(4000, 3000))
    assert to_text(planned) == to_text(Sized(graph).planned(at(4000, 3000)))
    assert peak_memory(planned, CPU) < peak_memory(fixed, CPU) / 2


def test_an_empty_batch_and_a_tracer_get_the_dynamic_graph():
    layer, free = nn.Conv2d(2, 3, 3).requires_grad_(False), ({0: torch.export.Dim("n")},)
    module = anfopt.to_module(anfopt.from_torch(layer, (torch.randn(2, 2, 5, 5),), None, free))
    assert module(torch.zeros(0, 2, 5, 5)).shape == (0, 3, 3, 3)
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x: module.run_flat([x])[0], torch.randn(2, 2, 5, 5))
    x = torch.randn(4, 2, 5, 5)
    assert relative_error(traced(x), layer(x)) < 1e-4


def test_a_new_size_neither_searches_nor_derives_nor_packs(graph, searches):
    sized, store = Sized(graph, max_memory="6MiB"), Store()
    first = sized.planned(at(600, 256))
    module = tuned_module(first, store=store)
    searched, packed = len(searches), set(store)
    for size in ((560, 256), (520, 240)):
        planned = sized.planned(at(*size))
        assert peak_memory(planned, CPU) <= 6 * MIB
        assert planned.weights().keys() == first.weights().keys()
        other = tuned_module(planned, store=store)
        assert set(store) == packed
    assert len(searches) == searched > 0 and module is not other


def test_variables_outlive_the_plans_for_every_size(graph, net):
    family, manager = Variables(), FuncGraphManager(graph.clone())
    for node in [node for node in manager.node_users if weight_of(node)]:
        manager.replace(node, Parameter.weight(node.name, family.add(weight_of(node).load())))
    sized = Sized(manager.root, max_memory="6MiB")
    first, conditions = sized.planned(at(600, 256)), len(family.conditions)
    second = sized.planned(at(333, 250))
    assert second.weights().keys() == first.weights().keys()
    assert len(family.conditions) == conditions
    assert_same(anfopt.to_module(settled(second)), net, (333, 250))


def test_a_plan_that_recomputes_is_not_forced_on_a_smaller_input(graph):
    sized = Sized(graph, max_memory="6MiB")
    sized.planned(at(1200, 256))
    alone = Sized(graph, max_memory="6MiB").planned(at(100, 256))
    flops = [anfopt.api.summarize(each).flops for each in (sized.planned(at(100, 256)), alone)]
    assert flops[0] <= flops[1]


def test_few_sizes_are_kept_and_threads_share_each(graph):
    sized, found = Sized(graph, max_sizes=2), []
    threads = [
        threading.Thread(target=lambda: found.append(sized.planned(at(30, 30)))) for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(found) == 4 and len(set(found)) == 1
    second = sized.planned(at(31, 30))
    assert sized.planned(at(30, 30)) is found[0]
    sized.planned(at(32, 30))
    assert sized.planned(at(30, 30)) is found[0] and sized.planned(at(31, 30)) is not second


@pytest.mark.parametrize("suffix", [".pt2", ".anf"])
def test_a_saved_file_stays_dynamic_and_holds_its_budget(result, net, tmp_path, suffix):
    assert result.report.after.memory_tuned <= 6 * MIB < result.report.before.memory_tuned
    assert result.report.after.memory_plain > result.report.before.memory_plain / 2  # whole there
    anfopt.save(result.graph, path := tmp_path / f"m{suffix}")
    if suffix == ".pt2":
        assert_same(torch.export.load(path).module(), net, (9, 7), (77, 130))
    loaded = anfopt.load(path)
    sized = Sized(loaded)
    for size in ((600, 256), (599, 255), (301, 256), (600, 9), (5, 5), (700, 256)):
        assert peak_memory(sized.planned(at(*size)), CPU) <= 6 * MIB
    module = anfopt.to_module(loaded)
    assert_same(module, net, (5, 6), (597, 255))
    assert any(each.label == "Loop" for each in module.program.instructions)
    fixed = anfopt.to_module(fix_shapes(loaded, at(400, 256)))
    assert_same(fixed, net, (400, 256))
    assert any(each.label == "Loop" for each in fixed.program.instructions)


def test_the_maximums_own_tiles_are_the_last_resort(result, monkeypatch):
    fitter = "anfopt.passes.regions.budget.Fitter"
    monkeypatch.setattr(f"{fitter}._aimed_at_the_budget", lambda *_: None)
    monkeypatch.setattr(f"{fitter}._first_that_fits", None)
    for size in ((600, 256), (450, 200), (6, 256)):
        assert peak_memory(Sized(result.graph).planned(at(*size)), CPU) <= 6 * MIB


def test_beyond_any_plan_a_file_warns_and_a_plain_budget_raises(graph, net):
    recorded = anfopt.optimize(graph, max_shape=(1, 3, 16, 16), max_memory="1MiB").graph
    with pytest.warns(BudgetWarning, match="x=1x3x1100x256.*up to x=1x3x16x16"):
        assert_same(anfopt.to_module(recorded), net, (1100, 256))
    with pytest.raises(BudgetError):
        Sized(graph, max_memory="1MiB").planned(at(1100, 256))


def test_the_budget_that_the_error_names_is_enough(graph):
    with pytest.raises(BudgetError, match=r"at x=1x3x\d+x\d+, no plan fits") as raised:
        anfopt.optimize(graph, max_shape=(1, 3, 200, 64), max_memory="8KiB")
    assert raised.value.report.before.memory_tuned > raised.value.smallest
    anfopt.optimize(graph, max_shape=(1, 3, 200, 64), max_memory=raised.value.smallest)


@pytest.mark.parametrize(
    ("layers", "largest", "thin"),
    [
        ([nn.Softmax(1), nn.Sigmoid(), nn.Softmax(1), nn.Conv1d(16, 1, 3, 3)], (1, 16, 12), 5),
        ([nn.Conv3d(1, 16, 1), nn.Tanh(), nn.Conv3d(16, 1, *[(1, 3, 1)] * 2)], (1, 1, 8, 12, 2), 5),
    ],
)
def test_the_budget_holds_where_a_stride_leaves_one_row(layers, largest, thin):
    axis = max(2, len(largest) - 2)
    module, free = nn.Sequential(*layers).eval(), ({axis: torch.export.Dim.DYNAMIC},)
    graph = anfopt.from_torch(module, (torch.randn(largest),), dynamic_shapes=free)
    graph.attrs.pop("signature")  # torch rules out the sizes that leave one row
    with pytest.raises(BudgetError) as raised:
        anfopt.optimize(graph, max_shape=largest, max_memory=1)
    recorded = anfopt.optimize(graph, max_shape=largest, max_memory=raised.value.smallest).graph
    x = torch.randn(*largest[:axis], thin, *largest[axis + 1 :])
    planned = Sized(recorded).planned({"input": x.shape})
    assert peak_memory(planned, CPU) <= raised.value.smallest
    torch.testing.assert_close(anfopt.to_module(planned).run_flat([x]), [module(x)])


def test_optimizing_again_replaces_the_record(result):
    again = anfopt.optimize(result.graph, max_shape="1x3x300x256", max_memory="9MiB").graph
    assert (Orders.of(again).max_memory, Orders.of(again).max_shape) == (9 * MIB, at(300, 256))
    for options in ({}, {"shape": at(30, 30)}):
        assert Orders.of(anfopt.optimize(result.graph, **options).graph) == Orders()
    assert Orders.of(result.graph).max_memory == 6 * MIB


@pytest.mark.parametrize("max_shape", [None, LARGEST])
@pytest.mark.parametrize(
    "entries",
    [
        {"nodes": {"head": {"axis": "H", "parts": 50}}},
        {"regions": [{"from": "stem.0", "to": "stem.2", "axis": "H", "parts": 50}]},
    ],
)
def test_a_strategy_applies_at_every_size_that_has_room_for_it(graph, net, entries, max_shape):
    result = anfopt.optimize(graph, strategy={"version": 1, **entries}, max_shape=max_shape)
    assert {"split", "streamed"} & {decision.outcome for decision in result.report.decisions}
    sized = Sized(result.graph)
    for rows, is_split in ((100, True), (9, False)):
        assert any(n.is_split for n in sized.planned(at(rows, 8)).all_cnodes()) == is_split
    assert_same(anfopt.to_module(result.graph), net, (9, 8), (100, 8))


@pytest.mark.parametrize("max_shape", [None, LARGEST])
@pytest.mark.parametrize(
    ("nodes", "message"),
    [({"haed": "none"}, "head"), ({"head": {"axis": "D", "parts": 2}}, "axis D")],
)
def test_a_strategys_errors_show_when_optimizing(graph, nodes, message, max_shape):
    with pytest.raises(StrategyError, match=message):
        anfopt.optimize(graph, strategy={"version": 1, "nodes": nodes}, max_shape=max_shape)


def test_a_plan_for_the_maximum_is_a_strategy_for_every_size(graph, net):
    strategy = anfopt.plan(graph, max_shape=LARGEST, max_memory="6MiB")
    result = anfopt.optimize(graph, strategy=strategy, max_shape=LARGEST)
    assert result.report.after.memory_tuned <= 6 * MIB
    assert_same(anfopt.to_module(result.graph), net, (5, 5), (203, 40))


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 2},
        {"max_memory": "all"},
        {"max_shape": [1]},
        {"strategy": "strategy.yaml"},
        {"passes": ["fuse_kernels"]},
        {"plan": {"version": 1, "regions": 3}},
        {"other": 1},
    ],
)
def test_a_damaged_record_is_refused(result, damage):
    graph = result.graph.clone()
    graph.attrs["orders"] = graph.attrs["orders"] | damage
    with pytest.raises(ModelError, match="cannot be read"):
        anfopt.to_module(graph)


@st.composite
def dynamic_graphs(draw):
    """A random graph with symbols for some axes of its inputs, and the largest sizes of those."""
    fixed = draw(graphs(dtypes=[torch.float64], tall=False, min_layers=2))
    sizes = fixed.parameters[0].tensor.sizes
    free = [axis for axis in (0, *range(2, len(sizes))) if axis == 2 or draw(st.booleans())]
    growth = (3000, 120, 24)[len(sizes) - 3]
    largest, dims = list(sizes), list(sizes)
    for axis in free:
        largest[axis] += draw(st.integers(growth // 2, growth)) if axis else 1
        dims[axis] = f"s{axis}"
    abstract = AbstractTensor(torch.float64, tuple(dims))
    new = {p: Parameter(p.name, abstract) for p in fixed.parameters}
    with contextlib.suppress(ShapeError):
        for node in fixed.cnodes():
            new[node] = node.like(node.callee, [new.get(arg, arg) for arg in node.args])
    assume(fixed.output in new)
    graph = FuncGraph("main", [new[p] for p in fixed.parameters], new[fixed.output])
    assume(source_at(graph, largest))
    return graph, tuple(largest), free


def source_at(graph, sizes):
    """Inputs of these sizes and the source's outputs, if it takes them and they are small."""
    try:
        fixed = fix_shapes(graph, {p.name: sizes for p in graph.parameters})
    except InputError:
        return None
    if peak_memory(fixed, CPU) > 64 * MIB:
        return None
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(sizes, generator=generator).double() for _ in graph.parameters]
    return inputs, evaluate(graph, inputs)


@settings(max_examples=settings().max_examples // 3)
@given(dynamic_graphs(), st.sampled_from([1, 1.5]), st.randoms(use_true_random=False))
def test_a_graph_planned_once_is_right_and_within_its_budget_at_every_size(case, slack, random):
    graph, largest, free = case
    note(f"{to_text(graph)}\nup to {largest}")
    max_shape, budget = {p.name: largest for p in graph.parameters}, 1
    try:
        anfopt.optimize(graph, max_shape=max_shape, max_memory=budget)
    except BudgetError as error:
        budget = int(error.smallest * slack)
    recorded = anfopt.optimize(graph, max_shape=max_shape, max_memory=budget).graph
    sized, module = Sized(recorded), anfopt.to_module(recorded)
    event(f"streamed: {holds_loop(sized.planned(max_shape))}")
    extents = [lambda n: n, lambda n: min(n, 2), lambda n: random.randint(1, min(n, 6))]
    extents += [lambda n: min(n, n // 12 * 12 + 1), lambda n: random.randint(1, n)]
    extents += [lambda n: random.choice((n, n - 1, random.randint(1, n)))] * 2
    random.shuffle(extents)
    for extent in extents:
        sizes = [extent(n) if axis in free else n for axis, n in enumerate(largest)]
        if found := source_at(graph, sizes):
            note(f"at {sizes} in {budget}")
            assert peak_memory(sized.planned(dict.fromkeys(max_shape, sizes)), CPU) <= budget
            for got, want in zip(module.run_flat(found[0]), found[1], strict=True):
                assert got.shape == want.shape
                assert not want.numel() or (got - want).abs().max() <= 1e-10 * max(
                    want.abs().max(), 0.05
                )
