"""What a dynamic `.pt2` refuses, anfopt refuses too, and so do the files that it writes."""

import collections
import dataclasses
import json
import math
import zipfile

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils import _pytree as pytree
from typer.testing import CliRunner

import anfopt
from anfopt import formats
from anfopt.cli.commands import app
from anfopt.errors import AnfoptError, InputError, ModelError
from anfopt.formats.pt2.tracing import decomposition
from anfopt.ir import (
    AbstractOpaque,
    AbstractScalar,
    AbstractTensor,
    CNode,
    Depend,
    FuncGraph,
    Parameter,
    parse,
)
from anfopt.ir.symbolic import value_of
from anfopt.ops import Foreign, Pointwise
from anfopt.ops.foreign import Operand
from anfopt.signature.model import Signature

Pair = collections.namedtuple("Pair", "a b")
pytree._register_namedtuple(Pair, serialized_type_name="test_guards.Pair")


@dataclasses.dataclass
class Batch:
    a: torch.Tensor
    ab: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="test_guards.Batch")
REFUSALS = (AssertionError, RuntimeError, IndexError, AnfoptError)


def padded(x):
    return F.pad(x, (0, 0, 0, 8 - x.shape[0] % 8)) if x.shape[0] % 8 else x + 1


def module_of(forward):
    return type("Model", (torch.nn.Module,), {"forward": forward})()


def exported(forward, path, args, kwargs=None, dynamic=None, **options):
    module = module_of(forward)
    if dynamic is None:
        dynamic = torch.export.ShapesCollection()
        for x in pytree.tree_leaves((args, kwargs or {})):
            dynamic[x] = dict.fromkeys(range(x.dim()), Dim.AUTO)
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic, **options)
    torch.export.save(program, path)
    return path


def rewritten(path, change):
    """A copy with a changed program, and so without an embedded graph that counts."""
    copy = path.with_name(f"edited-{path.name}")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("models/model.json"):
                data = json.dumps(json.loads(data) | change).encode()
            elif name.endswith("sample_inputs/model.pt"):
                data = b""  # classes among them would need trust
            target.writestr(name, data)
    return copy


def ways_to_run(source):
    """By name, functions of (args, kwargs) that stand for the source."""
    graph = anfopt.optimize(anfopt.load(rewritten(source, {}))).graph
    saved = {kind: source.with_name(f"saved.{kind}") for kind in ("pt2", "onnx", "anf")}
    for path in saved.values():
        anfopt.save(graph, path)
    stripped, model = source.with_name("stripped.onnx"), onnx.load(saved["onnx"])
    onnx.checker.check_model(model, full_check=True)
    del model.metadata_props[:]
    onnx.save(model, stripped)

    def flat(run):
        return lambda *args, **kwargs: run(pytree.tree_leaves((args, kwargs)))

    def fixed(graph, inputs):
        pairs = zip(graph.parameters, inputs, strict=True)
        shape = {p.name: x.shape for p, x in pairs if torch.is_tensor(x) and x.dim()}
        graph = anfopt.optimize(graph, shape=shape).graph
        if not all(map(torch.is_tensor, inputs)):  # --shape leaves an integer input free
            Signature.of(graph).check(inputs)
        return anfopt.to_module(graph).run_flat(inputs)

    return {
        "to_module": anfopt.to_module(graph),
        "shape": flat(lambda inputs: fixed(graph, inputs)),
        "torch": torch.export.load(saved["pt2"]).module(),
        "ONNX Runtime": flat(formats.source_runner(saved["onnx"])),
        "edited .pt2": anfopt.to_module(anfopt.load(rewritten(saved["pt2"], {}))),
        "edited .onnx, dynamic": flat(lambda xs: anfopt.to_module(anfopt.load(stripped))(*xs)),
        "edited .onnx": flat(lambda inputs: fixed(anfopt.load(stripped), inputs)),
        **{kind: anfopt.to_module(anfopt.load(path)) for kind, path in saved.items()},
    }


def require_alike(forward, source, good, bad):
    """`good` and `bad` are lists of (args, kwargs)."""
    for name, run in ways_to_run(source).items():
        for args, kwargs in good:
            got, want = run(*args, **kwargs), forward(None, *args, **kwargs)
            torch.testing.assert_close(pytree.tree_leaves(got), pytree.tree_leaves(want), msg=name)
        for args, kwargs in bad:
            with pytest.raises(REFUSALS):
                run(*args, **kwargs)
                pytest.fail(f"{name} takes {pytree.tree_map(np.shape, (args, kwargs))}")


CALLS = {
    "*args": (lambda _, *args: (padded(args[1]), -args[0]), lambda x, y: ((y, x), {})),
    "**kwargs": (
        lambda _, y, k=None, **more: (padded(more["z"]), -y, -k),
        lambda x, y: ((y,), {"z": x, "k": y.clone()}),
    ),
    "nested *args": (
        lambda _, y, *rest: (padded(rest[0][1]["it's"]), -y, -rest[0][0]),
        lambda x, y: ((y, [y.clone(), {"it's": x}]), {}),
    ),
    "integer keys": (lambda _, d: (padded(d[0]), -d[1]), lambda x, y: (({1: y, 0: x},), {})),
    "named tuple": (lambda _, p: (padded(p.b), -p.a), lambda x, y: ((Pair(y, x),), {})),
    "dataclass": (lambda _, p: (padded(p.ab), -p.a), lambda x, y: ((), {"p": Batch(y, x)})),
}


@pytest.mark.parametrize(
    ("kind", "strict"), [*((kind, False) for kind in CALLS), ("**kwargs", True)]
)
def test_a_guard_holds_however_its_input_is_passed(kind, strict, tmp_path):
    forward, nest = CALLS[kind]

    def call(rows):
        return nest(torch.randn(rows, 6), torch.randn(5, 3))

    source = exported(forward, tmp_path / "m.pt2", *call(16), strict=strict)
    require_alike(forward, source, [call(24)], [call(20)])


def checked(_, x):
    torch._check(x.shape[0] % 4 == 0)
    return -x


def rounded(_, x):
    rows, columns = x.shape
    return -x if math.ceil(rows / 3) > 4 and round(columns * 0.7) < rows // 2 else x + 1


def in_place(_, x):
    y = padded(x)
    y.t().mul_(2)
    return y


ROWS = Dim("rows", min=4, max=20)
SIZES = {
    "range": (lambda _, x: -x, ({0: ROWS},), [[(16, 2)], [(4, 2)]], [[(3, 2)], [(21, 2)]]),
    "multiple": (lambda _, x: -x, ({0: 4 * ROWS},), [[(20, 2)], [(80, 2)]], [[(22, 2)], [(84, 2)]]),
    "relation": (
        lambda _, x, y, z: (-x, -y, -z),
        ({0: ROWS}, {0: ROWS}, {0: 2 * ROWS + 1}),
        [[(5,), (5,), (11,)], [(6,), (6,), (13,)]],
        [[(5,), (6,), (11,)], [(5,), (5,), (13,)]],
    ),
    "product": (
        lambda _, x, y: (-x, -y) if y.shape[0] == x.numel() else x,
        None,
        [[(4, 3), (12,)], [(5, 2), (10,)]],
        [[(4, 3), (13,)]],
    ),
    "in place": (
        in_place,
        ({0: Dim.AUTO(min=9, max=30)},),
        [[(16, 3)], [(24, 3)]],
        [[(8, 3)], [(20, 3)], [(32, 3)]],
    ),
    "check": (checked, None, [[(16, 6)], [(8, 3)]], [[(10, 6)]]),
    "floats": (rounded, None, [[(16, 6)], [(13, 7)]], [[(12, 2)], [(16, 11)]]),
}


@pytest.mark.parametrize(("kind", "assertions"), [*((k, False) for k in SIZES), ("check", True)])
def test_conditions_on_sizes_hold(kind, assertions, tmp_path):
    forward, dynamic, *shapes = SIZES[kind]
    good, bad = ([(tuple(map(torch.randn, call)), {}) for call in calls] for calls in shapes)
    options = {"prefer_deferred_runtime_asserts_over_guards": assertions}
    source = exported(forward, tmp_path / "m.pt2", good[0][0], dynamic=dynamic, **options)
    require_alike(forward, source, good, bad)


def test_a_guard_on_an_integer_input_holds(tmp_path):
    def forward(_, x, n):
        return -x if n % 3 == 0 and n < x.shape[0] else x + 1

    x = torch.randn(16)
    source = exported(forward, tmp_path / "m.pt2", (x, 6), dynamic=({0: Dim.AUTO}, Dim.AUTO))
    run = ways_to_run(source)
    for name in run.keys() - {"edited .onnx", "edited .onnx, dynamic"}:
        torch.testing.assert_close(pytree.tree_leaves(run[name](x, 9)), [-x])
        for n in (7, 18):
            with pytest.raises(REFUSALS):
                run[name](x, n)


def test_an_assertion_on_values_holds(tmp_path):
    def forward(_, x):
        torch._assert_async(x.amax(0) < 5, "too bright")
        return -x

    x = torch.rand(8)
    source = exported(forward, tmp_path / "m.pt2", (x,), dynamic=(None,))
    require_alike(forward, source, [((x,), {})], [((x + 5,), {})])


def test_an_assertion_on_a_size_read_from_data_holds(tmp_path):
    def forward(_, x, n):
        torch._check(n.item() >= 2)
        torch._check(n.item() < x.shape[0])
        return -x

    x = torch.rand(8)
    source = exported(forward, tmp_path / "m.pt2", (x, torch.tensor(4)))
    graph = anfopt.optimize(anfopt.load(source), shape={"x": [8]}).graph
    anfopt.save(graph, tmp_path / "saved.pt2")
    for run in (anfopt.to_module(graph), torch.export.load(tmp_path / "saved.pt2").module()):
        torch.testing.assert_close(run(x, torch.tensor(7)), -x)
        for n in (1, 8):
            with pytest.raises(REFUSALS):
                run(x, torch.tensor(n))


def test_a_range_check_in_the_graph_holds(tmp_path):
    x = Parameter("x", AbstractTensor(torch.float32, ("n",)))
    size = Foreign("aten", "sym_size.int", (Operand(0), 0), (), AbstractScalar("int", "n"))
    bounds, nothing = (("min", 3), ("max", 9)), AbstractOpaque("none")
    check = Foreign("aten", "sym_constrain_range.default", (Operand(0),), bounds, nothing)
    y = CNode(Depend(), [CNode(Pointwise("neg"), [x]), CNode(check, [CNode(size, [x])])])
    graph = FuncGraph("main", [x], y)
    anfopt.save(graph, tmp_path / "m.onnx")
    run = formats.source_runner(tmp_path / "m.onnx")
    for n in (3, 9):
        formats.fix_shapes(graph, {"x": [n]})
        assert run([torch.ones(n)])[0].tolist() == [-1] * n
    for n in (2, 10):
        with pytest.raises(InputError):
            formats.fix_shapes(graph, {"x": [n]})
        with pytest.raises(ModelError, match="from 3 to 9"):
            run([torch.ones(n)])


def test_the_commands_refuse_what_the_source_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported(lambda _, *args: padded(args[0]), "m.pt2", (torch.randn(96, 128),))
    np.save("x.npy", np.zeros((68, 72), "f"))
    for command in (
        "run m.pt2 --input args_0=x.npy -o out.npy",
        "optimize m.pt2 --shape args_0=68x72 -o out.pt2",
    ):
        with pytest.raises(InputError, match="% 8 == 0"):
            CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert not list(tmp_path.glob("out.*"))


def test_an_onnx_file_without_its_graph_names_the_guard_that_a_shape_breaks(tmp_path):
    anfopt.save(guarded("x.shape[0] % 8 == 0"), tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"requires x.shape\[0\] % 8 == 0"):
        formats.fix_shapes(anfopt.load(tmp_path / "m.onnx"), {"x": [12]})


def test_fixing_one_input_checks_the_guards_of_those_tied_to_it(tmp_path):
    x, y = torch.randn(16, 2), torch.randn(16, 2)
    source = exported(lambda _, x, y: x + y, tmp_path / "m.pt2", (x, y))
    graph = anfopt.load(rewritten(source, {"guards_code": ["L['y'].size()[0] % 8 == 0"]}))
    with pytest.raises(InputError, match="% 8"):
        formats.fix_shapes(graph, {"x": (12, 2)})


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("L['other'].size()[0] > 3", "cannot check the guard .*other"),
        ("L['x'].size()[2] > 3", "cannot check"),
        ("math.gamma(L['x'].size()[0]) > 3", "cannot check"),
        ("L['x'].stride()[0] != L['x'].size()[1]", "memory layout"),
        ("open('made', 'w')", "cannot check"),
    ],
)
def test_a_guard_that_is_not_understood_is_an_error(guard, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = exported(lambda _, x: -x, tmp_path / "m.pt2", (torch.randn(4, 3),))
    with pytest.raises(ModelError, match=message):
        anfopt.load(rewritten(source, {"guards_code": [guard]}), trust=True)
    assert not (tmp_path / "made").exists()


def guarded(guard):
    graph = parse('graph $main(%x: f32[n]) { %y = Pointwise{"neg"}(%x) return %y }')
    graph.attrs["signature"] = Signature.of(graph).to_json() | {"guards": [guard]}
    return graph


def test_a_guard_that_cannot_be_written_or_computed_does_not_pass(tmp_path):
    with pytest.raises(ModelError, match=r"ONNX cannot express .*cos.*--shape"):
        anfopt.save(guarded("math.cos(x.shape[0]) > 0"), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="cannot check"):
        anfopt.to_module(guarded("y.shape[0] > 2"))
    with pytest.raises(InputError, match="rules out"):
        anfopt.to_module(guarded("8 // (x.shape[0] - 4) > 0"))(torch.ones(4))


@pytest.mark.parametrize(
    "guard",
    [
        "(3 - N) // 2 == -2 or (3 - N) % 4 == 1",
        "round(N / 2) == 2 and not -N > -4",
        "math.floor(N*0.7) != math.trunc(N*0.8) or math.ceil(N / 4) >= 3",
        "max(N, 4) < min(7, abs(12 - N), math.inf)",
        "(N if N & 1 else N ** 2) <= torch._sym_sqrt(torch.sym_float(N*9)) + 1",
        "N*1.5 // 2 > 2 and N*1.5 % 2 < 1",
        "8 // (N - 4) > 1",
    ],
)
def test_onnx_runtime_decides_a_guard_as_python_does(guard, tmp_path):
    guard = guard.replace("N", "x.shape[0]")
    anfopt.save(guarded(guard), tmp_path / "m.onnx")
    run, taken = formats.source_runner(tmp_path / "m.onnx"), []
    for n in range(1, 12):
        try:
            taken.append(bool(run([torch.ones(n)])))
        except ModelError as error:
            assert "the model requires" in str(error) or "by zero" in str(error)
            taken.append(False)
    assert taken == [bool(value_of(guard, {"x.shape[0]": n})) for n in range(1, 12)]
    assert any(taken) and not all(taken)


def test_a_guard_from_onnx_is_named_where_torch_computes_it(tmp_path):
    anfopt.save(guarded("x.shape[0] % 4 == 0"), path := tmp_path / "m.onnx")
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    module = anfopt.to_module(anfopt.load(path))
    torch.testing.assert_close(module(torch.ones(8)), -torch.ones(8))
    with pytest.raises(InputError, match=r"cannot take these sizes.*requires x.shape\[0\] % 4"):
        module(torch.ones(7))


def test_an_operator_that_fills_its_result_unseen_is_not_decomposed():
    sizes = AbstractTensor(torch.int64, (2,))
    call = Foreign("aten", "_shape_as_tensor.default", (Operand(0),), (), sizes)
    assert decomposition(call, [AbstractTensor(torch.float32, (5, 2))]) is None


def test_a_cropped_example_makes_no_guard_on_its_layout():
    module, crop = module_of(lambda _, x: -x.flatten()), torch.randn(9, 9)[:5, :6]
    graph = anfopt.from_torch(module, (crop,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert anfopt.to_module(graph)(torch.ones(7, 8)).shape == (56,)
