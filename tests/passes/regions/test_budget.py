import re
from unittest import mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.analysis.memory import peak_memory, peaks, total_flops
from anfopt.analysis.storage import Storage
from anfopt.check.compare import relative_error
from anfopt.errors import BudgetError, InputError, StrategyError
from anfopt.ir import CNode, FuncGraph, Parameter, TupleGetItem, to_text
from anfopt.ops import Conv, Loop
from anfopt.passes.regions import budget as fitting
from anfopt.passes.regions.estimate import SweepEstimate
from anfopt.runtime.cpu import pages
from anfopt.signature.model import example_inputs
from anfopt.target import Target
from anfopt.testing import assert_equivalent, graphs


class Block(nn.Module):
    """A residual block with GroupNorm and squeeze-excite."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, width), nn.Conv2d(width, width, 3, padding=1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1), nn.Sigmoid())

    def forward(self, x):
        y = self.conv(self.norm(x).relu())
        return x + y * self.gate(y)


def network(height=192, width=128):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), Block(16), Block(16), nn.Conv2d(16, 1, 1)
    )
    return anfopt.from_torch(module.eval(), (torch.empty(1, 3, height, width),))


def loops(graph):
    return [node for node in graph.cnodes() if isinstance(node.callee, Loop)]


def on_heap(size, dtype):
    return torch.empty(size // dtype.itemsize, dtype=dtype)


def allocated_peak(graph):
    """The most bytes that torch's allocator holds during a call on the tuned runtime, with the
    memory of its loops taken from there too."""
    module, inputs = anfopt.to_module(graph), example_inputs(graph)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        mock.patch.object(pages.Pool, "lease", lambda _, size, dtype: on_heap(size, dtype)),
        torch.profiler.profile(activities=activities, profile_memory=True) as profile,
    ):
        module.run_flat(inputs)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize("share", [2, 4, 10, 20])
@pytest.mark.parametrize("kernels", ["auto", "library"])
def test_a_budget_holds_with_the_same_answer(share, kernels, monkeypatch):
    """The prediction is that of torch's kernels, which any run may fall back on."""
    monkeypatch.setenv("ANFOPT_KERNELS", kernels)
    graph = network()
    budget = peak_memory(graph) // share
    result = anfopt.optimize(graph, max_memory=budget).graph
    least = peak_memory(result) / 2.5 if kernels == "library" else 0
    assert least < allocated_peak(result) <= peak_memory(result) <= budget
    module = anfopt.to_module(result)
    assert_equivalent(graph, lambda *inputs: module.run_flat(inputs))
    assert to_text(anfopt.optimize(result, max_memory=budget).graph) == to_text(result)


def test_work_is_recomputed_only_when_memory_is_short():
    graph = network(1024, 1024)
    roomy, tight = (anfopt.optimize(graph, max_memory=m).graph for m in ("200MiB", "24MiB"))
    assert total_flops(roomy) < 1.05 * total_flops(graph)
    assert total_flops(tight) > 1.5 * total_flops(graph)


def test_the_smallest_budget_that_is_named_can_be_met():
    graph = network()
    with pytest.raises(BudgetError, match="The smallest budget found is") as raised:
        anfopt.optimize(graph, max_memory=1000)
    named = re.search(r"found is (\w+), set by .*'", str(raised.value))[1]
    assert peak_memory(anfopt.optimize(graph, max_memory=named).graph) < peak_memory(graph) / 10


def test_a_hopeless_budget_cuts_the_search_short_and_names_one_that_is_met(monkeypatch):
    monkeypatch.setattr(fitting, "LARGE", 0)
    monkeypatch.setattr(fitting, "SLOW", 1)
    graph = network(1024, 1024)
    with pytest.raises(BudgetError, match="recompute still more were not tried") as raised:
        anfopt.optimize(graph, max_memory=1000)
    smallest = raised.value.smallest
    assert peak_memory(anfopt.optimize(graph, max_memory=smallest).graph) <= smallest


def test_what_an_earlier_run_streamed_is_not_silently_kept():
    graph = anfopt.optimize(network(), strategy={"regions": [{"tile": {"H": 96}}]}).graph
    again = anfopt.optimize(graph, strategy={"regions": [{"tile": {"W": 8}}]})
    assert any("an earlier run has streamed" in d.detail for d in again.report.decisions)
    with pytest.raises(BudgetError, match="start from the source model"):
        anfopt.optimize(graph, max_memory=peak_memory(graph) // 2)


@pytest.mark.parametrize(
    "plan",
    [
        {"max_memory": "1MiB"},
        {"strategy": {"regions": [{"from": "1.conv", "to": "3", "tile": {"H": 8}}]}},
        {"strategy": {"regions": [{"from": "call", "to": "call", "tile": {"H": 8}}]}},
    ],
)
def test_a_called_graph_is_streamed(plan):
    inner = network()
    x = Parameter("x", inner.parameters[0].abstract)
    graph = FuncGraph("outer", [x], CNode(TupleGetItem(0), [CNode(inner, [x], name="call")]))
    result = anfopt.optimize(graph, **plan).graph
    assert loops(result)
    assert_equivalent(graph, result)


def test_devices_that_place_nothing_are_reported():
    (refusal,) = anfopt.optimize(network(), strategy={"devices": ["cuda:0"]}).report.refusals
    assert "--device places the whole model" in refusal.detail


def test_the_contiguous_copy_of_a_whole_output_is_counted():
    graph = anfopt.from_torch(nn.Conv2d(2, 32, 1), (torch.empty(1, 2, 512, 512),))
    assert allocated_peak(graph) <= peak_memory(graph)


def test_an_operator_that_cannot_be_split_is_named():
    class Stubborn(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).cumsum(2).amax(1)

    graph = anfopt.from_torch(Stubborn(1, 32, 1), (torch.empty(1, 1, 256, 256),))
    with pytest.raises(BudgetError, match=r"set by aten\.cumsum") as raised:
        anfopt.optimize(graph, max_memory="4MiB")
    assert raised.value.smallest >= 2 * 32 * 256 * 256 * 4


def test_a_budget_needs_fixed_shapes():
    dynamic = ({2: torch.export.Dim("h")},)
    graph = anfopt.from_torch(nn.Conv2d(1, 1, 1), (torch.empty(1, 1, 8, 8),), None, dynamic)
    with pytest.raises(InputError, match=r"--shape input=1x1x\?x8"):
        anfopt.optimize(graph, max_memory="1MiB")


def test_a_row_that_is_too_big_is_cut_along_its_width():
    module = nn.Sequential(nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 1, 3))
    graph = anfopt.from_torch(module, (torch.empty(1, 1, 12, 4096),))
    row = 64 * 4096 * 4
    result = anfopt.optimize(graph, max_memory=row).graph
    assert allocated_peak(result) <= row
    assert_equivalent(graph, result)


def test_three_upsamplings_fit_eight_megabytes():
    layers = [m for _ in range(3) for m in (nn.Upsample(scale_factor=2), nn.Conv3d(8, 8, 3, 1, 1))]
    graph = anfopt.from_torch(nn.Sequential(*layers), (torch.empty(1, 8, 4, 16, 16),))
    with pytest.raises(BudgetError) as raised:  # the output alone is 16 MiB
        anfopt.optimize(graph, max_memory="8MB")
    assert 16 << 20 < raised.value.smallest < 20 << 20
    assert_equivalent(graph, anfopt.optimize(graph, max_memory=raised.value.smallest).graph)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_no_intermediate_exceeds_the_element_limit():
    module = nn.Sequential(
        nn.Conv2d(4, 16, 3, padding=1), nn.Upsample(scale_factor=2), nn.Conv2d(16, 3, 3, padding=1)
    )
    x = torch.randn(1, 4, 32, 32)
    graph = anfopt.from_torch(module, (x,))
    tuned = anfopt.to_module(
        anfopt.optimize(graph, passes="split_regions:max_elements=32768").graph
    )
    with Largest() as seen:
        y = tuned(x)
    assert seen.elements <= 2**15
    assert relative_error(y, module(x).detach()) < 1e-5


def test_the_default_limit_is_torchs_own_even_on_a_gpu():
    graph = network(16384, 16384)
    result = anfopt.optimize(graph, device="cuda").graph
    nodes = [node for each in result.graphs() for node in each.cnodes()]
    assert max(getattr(node.abstract, "numel", 0) for node in nodes) < 2**31


def test_a_gpu_parks_on_the_host_what_it_has_no_room_for():
    graph = network(2048, 2048)
    strategy = {"regions": [{"tile": {"H": 16}, "barriers": "host"}]}
    for result in (
        anfopt.optimize(graph, device="cuda", strategy=strategy).graph,
        anfopt.optimize(graph, device="cuda", max_memory="12MiB").graph,
    ):
        assert any(node.callee.host for node in loops(result))
        assert peaks(result, Target("cuda:0"))["cuda:0"].size < 64 << 20


def test_a_kept_tensor_is_overwritten_as_it_is_consumed():
    layers = [m for _ in range(3) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8))]
    module = nn.Sequential(*layers, nn.Conv2d(8, 1, 1))
    graph = anfopt.from_torch(module, (torch.empty(1, 8, 512, 64),))
    strategy = {"regions": [{"tile": {"H": 4}, "barriers": "keep"}]}
    result = anfopt.optimize(graph, strategy=strategy).graph
    assert [bool(Storage(result).recycled(node)) for node in loops(result)] == [0, 1, 1, 0]
    assert allocated_peak(result) < 1.25 * graph.parameters[0].abstract.nbytes
    tuned = anfopt.to_module(result)
    assert_equivalent(graph, lambda *inputs: tuned.run_flat(inputs))


def test_a_strategys_entries_stand_beside_a_budget():
    graph = network()
    strategy = {"nodes": {"1.conv": "none"}, "regions": [{"from": "3", "axis": "W", "parts": 2}]}
    result = anfopt.optimize(graph, strategy=strategy, max_memory=peak_memory(graph) - 1).graph
    assert "1.conv" in [node.name for node in result.cnodes() if isinstance(node.callee, Conv)]
    assert (loops(result)[-1].origins, loops(result)[-1].callee.axes) == (("3",), (3,))
    assert len(loops(result)) > 1
    assert_equivalent(graph, result)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"keep": ["1.cnv"]}, "no node matches '1.cnv'; did you mean '1.conv'"),
        ({"barriers": "keep", "sweeps": {"1.nrom": {"H": 4}}}, "no sweep ends at '1.nrom'"),
        ({"sweeps": {"3": {"D": 4}}}, "'3' cannot be cut along D"),
    ],
)
def test_a_plan_that_does_not_suit_the_model_is_an_error(entry, message):
    with pytest.raises(StrategyError, match=message):
        anfopt.optimize(network(), strategy={"regions": [entry]})


@given(graphs(tall=True, min_layers=3), st.floats(0.1, 0.9))
def test_any_graph_fits_or_names_a_budget_that_does(graph, share):
    budget = int(peak_memory(graph) * share)
    assume(budget)
    try:
        result = anfopt.optimize(graph, max_memory=budget).graph
    except BudgetError as error:
        assert error.smallest > budget
        budget = error.smallest
        result = anfopt.optimize(graph, max_memory=budget).graph
    assert peak_memory(result) <= budget
    module = anfopt.to_module(result)
    assert_equivalent(graph, lambda *inputs: module.run_flat(inputs))


class ShiftedWindows(nn.Module):
    """Masked attention within windows of 8 x 8, between two rolls."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 1, 1)
        self.register_buffer("zones", torch.randint(3, (16 * 16, 64)).float())

    def forward(self, x):
        x = self.stem(x).permute(0, 2, 3, 1).roll((-4, -4), (1, 2))
        x = x.reshape(1, 16, 8, 16, 8, 4).transpose(2, 3).reshape(-1, 64, 4)
        mask = (self.zones[:, None] - self.zones[:, :, None]).abs() * -9
        x = (x @ x.mT + mask).softmax(-1) @ x
        x = x.reshape(1, 16, 16, 8, 8, 4).transpose(2, 3).reshape(1, 128, 128, 4)
        return self.head(x.roll((4, 4), (1, 2)).permute(0, 3, 1, 2))


def test_what_lies_between_two_rolls_is_streamed():
    torch.manual_seed(0)
    module, x = ShiftedWindows().eval(), torch.randn(1, 3, 128, 128)
    scores = 16 * 16 * 64 * 64 * 4
    result = anfopt.optimize(anfopt.from_torch(module, (x,)), max_memory=scores * 3 // 4).graph
    assert allocated_peak(result) < scores * 3 // 4
    assert relative_error(anfopt.to_module(result)(x), module(x).detach()) < 1e-4


class UnfoldedAttention(nn.Module):
    """Attention among patches, after reshapes that mix the rows with the channels."""

    def __init__(self):
        super().__init__()
        self.stem, self.query = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(4, 4)

    def forward(self, x):
        x = self.stem(x).reshape(4 * 32, 2, 32, 2).transpose(1, 2).reshape(1, 4, 1024, 4)
        x = x.transpose(1, 3).reshape(4, 1024, 4)
        return x + (self.query(x) @ x.mT).softmax(-1) @ x


def test_attention_that_no_spatial_axis_reaches_is_cut_by_query():
    torch.manual_seed(0)
    module, x = UnfoldedAttention().eval(), torch.randn(1, 3, 64, 64)
    budget = 4 * 1024 * 1024 * 4 // 8
    result = anfopt.optimize(anfopt.from_torch(module, (x,)), max_memory=budget).graph
    assert allocated_peak(result) < budget
    assert relative_error(anfopt.to_module(result)(x), module(x).detach()) < 1e-4


def test_repeated_blocks_that_exceed_their_estimate_are_mended_together(monkeypatch):
    def block():
        return nn.Conv2d(4, 64, 1), nn.Softmax(1), nn.Conv2d(64, 4, 1), nn.GroupNorm(1, 4)

    module = nn.Sequential(*(layer for _ in range(fitting.MENDINGS + 2) for layer in block()))
    graph = anfopt.from_torch(module.eval(), (torch.randn(1, 4, 128, 64),))
    memory, search = SweepEstimate._memory, fitting.Fitter._search
    monkeypatch.setattr(SweepEstimate, "_memory", lambda *args: memory(*args) // 4)
    with mock.patch.object(fitting.Fitter, "_search", autospec=True, side_effect=search) as spy:
        assert peak_memory(anfopt.optimize(graph, max_memory="2MiB").graph) <= 2 << 20
    assert spy.call_count == 1
