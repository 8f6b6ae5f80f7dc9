"""Custom torch operators that a plugin declares."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch import Tensor, nn
from torch.export import Dim

import anfopt
from anfopt import Excerpt, declare_pointwise, declare_region, declare_window, formats
from anfopt.analysis.memory import peak_memory
from anfopt.check.compare import compare_outputs
from anfopt.cli import main
from anfopt.errors import DeclarationError
from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph, Parameter
from anfopt.ops import Foreign, Loop, Need, Pointwise
from anfopt.ops.custom import Custom
from anfopt.passes import ApplyDeclarations
from anfopt.pipeline.plugins import run_files
from anfopt.testing import assert_pass, assert_region_rule, graphs

from ..faults import assert_caught

PLUGIN = Path(__file__).with_name("custom_plugin.py")
KINDS = {"outside.snake", "outside.erode", "outside.down", "outside.ramped"}
X = torch.randn(2, 3, 121, 40, generator=torch.Generator().manual_seed(0))
BUDGET = 600_000
outside = torch.ops.outside


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(4, 1, 3, padding=1)
        self.alpha = nn.Parameter(torch.rand(8, 1, 1) + 0.5)
        self.filter = nn.Parameter(torch.randn(4, 8, 4, 4) / 8)

    def forward(self, x):
        y = outside.snake(self.first(x), self.alpha)
        y = outside.down(self.filter, outside.erode(y, 2), y)
        return self.last(outside.ramped(y))


@pytest.fixture(scope="module")
def net():
    run_files(PLUGIN)
    return Net().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def model(net, tmp_path_factory):
    """Of any height."""
    path = tmp_path_factory.mktemp("custom") / "model.pt2"
    anfopt.save(anfopt.from_torch(net, (X,), dynamic_shapes=({2: Dim.AUTO},)), path)
    return path


def assert_same(got, want):
    assert [str(c) for c in compare_outputs([got], [want]) if not c.ok] == []


def streamed(graph):
    """The custom operators that run only inside loops."""
    assert any(isinstance(node.callee, Loop) for node in graph.cnodes())
    inside = {n.type_name for n in graph.all_cnodes() if isinstance(n.callee, Custom)}
    return inside - {node.type_name for node in graph.cnodes()}


@pytest.mark.usefixtures("net")
def test_each_kind_of_declaration_holds_for_every_run_of_rows():
    x, alpha, weight = torch.randn(2, 2, 7, 6), torch.rand(2, 1, 6) + 0.5, torch.randn(3, 2, 4, 4)
    assert assert_region_rule(outside.snake, [x, alpha]) == set()
    assert assert_region_rule(outside.erode, [x, 2]) == {1}
    assert assert_region_rule(outside.down, [weight, x, x.flip(2)]) == {1}
    assert assert_region_rule("outside::ramped", [x]) == set()
    nested = [[(2, 1, 6), (3, 2, 5), (2, 1, 3)]]
    assert_region_rule(outside.erode, [x, 1], nested)
    assert_region_rule(outside.ramped, [x, 3], nested)


@pytest.mark.parametrize("suffix", [".pt2", ".anf"])
def test_they_stream_within_a_budget_and_are_saved(net, model, suffix, tmp_path):
    source = formats.fix_shapes(anfopt.load(model), {"x": X.shape})
    graph = anfopt.optimize(source, max_memory=BUDGET).graph
    assert streamed(graph) == KINDS and peak_memory(source) > 4 * BUDGET
    anfopt.save(graph, path := tmp_path / f"small{suffix}")
    assert_same(formats.source_runner(path)([X])[0], net(X))
    loaded = anfopt.load(path)
    assert streamed(loaded) == KINDS
    assert_same(anfopt.to_module(loaded)(X), net(X))


def test_their_work_counts_before_they_are_declared(model):
    source = formats.fix_shapes(anfopt.load(model), {"x": X.shape})
    report = anfopt.optimize(source, passes=["apply_declarations"]).report
    assert report.after.flops == report.before.flops


def test_windows_stream_in_a_file_of_any_size(net, model, tmp_path):
    strategy = {"version": 1, "regions": [{"tile": {"H": 4}}]}
    options = {"strategy": strategy, "max_shape": X.shape, "runtime": "plain"}
    graph = anfopt.optimize(anfopt.load(model), **options).graph
    assert streamed(graph) == KINDS - {"outside.ramped"}
    anfopt.save(graph, tmp_path / "any.pt2")
    stock = formats.source_runner(tmp_path / "any.pt2")
    for rows in (121, 44, 5):
        assert_same(stock([x := X[:, :, :rows].contiguous()])[0], net(x))


@pytest.mark.usefixtures("net")
def test_the_pass_is_right_and_a_fault_in_it_is_caught():
    x, y = (Parameter(name, AbstractTensor(torch.float32, (1, 2, 5, 4))) for name in "xy")
    alpha = CNode(Pointwise("exp"), [y])
    call, operands = Foreign.of("outside", "snake.default", [x, alpha], {}, x.abstract, AnfNode)
    drawn = graphs(plant=FuncGraph("main", [x, y], CNode(call, operands)), max_layers=1)
    assert_pass("apply_declarations", drawn, settings=settings(max_examples=10))
    fault = ApplyDeclarations._applied, "op, node.args,", "op, node.args[::-1],"
    assert_caught(fault, "apply_declarations", drawn)


def test_they_stream_in_a_compiled_module(net):
    assert_same(anfopt.compile(net, max_memory=BUDGET)(X), net(X))


def test_they_stream_from_file_to_file(net, model, tmp_path):
    np.save(source := tmp_path / "x.npy", X.numpy())
    anfopt.run(model, source, tmp_path / "y.npy", max_memory="4MiB", plugins=PLUGIN)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), net(X))


COMMANDS = [
    "show MODEL",
    "plan MODEL -o plan.yaml --shape x=2x3x9x40",
    "optimize MODEL -o out.anf --shape x=2x3x9x40",
    "verify MODEL MODEL --shape x=2x3x9x40",
    "bench MODEL --shape x=2x3x9x40",
    "run MODEL --input x.npy -o y.npy",
    "run MODEL --input x.npy -o y.npy --ranks 1",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_runs_the_plugin_first(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("plugin.py").write_text("raise ValueError('it ran')")
    assert main([*command.replace("MODEL", "none.pt2").split(), "--plugin", "plugin.py"]) == 2
    assert "plugin plugin.py failed to load: ValueError: it ran" in capsys.readouterr().err


def test_a_model_loads_once_its_plugin_has_run(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    anfopt.save(anfopt.load(model), "model.anf")
    for source, copy in (Path("model.anf"), Path("model.anf")), (PLUGIN, Path("beside.py")):
        copy.write_text(source.read_text().replace("outside", "elsewhere"))
    Path("plugin.py").write_text("import beside")
    assert main(["show", "model.anf"]) == 2
    assert "with --plugin" in capsys.readouterr().err
    assert anfopt.load("model.anf", plugins="plugin.py").cnodes()[1].type_name == "elsewhere.snake"


def defined(function):
    """An operator of one tensor, and a graph that calls it."""

    def kernel(x: Tensor) -> Tensor:
        return function(x)

    operator = torch.library.custom_op("outside::suspect", kernel, mutates_args=())
    operator.register_fake(lambda x: x.new_empty(function(torch.ones(x.shape)).shape))
    x = Parameter("x", AbstractTensor(torch.float32, (2, 2, 48, 10)))
    result = AbstractTensor.of(function(torch.ones(x.tensor.sizes)))
    call, _ = Foreign.of("outside", "suspect.default", [x], {}, result, Parameter)
    return operator, FuncGraph("main", [x], CNode(call, [x], name="suspect"))


def box(x, size=3, mode="constant", **options):
    return F.avg_pool2d(F.pad(x, [size // 2] * 4, mode), size, 1, **options)


def window(**options):
    return lambda operator: declare_window(operator, (3, 3), **options)


def shifted(operator):
    declare_region(operator)(lambda call, axis, lo, hi: Excerpt({"x": Need(axis, 0, hi - lo)}, lo))


WRONG = {
    "a window as pointwise": (box, declare_pointwise),
    "mixed channels as pointwise": (lambda x: x.softmax(1), declare_pointwise),
    "a statistic": (lambda x: x / x.abs().max(), declare_pointwise),
    "a term for each place": (lambda x: x + torch.arange(x.shape[2])[:, None], declare_pointwise),
    "a random term": (lambda x: x + torch.rand_like(x), declare_pointwise),
    "too small a kernel": (lambda x: box(x, 5), window()),
    "a far tap": (lambda x: box(x) + F.pad(x, [0, 0, 40, 0])[:, :, :-40], window()),
    "circular padding": (lambda x: box(x, mode="circular"), window()),
    "padding on the wrong side": (box, window(padding=[(2, 0), (1, 1)])),
    "a stride left out": (lambda x: box(x)[:, :, ::2].contiguous(), window()),
    "mixed samples": (lambda x: box(x) - x.mean(0), window()),
    "a rule with the wrong rows": (torch.sin, shifted),
}


@pytest.mark.parametrize(("function", "declare"), WRONG.values(), ids=WRONG)
def test_a_wrong_declaration_fails_its_test_and_stops_the_planning(function, declare):
    operator, graph = defined(function)
    declare(operator)
    with pytest.raises(AssertionError):
        assert_region_rule(operator, [torch.randn(2, 2, 48, 10)])
    with pytest.raises(DeclarationError, match=r"outside\.suspect does not hold at 'suspect'"):
        anfopt.optimize(graph)


def test_a_wrong_declaration_stops_a_compiled_module():
    operator, _ = defined(lambda x: x.cumsum(2))
    declare_pointwise(operator)
    module = nn.Conv2d(3, 2, 1).eval().requires_grad_(False)
    module.forward = lambda x: operator(nn.Conv2d.forward(module, x))
    with pytest.raises(DeclarationError, match="differ from those of the whole"):
        anfopt.compile(module)(X)


def test_one_with_a_derivative_trains_in_strips():
    operator, _ = defined(lambda x: 2 * x)
    operator.register_autograd(lambda context, gradient: 2 * gradient)
    declare_pointwise(operator)
    module = nn.Conv2d(3, 16, 1)
    module.forward = lambda x: operator(nn.Conv2d.forward(module, x)).sum(1)
    (want,) = torch.autograd.grad(module(X).square().sum(), module.weight)
    anfopt.compile(module, max_memory=2 * BUDGET)(X).square().sum().backward()
    assert_same(module.weight.grad, want)


def test_an_operator_that_keeps_its_result_is_refused():
    buffers = {}
    operator, graph = defined(lambda x: buffers.setdefault(x.shape, x.clone()).copy_(x))
    declare_pointwise(operator)
    with pytest.raises(DeclarationError, match="a buffer that it keeps"):
        anfopt.optimize(graph)


def test_a_declaration_that_cannot_be_tried_is_not_used():
    operator, graph = defined(lambda x: x.view(2, 2, 48, 10).sin())
    declare_pointwise(operator)
    result = anfopt.optimize(graph)
    assert isinstance(result.graph.output.callee, Foreign)
    assert "cannot be tried on noise" in result.report.refusals[0].detail


def test_what_an_operator_allocates_counts():
    operator, graph = defined(lambda x: x[..., None].repeat(1, 1, 1, 1, 100).sum(-1))
    declare_pointwise(operator)
    cleaned = anfopt.optimize(graph, passes="cleanup").graph
    assert peak_memory(cleaned) > 100 * graph.output.tensor.nbytes > peak_memory(graph)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: declare_pointwise("outside::none"), "define the operator first"),
        (lambda: declare_pointwise(torch.ops.aten.sort.default), "one new tensor"),
        (lambda: declare_window(outside.erode, 3), r"spans, as in \(3, 3\)"),
        (lambda: declare_window(outside.erode, (3, 3), stride=(1,)), "does not suit the kernel"),
        (lambda: declare_window(outside.erode, (3,), padding=3), "below the kernel"),
    ],
)
@pytest.mark.usefixtures("net")
def test_a_malformed_declaration_is_refused(declare, message):
    with pytest.raises(DeclarationError, match=message):
        declare()
