"""Programs keep their answer and signature through the IR, a saved file and plain torch."""

import collections
import copy
import dataclasses
import json
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.utils import _pytree as pytree

from anfopt import formats
from anfopt.errors import InputError, ModelError
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    Shares,
    TupleGetItem,
    ValueNode,
    to_text,
    verify,
    weight_of,
)
from anfopt.ops import Concat, Conv, Foreign, Loop, Pointwise, Slice, Stage, Window, evaluate
from anfopt.ops.evaluate import lowering
from anfopt.signature.model import Signature

torch.manual_seed(0)
X = torch.randn(2, 4, 6, 8)


class Model(nn.Module):
    """`function(self, *inputs)` as a module, with layers, parameters and buffers by keyword."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member, persistent=not name.startswith("temporary"))
            else:
                setattr(self, name, member)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def exported(module, args, path, kwargs=None, decompose=False, dynamic=None):
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def call(graph, *args, **kwargs):
    signature = Signature.of(graph)
    return signature.unflatten_outputs(evaluate(graph, signature.flatten(args, kwargs)))


def rewrite(path, record, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, change(data) if name.endswith(record) else data)


def same(got, want):
    got, want = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert got[1] == want[1]
    for a, b in zip(got[0], want[0], strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, check_stride=False)
        else:
            assert a == b


def round_trip(module, args, tmp_path, kwargs=None, others=(), **options):
    """Check every way to run the module, and return its graph."""
    source = exported(copy.deepcopy(module), args, tmp_path / "in.pt2", kwargs, **options)
    graph = formats.load(source)
    formats.save(graph, tmp_path / "out.pt2")
    back = formats.load(tmp_path / "out.pt2")
    assert to_text(back) == to_text(graph)
    names = [node.origins for inner in graph.graphs() for node in inner.cnodes()]
    assert len(set(names)) == len(names) and all(len(name) == 1 for name in names)
    plain = torch.export.load(tmp_path / "out.pt2").module()
    for run in (plain, lambda *a, **k: call(back, *a, **k)):
        oracle = copy.deepcopy(module)
        for inputs in (args, args, *others):
            ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
            with torch.no_grad():
                same(run(*ours, **kwargs or {}), oracle(*theirs, **kwargs or {}))
            same(ours, theirs)
    return graph


def types(graph):
    return " ".join(node.type_name for node in graph.cnodes()[:-1])


def lively(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def layer(module):
    return Model(lambda m, x: m.layer(x), layer=module)


def function(body):
    return Model(lambda m, x: body(x))


RECOGNIZED = {
    "same": (layer(nn.Conv2d(4, 6, (2, 3), padding="same", groups=2)), "Conv2D"),
    "transposed": (layer(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)), "ConvTranspose2D"),
    "unbatched": (layer(nn.Conv3d(2, 3, 3, dilation=(1, 2, 1))), "Reshape Conv3D Reshape"),
    "weight_norm": (layer(nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))), "Conv2D"),
    "norm": (layer(lively(nn.BatchNorm2d(4, eps=0.1, affine=False))), "BatchNorm"),
    "max": (layer(nn.MaxPool2d(3, 2, 1, ceil_mode=True)), "MaxPool2D"),
    "average": (layer(nn.AvgPool2d(3, 2, 1, True, False)), "AvgPool2D"),
    "prelu": (layer(nn.PReLU(4)), "PReLU"),
    "silu": (layer(nn.SiLU()), "Silu"),
    "shuffle": (layer(nn.PixelShuffle(2)), "PixelShuffle"),
    "nearest": (function(lambda x: F.interpolate(x, size=(18, 16))), "Upsample"),
    "pad": (function(lambda x: F.pad(x, (1, -2, 3, 0), value=-torch.inf)), "Pad"),
    "nothing": (
        function(lambda x: F.pad(F.dropout(x + 1, 0.5, False), [0] * 4, "replicate").float()),
        "Add",
    ),
    "in_place": (function(lambda x: F.leaky_relu_((x * 2).add_(x, alpha=3))), "Mul Add LeakyRelu"),
    "layout": (
        function(
            lambda x: torch.cat(x.transpose(1, -1).chunk(2, 2)[::-1], -1)[:, -5::2].flatten(1)
        ),
        "Permute Slice Slice Concat Slice Reshape",
    ),
}


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", RECOGNIZED)
def test_both_spellings_become_primitives(name, decompose, tmp_path):
    module, wanted = RECOGNIZED[name]
    graph = round_trip(module, (X,), tmp_path, decompose=decompose)
    assert types(graph).replace("Pad Conv2D", "Conv2D") == wanted
    convolutions = [node for node in graph.cnodes() if isinstance(node.callee, Conv)]
    assert all(weight_of(arg) for node in convolutions for arg in node.args[1:])


def write_through_views(m, x):
    y = x * 2
    row = y[0]
    y[:, 1:3].relu_()
    y.transpose(0, 1)[3] = 7
    return y, row


def earlier_view(m, x):
    y = x + 1
    flat = y.view(-1)
    y.mul_(2)
    return flat


def write_input(m, x):
    before = x.clone()
    x.add_(1)
    return before, x * 2


def count(m, x):
    m.total.add_(x.sum())
    return x + m.total


def wrappers(m, x):
    with torch.no_grad():
        y = m.conv(x)
    with torch.autocast("cpu", torch.bfloat16):
        return y, y @ y.mT


def data_dependent(m, x):
    n = (x > 0).sum().item()
    torch._check(n >= 1)
    return x[x > 0] * 2, torch.ones(n)


@torch.library.custom_op("test_pt2::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def custom_write(m, x):
    y = x * 2
    bump(y)
    return y


def tied():
    first, second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
    second.weight = first.weight
    return nn.Sequential(first, second, first)


PROGRAMS = {
    "views": Model(write_through_views),
    "earlier_view": Model(earlier_view),
    "input": Model(write_input),
    "buffer": Model(count, total=torch.zeros(())),
    "training_norm": nn.BatchNorm2d(4),
    "constants": Model(
        lambda m, x: x * m.temporary + torch.tensor([1.0, 2.0]).view(2, 1, 1, 1),
        temporary=torch.randn(8),
    ),
    "custom": Model(custom_write),
    "tied": tied(),
    "wrappers": Model(wrappers, conv=nn.Conv2d(4, 4, 1)),
    "cond": Model(
        lambda m, x: torch.cond(
            x.sum() > 0, lambda x: m.conv(x) + torch.arange(8), lambda x: x.clone(), (x,)
        ),
        conv=nn.Conv2d(4, 4, 1),
    ),
    "while": function(
        lambda x: while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), x)
        )
    ),
    "scan": function(lambda x: scan(lambda c, y: (c + y, c * y), torch.zeros(4, 6, 8), x)),
    "map": function(lambda x: torch_map(lambda y: y.cos(), x)),
    "data": Model(data_dependent),
    "indices": function(lambda x: F.max_pool2d(x, 2, return_indices=True)),
    "odd_scales": function(
        lambda x: [F.interpolate(x, scale_factor=s) for s in (1.5, 2.1, (1.0, 41.0))]
    ),
    "foreign": function(
        lambda x: (*x.softmax(1).topk(2), x[:, [2, 0]], torch.view_as_real(torch.fft.fft(x) * 1j))
    ),
    "constant_outputs": function(lambda x: {"a": None, "b": [3, x, x], "c": x.double()}),
}


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_round_trip(name, decompose, tmp_path):
    graph = round_trip(PROGRAMS[name], (X,), tmp_path, others=[(-X,)], decompose=decompose)
    assert graph.parameters[0].name == ("input" if name in ("tied", "training_norm") else "x")


def test_a_check_stays_alive():
    def checked(x):
        torch._assert_async(x.sum() > 0, "must be positive")
        return x + 1

    graph = formats.from_torch(function(checked), X.abs())
    with pytest.raises(RuntimeError, match="must be positive"):
        call(graph, -X.abs())


def test_outputs_share_no_memory_that_the_source_kept_apart():
    module = Model(lambda m, x: (x.clone(), m.w * 2, y := x + 1, y.clone()), w=torch.ones(2))
    graph = formats.from_torch(module, X)
    outputs = [*call(graph, X), call(graph, X)[1], X]
    assert len({output.data_ptr() for output in outputs}) == 6


def test_foreign_operators_take_any_layout():
    def strided(x):
        y = (x + 1).transpose(0, 1) * 2
        pairs = torch.view_as_complex((x * 3).view(2, 4, 24, 2))
        return y.as_strided((3, 5), (7, 2), 1), y[1:].as_strided((2, 3), (9, 1)), pairs, x.view(-1)

    def scrambling(primitive):
        def compute(*args):
            y = lowering(primitive)(*args)
            if isinstance(y, torch.Tensor) and y.dim() > 1:
                y = torch.stack([y.mT, y.mT], -1)[..., 1].mT
            return y

        return compute

    graph = formats.from_torch(function(strided), X)
    same(evaluate(graph, [X], lower=scrambling), strided(X))


def test_foreign_operators_follow_a_device():
    graph = formats.from_torch(function(lambda x: x + torch.rand(8)), X)
    (op,) = [node.callee for node in graph.cnodes() if isinstance(node.callee, Foreign)]
    assert op.on_device("meta").lower().is_meta and op.lower().is_cpu
    assert not op.is_pure and op.shares is Shares.NONE


Point = collections.namedtuple("Point", "u v")
pytree._register_namedtuple(Point, serialized_type_name="test_pt2.Point")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extra: tuple


torch.export.register_dataclass(Result, serialized_type_name="test_pt2.Result")


class Nested(nn.Module):
    def forward(self, pair, nothing, times, *, mode, scale):
        y = (pair["a"] + pair["b"][0]) * times
        return Result(y if mode == "up" else -y, (Point(y + scale, scale * 2),))


def test_nested_and_constant_inputs(tmp_path):
    args = ({"a": X, "b": [X + 1]}, None, 3)
    round_trip(Nested(), args, tmp_path, {"scale": X * 2, "mode": "up"})


def test_output_classes_need_not_be_imported(tmp_path):
    path = exported(function(lambda x: Result(x + 1, (x * 2,))), (X,), tmp_path / "m.pt2")
    rewrite(path, "model.json", lambda data: data.replace(b"test_pt2.Result", b"absent.Result"))
    graph = formats.load(path)
    result = call(graph, X)
    same([result.logits, result["logits"], result[1][0]], [X + 1, X + 1, X * 2])
    assert Signature.of(graph).output_names == ["logits", "extra_0"]
    same(formats.source_runner(path)([X]), [X + 1, X * 2])


def test_origins():
    block = Model(lambda m, x: m.conv(m.conv(x) + x) + x, conv=nn.Conv2d(4, 4, 1))
    reflecting = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
    module = Model(lambda m, x: m.last(m.block(x)).relu(), block=block, last=reflecting)
    names = [node.name for node in formats.from_torch(module, X).cnodes()[:-1]]
    assert names == [
        *("block.conv", "block.add", "block.conv@2", "block.add@2"),
        *("last.pad", "last", "relu"),
    ]


def dynamic_model():
    return Model(
        lambda m, x: F.interpolate(m.b(m.a(x)), scale_factor=2.0).view(x.shape[0], -1) / x.shape[2],
        a=nn.Conv2d(4, 4, 3, 2, 1),
        b=nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    )


@pytest.mark.parametrize("decompose", [False, True])
def test_dynamic_sizes_stay_until_fixed(decompose, tmp_path):
    module, x = dynamic_model(), torch.randn(2, 4, 64, 12)
    dynamic = ({2: Dim("h", min=8, max=99), 3: 4 * Dim("w", min=2, max=9)},)
    other = torch.randn(2, 4, 65, 20)
    graph = round_trip(
        module, (x,), tmp_path, None, [(other,)], decompose=decompose, dynamic=dynamic
    )
    with pytest.raises((RuntimeError, AssertionError), match="99"):
        torch.export.load(tmp_path / "out.pt2").module()(torch.randn(2, 4, 100, 12))

    fixed = formats.fix_shapes(graph, {"x": other.shape})
    verify(fixed)
    assert types(fixed) == "Conv2D ConvTranspose2D Upsample Reshape Div"
    same(call(fixed, other), module(other))
    formats.save(fixed, tmp_path / "fixed.pt2")
    same(torch.export.load(tmp_path / "fixed.pt2").module()(other), module(other))
    for shapes, message in [
        ({"y": x.shape}, "no tensor input 'y'"),
        ({"x": (2, 4, 64)}, "must have shape"),
        ({"x": (2, 5, 64, 12)}, "must have shape"),
        ({"x": (2, 4, 100, 12)}, "at most 99"),
        ({"x": (2, 4, 7, 12)}, "at least 8"),
        ({"x": (2, 4, 64, 13)}, r"4\*s\d+"),
        ({"x": (2, 4, 0, 12)}, "positive"),
    ]:
        with pytest.raises(InputError, match=message):
            formats.fix_shapes(graph, shapes)


def test_guards_survive(tmp_path):
    module = function(lambda x: x + 1 if x.shape[2] % 3 == 0 else x - 1)
    others = [(torch.randn(2, 4, 9, 8),)]
    graph = round_trip(module, (X,), tmp_path, None, others, dynamic=({2: Dim.AUTO},))
    bad = torch.randn(2, 4, 7, 8)
    with pytest.raises(InputError, match="% 3"):
        call(graph, bad)
    with pytest.raises(InputError, match="% 3"):
        formats.fix_shapes(graph, {"x": bad.shape})
    with pytest.raises(AssertionError, match="% 3"):
        torch.export.load(tmp_path / "out.pt2").module()(bad)


def test_fixing_one_input_fixes_those_tied_to_it():
    class Two(nn.Module):
        def forward(self, a, b, c):
            return torch.cat([a, a]) + b, c * a.shape[0]

    n, m = Dim("n", max=50), Dim("m")
    inputs = (torch.ones(3), torch.ones(6), torch.ones(4))
    graph = formats.from_torch(Two(), inputs, dynamic_shapes=({0: n}, {0: 2 * n}, {0: m}))
    fixed = formats.fix_shapes(graph, {"b": [10]})
    assert [p.tensor.is_static for p in fixed.parameters] == [True, True, False]
    inputs = (torch.randn(5), torch.randn(10), torch.randn(7))
    same(call(fixed, *inputs), Two()(*inputs))
    with pytest.raises(InputError, match="axis 0 of input 'b'"):
        formats.fix_shapes(graph, {"a": [4], "b": [10]})


def tensor(*shape):
    return AbstractTensor(torch.float32, shape)


def streamed(weight, rows, width):
    """A 3x1 convolution of `rows` rows: one step that starts, then steps that keep two rows."""

    def step(*heights):
        parts = [Parameter("rows", tensor(1, 2, n, width)) for n in heights]
        joined = CNode(Concat(2), parts)
        strip = CNode(Conv((1, 1), ((0, 0), (0, 0)), (1, 1)), [joined, weight])
        kept = CNode(Slice(2, sum(heights) - 2, sum(heights)), [joined])
        return ValueNode(FuncGraph("step", parts, CNode(MakeTuple(), [strip, kept])))

    x = Parameter("x", tensor(1, 2, rows, width))
    stages = (
        Stage(0, 1, (Window(0, 2, 0, 4),), (0,)),
        Stage(1, rows // 2 - 2, (Window(0, 2, 4, 2, 2),), (0,)),
    )
    loop = CNode(Loop(stages, (tensor(1, 3, rows - 2, width),), (2,)), [step(4), step(2, 2), x])
    y = CNode(TupleGetItem(0), [loop], origins=("conv",), device="cuda:1")
    return FuncGraph("columns", [x], CNode(MakeTuple(), [y]))


@pytest.mark.parametrize(("rows", "scans"), [(8, 1), (40, 2)])
def test_nested_loops_save_as_scans(rows, scans, tmp_path):
    weight = Parameter.weight("w", torch.randn(3, 2, 3, 1))
    x = Parameter("x", tensor(1, 2, rows, 20))
    outer = Loop(
        (Stage(0, 5, (Window(0, 3, 0, 4, 4),), (0,)),), (tensor(1, 3, rows - 2, 20),), (3,)
    )
    graph = FuncGraph("main", [x], CNode(outer, [ValueNode(streamed(weight, rows, 4)), x]))
    verify(graph)
    path = tmp_path / "loop.PT2"
    formats.save(graph, path)
    assert to_text(formats.load(path)) == to_text(graph)
    with path.open("rb") as file:
        program = torch.export.load(file)
    assert str(program).count("higher_order.scan") == scans and len(program.state_dict) == 1
    data = torch.randn(1, 2, rows, 20)
    want = (F.conv2d(data, weight.default.load()),)
    same(program.module()(data), want)
    same(program.run_decompositions().module()(data), want)


def test_a_changed_program_is_read_instead_of_the_embedded_graph(tmp_path):
    x = Parameter("input.1", tensor(3))
    graph = FuncGraph("main", [x], CNode(Pointwise("sin"), [x], origins=("mine",)))
    formats.save(graph, tmp_path / "m.pt2")
    rewrite(tmp_path / "m.pt2", "model.json", lambda data: data.replace(b"aten.sin", b"aten.cos"))
    same(call(formats.load(tmp_path / "m.pt2"), X[0, 0, 0, :3]), X[0, 0, 0, :3].cos())


def test_saved_file_needs_no_anfopt_and_holds_each_weight_once(tmp_path):
    weight = nn.Parameter(torch.randn(512, 512))
    module = Model(lambda m, x: x @ m.w @ m.w.t() @ m.w[:256].t(), w=weight)
    formats.save(formats.from_torch(module, torch.randn(512, 512)), tmp_path / "m.pt2")
    assert (tmp_path / "m.pt2").stat().st_size < 1.05 * weight.nbytes
    script = (
        "import sys, torch; sys.modules['anfopt'] = None\n"
        "y = torch.export.load('m.pt2').module()(torch.ones(512, 512))\n"
        "assert not y.requires_grad; torch.save(y, 'y.pt')"
    )
    run = subprocess.run(
        [sys.executable, "-Wignore", "-c", script], cwd=tmp_path, capture_output=True
    )
    assert (run.returncode, run.stderr) == (0, b"")
    want = module(torch.ones(512, 512)).detach()
    assert (torch.load(tmp_path / "y.pt") - want).abs().max() <= 1e-4 * want.abs().max()


def test_a_file_from_cuda_loads_on_the_cpu(tmp_path):
    module = Model(lambda m, x: m.conv(x) + torch.ones_like(x), conv=nn.Conv2d(4, 4, 1))
    path = exported(module, (X,), tmp_path / "m.pt2")
    cpu, cuda = (json.dumps({"type": t, "index": i}) for t, i in (("cpu", None), ("cuda", 0)))
    for record in ("model.json", "weights_config.json"):
        rewrite(path, record, lambda data: data.replace(cpu.encode(), cuda.encode()))
    assert b'"cuda"' in path.read_bytes()
    same(call(formats.load(path), X), module(X))
    same(formats.source_runner(path)([X]), [module(X)])


def test_a_failed_save_leaves_the_old_file(tmp_path):
    @dataclasses.dataclass
    class Local:
        y: torch.Tensor

    torch.export.register_dataclass(Local)
    graph = formats.from_torch(function(lambda x: Local(x + 1)), X)
    same(call(graph, X).y, X + 1)
    (tmp_path / "m.pt2").write_text("old")
    with pytest.raises(ModelError, match="serialized_type_name"):
        formats.save(graph, tmp_path / "m.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_module_that_cannot_be_exported():
    with pytest.raises(ModelError, match="torch cannot export Model"):
        formats.from_torch(function(lambda x: x if x.sum() > 0 else -x), X)
