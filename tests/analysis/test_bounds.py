"""Sizes that depend on the data: a budget covers their worst case, or is refused."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import anfopt
from anfopt.analysis.bounds import worst_case
from anfopt.cli import main
from anfopt.errors import BudgetError
from anfopt.formats import largest_result

onnx = pytest.importorskip("onnx")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def from_torch(function):
    return anfopt.from_torch(Function(function), (torch.ones(1, 4, 8, 16),))


def onnx_file(folder, body, output="float[a, b]", inputs="float[8, 16] x"):
    text = f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => ({output} y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), folder / "m.onnx")
    return folder / "m.onnx"


def largest_output(graph):
    (output,) = worst_case(graph, largest_result).output.abstract.items
    return output.sizes


def limited(x, most):
    count = x.sum().long().item()
    torch._check(count >= 0)
    if most:
        torch._check(count <= most)
    return torch.ones(count) * x.mean()


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.nonzero(), (512, 4)),
        (lambda x: x.masked_select(x > 0).exp(), (512,)),
        (lambda x: x.unique(), (512,)),
        (lambda x: x[0].flatten(1).unique(dim=0), (4, 128)),
        (lambda x: x[0][:, x[0, 0] > 0] * 2, (4, 128)),
        (lambda x: torch.cat([x[x > 0], x[x < 1], x.flatten()]), (1536,)),
        (lambda x: x[x > 0][:, None] - x[x > 1], (512, 512)),
        (lambda x: limited(x, 1000), (1000,)),
    ],
)
def test_a_torch_selection_is_bounded_by_its_operand(function, sizes):
    assert largest_output(from_torch(function)) == sizes


def test_a_selection_is_bounded_once_a_dynamic_input_is_fixed(tmp_path):
    module, x = Function(lambda x: x.nonzero()), torch.ones(4, 8)
    rows = {0: torch.export.Dim("n", max=10**6)}
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=(rows,)), tmp_path / "m.pt2")
    graph = anfopt.load(tmp_path / "m.pt2")
    assert largest_output(anfopt.optimize(graph, shape={"x": "100x8"}).source) == (800, 2)


ZERO, ONE = (f"{name} = Constant<value_ints = [{n}]>()" for name, n in (("zero", 0), ("one", 1)))
COMPUTED = "s = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(s)"
PAIR = f"{ZERO} {ONE} {COMPUTED} v = Unsqueeze(n, zero) pair = Concat<axis = 0>(v, v)"


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("i = NonZero(x) y = Cast<to = 1>(i)", (2, 128)),
        (
            f"{ONE} i = NonZero(x) t = Transpose(i) g = GatherND(x, t) y = Unsqueeze(g, one)",
            (128, 1),
        ),
        (f"{PAIR} c = Slice(x, zero, v, one) y = Relu(c)", (8, 16)),
        (f"{PAIR} y, i = TopK(x, v)", (8, 16)),
        (f"{PAIR} r = Reshape(x, pair) y = Relu(r)", (128, 1)),
        ("y = Unique<axis = 0>(x)", (8, 16)),
        (
            """n = Constant<value_int = 5>() last, stack = Loop(n, , x) <
            body = b (int64 i, bool c, float[8, 16] p) => (bool d, float[8, 16] q, float[16] r) {
                d = Identity(c) q = Sin(p) first = Constant<value_int = 0>() r = Gather(p, first)
            }> y = Relu(stack)""",
            (5, 16),
        ),
        (
            f"""{COMPUTED} c = Cast<to = 9>(n) y = If(c) <
            then_branch = a () => (float[16, 16] p) {{ p = Concat<axis = 0>(x, x) }},
            else_branch = b () => (float[8, 32] q) {{ q = Concat<axis = 1>(x, x) }}>""",
            (16, 32),
        ),
    ],
)
def test_an_onnx_selection_is_bounded_by_its_operand(body, sizes, tmp_path):
    graph = anfopt.load(onnx_file(tmp_path, body))
    assert largest_output(graph) == sizes
    assert anfopt.optimize(graph, max_memory="1MiB").report.after.memory_tuned > 0


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        (f"{PAIR} [grow] y = Expand(s, pair)", "onnx.Expand 'grow'"),
        (f"{PAIR} [fill] y = ConstantOfShape(pair)", "onnx.ConstantOfShape 'fill'"),
        (f"{PAIR} [tile] y = Tile(x, pair)", "onnx.Tile 'tile'"),
        (f"{PAIR} r = Reshape(x, pair) t = Transpose(r) [square] y = MatMul(r, t)", "'"),
        (
            f"""{COMPUTED} [repeat] y = Loop(n, , x) <body = b (int64 i, bool c, float[m, 16] p)
            => (bool d, float[k, 16] q) {{ d = Identity(c) q = Concat<axis = 0>(p, p) }}>""",
            "onnx.Loop 'repeat'",
        ),
    ],
)
def test_a_budget_is_refused_for_an_onnx_size_without_a_bound(body, culprit, tmp_path):
    with pytest.raises(BudgetError, match=f"the size of .*{culprit} depends on the data"):
        anfopt.optimize(anfopt.load(onnx_file(tmp_path, body)), max_memory="1GiB")


@pytest.mark.parametrize(
    "function", [lambda x: limited(x, None), lambda x: x.flatten().long().bincount()]
)
def test_a_torch_size_without_a_bound_runs_but_takes_no_budget(function):
    graph, x = from_torch(function), torch.ones(1, 4, 8, 16)
    for attempt in (anfopt.optimize, anfopt.plan):
        with pytest.raises(BudgetError, match=r"^no budget can hold: the size of aten\.") as raised:
            attempt(graph, max_memory="1GiB")
    result = anfopt.optimize(graph)
    assert result.report.after.unbounded == raised.value.node
    assert result.report.before.memory_plain is result.report.after.memory_tuned is None
    assert torch.equal(anfopt.to_module(result.graph)(x), function(x))


VOICE = """
    w = Constant<value = float[1, 1, 3] {0.5, 1, 0.5}>()
    first = Constant<value_float = 0.0>()  step = Constant<value_float = 1.0>()
    axes = Constant<value_ints = [0, 1]>()
    encoded = Conv<pads = [1, 1]>(x, w)  positive = Abs(encoded)  durations = Ceil(positive)
    length = ReduceSum<keepdims = 0>(durations)
    [frames] f = Range(first, length, step)
    latent = Unsqueeze(f, axes)  y = Conv<pads = [1, 1]>(latent, w)
"""
"""As in text-to-speech, the decoder's length is the sum of durations that the encoder predicts."""


@pytest.fixture
def voice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((1, 1, 60), np.float32))
    return onnx_file(tmp_path, VOICE, "float[1, 1, samples]", "float[1, 1, phonemes] x").name


def test_for_onnx_runtime_the_command_says_what_length_the_budget_holds_for(voice, capsys):
    flags = ["--shape", "x=1x1x60", "--max-memory", "128MiB"]
    assert main(["optimize", voice, "-o", "out.onnx", *flags]) == 0
    assert "The length of 'frames' depends on the data" in capsys.readouterr().out


def test_on_torch_the_command_names_the_node_that_no_budget_can_hold(voice, capsys, tmp_path):
    assert (
        main(["run", "-o", "out.npy", "--input", "x=x.npy", voice, "--max-memory", "128MiB"]) == 1
    )
    sentence = "error: no budget can hold: the size of onnx.Range 'frames' depends on the data"
    assert capsys.readouterr().err.splitlines()[-1] == sentence
    assert not list(tmp_path.glob("out.*"))


def test_without_a_budget_it_is_written_and_no_memory_is_predicted(voice, capsys, tmp_path):
    flags = ["--shape", "x=1x1x60", "--report", "report.json"]
    assert main(["optimize", voice, "-o", "out.onnx", *flags]) == 0
    assert "Memory is not predicted: the size of 'frames'" in capsys.readouterr().out
    after = json.loads((tmp_path / "report.json").read_text())["after"]
    assert (after["memory_tuned"], after["memory_plain"], after["peaks"]) == (None, None, {})


def strided_and_regrouped(folder, kernel, pad):
    """A map as tokens and back, to sizes that are computed as torch's exporter writes them."""
    body = f"""
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        less = Constant<value_ints = [{kernel - 2 * pad}]>()
        lead = Constant<value_ints = [1, 1]>()
        flat = Constant<value_ints = [1, 1, -1]>()
        sizes = Shape<start = 2>(x)
        room = Sub(sizes, less)
        steps = Div(room, two)
        extents = Add(steps, one)
        shape = Concat<axis = 0>(lead, extents)
        scaled = Add(x, x)
        taps = Constant<value_ints = [1, 1, {kernel}, {kernel}]>()
        filter = ConstantOfShape(taps)
        map = Conv<strides = [2, 2], pads = {[pad] * 4}>(scaled, filter)
        tokens = Reshape(map, flat)
        mixed = Softmax(tokens)
        back = Reshape<allowzero = 1>(mixed, shape)
        y = Add(map, back)
    """
    return anfopt.load(onnx_file(folder, body, "float[1, 1, a, b]", "float[1, 1, h, w] x"))


@pytest.mark.parametrize(("kernel", "pad", "sizes"), [(3, 1, (16, 11)), (5, 0, (14, 9))])
def test_a_shape_that_is_computed_from_the_inputs_is_exact(kernel, pad, sizes, tmp_path):
    graph = strided_and_regrouped(tmp_path, kernel, pad)
    (output,) = worst_case(graph, largest_result, {"x": (1, 1, 31, 22)}).output.abstract.items
    assert output.sizes == (1, 1, *sizes)


def test_a_computed_extent_after_a_stride_is_that_of_the_convolution(tmp_path):
    (output,) = strided_and_regrouped(tmp_path, 3, 1).output.abstract.items
    assert output.dims == (1, 1, "(h + 1)//2", "(w + 1)//2")
