"""ONNX Runtime computes the nodes that torch has no operator for, among those that it has."""

import concurrent.futures

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch._subclasses import FakeTensorMode
from typer.testing import CliRunner

import anfopt
from anfopt import formats
from anfopt.check.compare import compare_outputs
from anfopt.cli.commands import app
from anfopt.errors import ModelError
from anfopt.formats.onnx import reading


def written(folder, text, opset=17, **weights):
    domains = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{domains}]> {text}")
    arrays = (numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    model.graph.initializer.extend(arrays)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def require_same(path, graph, *inputs):
    got, want = anfopt.to_module(graph).run_flat(inputs), formats.source_runner(path)(inputs)
    assert all(each.ok for each in compare_outputs(got, want)), (got, want)


SPEECH = """g (float[1,2,n] x) => (float[1,2,?] y) {
    m = ReduceMean <axes = [0,1], keepdims = 0> (x) loud = Greater(m, zero)
    kept = Compress <axis = 2> (x, loud) r = RandomNormalLike(kept) s = Add(kept, r)
    y = Conv <pads = [1,1]> (s, w) }"""


def test_a_length_from_the_data_and_noise_run_and_are_checked(tmp_path):
    w = np.random.default_rng(0).normal(size=(2, 2, 3)).astype("f")
    source = written(tmp_path, SPEECH, zero=np.float32(0), w=w)
    np.save(tmp_path / "x.npy", np.float32([[[1, -1, 2, 3, -4]] * 2]))
    words = ["run", source, "--input", tmp_path / "x.npy", "-o", tmp_path / "y.npy"]
    assert CliRunner().invoke(app, list(map(str, words))).exit_code == 0
    assert np.load(tmp_path / "y.npy").shape == (1, 2, 3)
    words = ["optimize", source, "-o", tmp_path / "out.onnx", "--shape", "x=1x2x64"]
    done = CliRunner().invoke(app, list(map(str, words)))
    assert "Same answer: out.onnx on the tuned runtime" in done.output, done.output
    module, x = anfopt.to_module(anfopt.load(source)), torch.ones(1, 2, 5)
    assert not torch.equal(module(x), module(x))


def test_a_stored_graph_calls_the_functions_of_its_model(tmp_path, monkeypatch):
    source = written(
        tmp_path,
        """g (float[3] x) => (float[3] y) { a = local.Twice(x) y = Relu(a) }
        <domain: "local", opset_import: ["" : 17]> Twice (p) => (q) { q = Add(p, p) }""",
    )
    with monkeypatch.context() as earlier:  # as releases did that kept the calls
        earlier.setattr(reading, "inlined", lambda model: model)
        anfopt.save(anfopt.load(source), tmp_path / "m.anf")
    graph = anfopt.load(tmp_path / "m.anf")
    assert graph.cnodes()[0].type_name == "local.Twice"
    require_same(source, graph, torch.randn(3))


@pytest.mark.parametrize(
    ("call", "outer", "slope"),
    [("", "<a>", 0.5), ("", "<a: float = 0.25>", 0.25), ("<a = 0.75>", "<a: float = 0.25>", 0.75)],
)
def test_a_call_takes_the_defaults_of_its_function(call, outer, slope, tmp_path):
    head = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    source = written(
        tmp_path,
        f"""g (float[1] x) => (float[1] y) {{ t = local.Outer {call} (x) y = local.Inner(t) }}
        {head} Outer {outer} (p) => (q) {{ q = local.Inner <b: float = @a> (p) }}
        {head} Inner <b: float = 0.5> (p) => (q) {{ q = LeakyRelu <alpha: float = @b> (p) }}""",
    )
    graph, x = anfopt.load(source), -torch.ones(1)
    assert [node.type_name for node in graph.cnodes()].count("LeakyRelu") == 2
    assert anfopt.to_module(graph)(x) == -slope / 2
    require_same(source, graph, x)


@pytest.mark.parametrize(("step", "shape"), [("Neg(s)", (3,)), ("Concat <axis = 0> (s, s)", None)])
def test_a_loop_keeps_the_extents_that_its_steps_keep(step, shape, tmp_path):
    source = written(
        tmp_path,
        f"""g (float[3] x, int64 n) => (float[?] y) {{ y = Loop(n, , x) <body =
            b (int64 i, bool c, float[{3 if shape else "?"}] s) => (bool d, float[?] t) {{
                d = Identity(c) t = {step} }}> }}""",
    )
    graph = anfopt.load(source)
    y = graph.output.args[0].tensor
    assert (y.shape if y.is_static else None) == shape
    require_same(source, graph, torch.randn(3), torch.tensor(2))


@pytest.mark.parametrize(
    ("domain", "name"), [("", "Relu"), ("com.microsoft", "Own"), ("com.microsoft", "Gelu")]
)
def test_a_function_stands_in_only_for_an_operator_that_is_missing(domain, name, tmp_path):
    source = written(
        tmp_path,
        f"""g (float[3] x) => (float[3] y) {{ y = {domain and f"{domain}."}{name}(x) }}
        <domain: "{domain}", opset_import: ["" : 17]> {name} (p) => (q) {{ q = Neg(p) }}""",
    )
    require_same(source, anfopt.load(source), torch.randn(3))


@pytest.mark.parametrize(
    "window",
    [
        'MaxPool <auto_pad = "SAME_UPPER", kernel_shape = [3], dilations = [2]> (x)',
        'AveragePool <auto_pad = "SAME_UPPER", kernel_shape = [3], dilations = [2]> (x)',
        "LpPool <kernel_shape = [2], strides = [2], pads = [1,1], ceil_mode = 1> (x)",
        'ConvTranspose <auto_pad = "SAME_LOWER", strides = [2], output_padding = [1]> (x, w)',
    ],
)
def test_onnx_runtime_decides_the_extent_of_a_window(window, tmp_path):
    text = f"g (float[1,1,9] x) => (float[1,1,?] y) {{ p = {window} y = Conv(p, w) }}"
    source = written(tmp_path, text, 19, w=np.float32([[[1, 2, 3]]]))
    require_same(source, anfopt.load(source), torch.randn(1, 1, 9))


def test_maps_and_strings_come_back_as_onnx_runtime_gives_them(tmp_path):
    source = written(
        tmp_path,
        """g (float[1,2] x) => (seq(map(string, float)) y, string[1,2] s) {
            p = Relu(x) y = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (p)
            s = Cast <to = 8> (p) }""",
    )
    scores, words = anfopt.to_module(anfopt.load(source))(torch.tensor([[-1.0, 2.0]]))
    assert scores == [{"a": 0.0, "b": 2.0}] and words.tolist() == [["0", "2"]]
    anfopt.run(source, np.float32([[-1, 2]]), tmp_path / "y.npz")
    with np.load(tmp_path / "y.npz") as saved:
        assert saved["y"]["b"].tolist() == [2] and saved["s"].tolist() == [["0", "2"]]


@pytest.fixture
def normalizing(tmp_path):
    text = "g (float[1,4,8,8] x) => (float[1,4,8,8] y) { y = LRN <size = 3> (x) }"
    return written(tmp_path, text)


def test_threads_share_a_kernel_and_operands_may_be_strided(normalizing):
    module, run = anfopt.to_module(anfopt.load(normalizing)), formats.source_runner(normalizing)
    inputs = [torch.randn(1, 8, 8, 4).movedim(-1, 1) for _ in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(module, inputs), strict=True):
            assert torch.equal(y, run([x])[0])


def test_results_go_to_the_device_of_the_node(normalizing):
    node = formats.for_torch(anfopt.load(normalizing)).cnodes()[0]
    assert node.callee.kernel(node, torch.device("meta"))(torch.ones(1, 4, 8, 8)).is_meta


def test_a_tracer_is_refused_by_name(normalizing):
    module = anfopt.to_module(anfopt.load(normalizing))
    with FakeTensorMode(), pytest.raises(ModelError, match=r"onnx\.LRN 'y' runs in ONNX Runtime"):
        module(torch.ones(1, 4, 8, 8))


def test_an_operator_that_nothing_knows_is_refused_by_name(tmp_path):
    source = written(tmp_path, "g (float[3] x) => (float[3] y) { y = local.Mine(x) }")
    with pytest.raises(ModelError, match=r"local\.Mine 'y': ONNX Runtime cannot load it"):
        anfopt.to_module(anfopt.load(source))


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("h = Cast <to = 10> (x) c = Clip <min = 0.0> (h) y = Cast <to = 1> (c)", 9),
        ("t, i = TopK <k = 2> (x) y = Relu(t)", 9),
        ('y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2,2]> (x, w)', 10),
        ('y = ConvTranspose <auto_pad = "SAME_LOWER", strides = [2,2]> (x, w)', 10),
    ],
)
def test_old_forms_keep_their_meaning_in_opset_11(text, opset, tmp_path):
    text = f"g (float[1,1,4,5] x) => (float[?,?,?,?] y) {{ {text} }}"
    source = written(tmp_path, text, opset, w=np.float32(np.arange(9).reshape(1, 1, 3, 3)))
    anfopt.save(graph := anfopt.load(source), tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx").opset_import[0].version == 11
    require_same(source, graph, torch.randint(-50, 50, (1, 1, 4, 5)).float())


def test_amounts_that_follow_from_dynamic_sizes_go_into_a_pt2(tmp_path):
    text = """g (float[1,1,n] x) => (float[1,1,?] y) {
        s = Shape(x) m = Mod(s, by) pads = Concat <axis = 0> (none, m) p = Pad(x, pads)
        c = Conv <auto_pad = "SAME_UPPER", strides = [2]> (p, w) y = Resize(c, , , s) }"""
    by, none, w = np.int64([1, 1, 3]), np.int64([0, 0, 0]), np.float32([[[1, 2, 3]]])
    source, saved = written(tmp_path, text, by=by, none=none, w=w), tmp_path / "m.pt2"
    done = CliRunner().invoke(app, ["optimize", str(source), "-o", str(saved), "--no-verify"])
    assert done.exit_code == 0, done.exception
    got, want = map(formats.source_runner, (saved, source))
    for x in (torch.randn(1, 1, n) for n in (9, 10, 47)):
        torch.testing.assert_close(got([x]), want([x]))
