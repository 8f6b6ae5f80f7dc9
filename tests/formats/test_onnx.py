"""ONNX files as people have them: field cases, exporters' spellings, odd content, bad files."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from typer.testing import CliRunner

import anfopt
from anfopt import formats, ops
from anfopt.check.compare import compare_outputs
from anfopt.cli.commands import app
from anfopt.errors import ModelError
from anfopt.formats.onnx import writing
from anfopt.formats.onnx.header import graphs_in
from anfopt.signature.model import Signature, example_inputs
from anfopt.testing import assert_equivalent

STREAMED = {"version": 1, "regions": [{"tile": {"H": 2}}]}


@pytest.fixture
def model(tmp_path):
    """Writes a model from ONNX's text form; a tuple stands for a random weight of that shape."""

    def write(text, opset=17, name="source.onnx", **weights):
        proto = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {text}'
        )
        rng = np.random.default_rng(0)
        for key, value in weights.items():
            array = rng.normal(size=value).astype("f") if isinstance(value, tuple) else value
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), key))
        onnx.save(proto, tmp_path / name)
        return tmp_path / name

    return write


def types(graph):
    return [node.type_name for node in graph.cnodes() if isinstance(node.callee, ops.Op)]


def written(path):
    return [node for graph in graphs_in(onnx.load(path).graph) for node in graph.node]


def require_same(source, saved, inputs):
    want, got = (formats.source_runner(path)(inputs) for path in (source, saved))
    assert all(each.ok for each in compare_outputs(got, want)), (got, want)


def optimized(source, inputs=None, **options):
    """The result and its file, checked against the source in ONNX Runtime and on torch."""
    result, saved = anfopt.optimize(anfopt.load(source), **options), source.with_name("saved.onnx")
    anfopt.save(result.graph, saved)
    inputs = inputs or example_inputs(result.source)
    require_same(source, saved, inputs)
    run = formats.source_runner(source)
    assert_equivalent(lambda *x: run(x), anfopt.to_module(anfopt.load(saved)), inputs)
    return result.graph, saved


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def test_auto_pad_is_resolved_for_the_whole_input(model):
    source = model(
        """g (float[1,2,16,17] x) => (float[1,3,8,9] y) {
            y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w, b) }""",
        w=(3, 2, 3, 3),
        b=(3,),
    )
    assert anfopt.load(source).cnodes()[0].callee.pads == ((0, 1), (1, 1))
    _, saved = optimized(
        source, strategy={"version": 1, "ops": {"Conv2D": {"axis": "H", "parts": 3}}}
    )
    convs = [node for node in written(saved) if node.op_type == "Conv"]
    assert len(convs) == 3
    assert all("auto_pad" not in [a.name for a in node.attribute] for node in convs)


@pytest.mark.parametrize(
    "settings",
    [
        "pads = [1, 1, 1, 1], output_padding = [1, 1]",
        "pads = [0, 1, 2, 0]",
        "output_shape = [20, 14]",
        'auto_pad = "SAME_UPPER"',
        'auto_pad = "SAME_LOWER"',
    ],
)
def test_grouped_transposed_convolutions_stream(model, settings):
    source = model(
        f"""g (float[1,8,10,7] x) => (float[1,12,?,?] y) {{
            y = ConvTranspose <group = 2, strides = [2, 2], {settings}> (x, w, b) }}""",
        w=(8, 6, 3, 3),
        b=(12,),
    )
    assert "Loop" in types(optimized(source, strategy=STREAMED)[0])


@pytest.mark.parametrize("size", [10, 11])
@pytest.mark.parametrize("opset", [11, 22])
@pytest.mark.parametrize(
    "pool",
    ["MaxPool <", "AveragePool <count_include_pad = 0,", "AveragePool <count_include_pad = 1,"],
)
def test_pools_keep_their_padding_and_divisors(model, pool, opset, size):
    source = model(
        f"""g (float[1,2,{size},10] x) => (float[1,2,?,?] y) {{
            y = {pool} kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1],
                ceil_mode = 1> (x) }}""",
        opset,
    )
    inputs = [-1 - torch.rand(1, 2, size, 10, generator=torch.Generator().manual_seed(0))]
    assert len(written(optimized(source, inputs, passes=[])[1])) == 1
    assert "Loop" in types(optimized(source, inputs, strategy=STREAMED)[0])


ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


@pytest.mark.parametrize(
    "coordinates",
    ["align_corners", "half_pixel", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric"],
)
@pytest.mark.parametrize("mode", ["linear", "cubic", *ROUNDINGS])
@pytest.mark.parametrize("target", [{"sizes": [1, 2, 30, 6]}, {"scales": [1, 1, 2, 0.7]}])
def test_resizing_uses_global_coordinates(model, coordinates, mode, target):
    how = f'mode = "nearest", nearest_mode = "{mode}"' if mode in ROUNDINGS else f'mode = "{mode}"'
    ((key, value),) = target.items()
    source = model(
        f"""g (float[1,2,13,12] x) => (float[1,2,?,?] y) {{
            r = Resize <{how}, coordinate_transformation_mode = "{coordinates}">
                (x, "", {'"", ' * (key == "sizes")}{key})
            y = Conv <pads = [1, 1, 1, 1]> (r, w) }}""",
        19,
        w=(2, 2, 3, 3),
        **{key: np.array(value, "f" if key == "scales" else np.int64)},
    )
    assert len(written(optimized(source, passes=[])[1])) == 2
    assert types(optimized(source, strategy=STREAMED)[0]) == ["Loop"]


def test_a_size_that_depends_on_rounding_is_left_to_the_runtime(model):
    source = model(
        """g (float[1,1,10,10] x) => (float[1,?] y) {
            r = Resize <mode = "linear"> (x, "", scales) y = Flatten(r) }""",
        scales=np.float32([1, 1, 0.7, 2]),
    )
    assert types(optimized(source)[0]) == ["onnx.Resize", "Reshape"]


CONV = "g (float[1,8,64,16] x) => (float[1,8,64,16] y) { y = Conv <pads = [1,1,1,1]> (x, w) }"


@pytest.mark.parametrize("opset", [11, 17])
def test_a_streamed_region_is_a_loop_with_its_weights_stored_once(model, opset):
    graph, saved = optimized(model(CONV, opset, w=(8, 8, 3, 3)), strategy=STREAMED)
    proto = onnx.load(saved)
    assert "Loop" in [node.op_type for node in proto.graph.node]
    assert sum(node.op_type == "Conv" for node in written(saved)) <= 3
    assert sum(len(t.dims) == 4 for g in graphs_in(proto.graph) for t in g.initializer) == 1
    assert types(anfopt.load(saved)) == types(graph) == ["Loop"]


def test_convolutions_in_a_loop_are_packed_like_the_others(model, tmp_path):
    source = model(CONV, w=(8, 8, 3, 3))
    domains = []
    for path in (source, optimized(source, strategy=STREAMED)[1]):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "packed.onnx")
        onnxruntime.InferenceSession(path, options)
        domains.append({n.domain for n in written(tmp_path / "packed.onnx") if n.op_type == "Conv"})
    assert domains[0] == domains[1]


def test_an_edited_file_is_read_as_it_now_is(model):
    _, saved = optimized(model(CONV, w=(8, 8, 3, 3)), passes=[])
    proto = onnx.load(saved)
    proto.graph.node[0].output[0] = "inner"
    proto.graph.node.append(helper.make_node("Relu", ["inner"], ["y"]))
    onnx.save(proto, saved)
    assert types(anfopt.load(saved)) == ["Conv2D", "Relu"]


def test_streamed_statistics_are_stable_in_float16(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1))
    x = (300 + 5 * torch.randn(1, 4, 70, 64) + torch.linspace(-5, 5, 70)[:, None]).half()
    graph = anfopt.from_torch(net.half().eval(), (x,))
    strategy = {"version": 1, "regions": [{"tile": {"H": 8}}]}
    anfopt.save(anfopt.optimize(graph, strategy=strategy).graph, tmp_path / "m.onnx")
    assert "ReduceSumSquare" in {node.op_type for node in written(tmp_path / "m.onnx")}
    run = formats.source_runner(tmp_path / "m.onnx")
    assert_equivalent(lambda x: net.double()(x.double()).half(), lambda *x: run(x), [x])


def external(source, location="data.bin"):
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="data.bin")
    proto = onnx.load(source, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    source.write_bytes(proto.SerializeToString())
    return source


def test_large_models_keep_their_weights_once_in_a_data_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 1000)
    source, saved = external(model(CONV, w=(8, 8, 3, 3))), tmp_path / "out.onnx"
    (tmp_path / "s.yaml").write_text("version: 1\nops: {Conv2D: {axis: H, parts: 16}}")
    assert (
        command("optimize", source, "-o", saved, "--strategy", tmp_path / "s.yaml").exit_code == 0
    )
    (data,) = tmp_path.glob("out.onnx.*")
    assert data.stat().st_size == 8 * 8 * 9 * 4
    onnx.checker.check_model(saved)

    lazy = anfopt.load(saved)
    other = model(CONV, name="other.onnx", w=np.ones((8, 8, 3, 3), "f"))
    backup = shutil.copy(saved, tmp_path / "backup.onnx")
    anfopt.save(anfopt.load(other), saved)
    assert len(list(tmp_path.glob("out.onnx.*"))) == 2
    require_same(source, backup, example_inputs(lazy))
    require_same(other, saved, example_inputs(lazy))
    assert_equivalent(anfopt.load(source), lazy)


@pytest.mark.parametrize("location", ["../data.bin", "absolute", "link.bin"])
@pytest.mark.parametrize("reader", [anfopt.load, formats.source_runner])
def test_data_outside_the_folder_is_refused(model, tmp_path, location, reader):
    location = str(tmp_path / "data.bin") if location == "absolute" else location
    source = external(model(CONV, w=(8, 8, 3, 3)), location)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "data.bin")
    with pytest.raises(ModelError, match=r"'w'.*outside the model's folder"):
        reader(source.rename(tmp_path / "inner/m.onnx"))


def test_missing_and_short_data_files_are_named(model, tmp_path):
    source = external(model(CONV, w=(8, 8, 3, 3)))
    os.truncate(tmp_path / "data.bin", 100)
    with pytest.raises(ModelError, match=r"needs 2304 bytes .* 'data.bin', which has 100"):
        anfopt.load(source)
    (tmp_path / "data.bin").unlink()
    with pytest.raises(ModelError, match=r"'data\.bin', is missing"):
        anfopt.load(source)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Relu(z)", 17, "reads 'z', which nothing defines"),
        ("a = Relu(y) y = Relu(a)", 17, "depends on itself"),
        ("y = Relu(x) y = Neg(x)", 17, "two nodes define 'y'"),
        ("y = other.Relu(x)", 17, "no opset"),
        ("y = Relu(x)", 999, "opset 999"),
    ],
)
def test_malformed_models_are_refused(model, body, opset, message):
    with pytest.raises(ModelError, match=message):
        anfopt.load(model(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset))


def test_other_files_are_refused(model, tmp_path):
    whole = model(CONV, w=(8, 8, 3, 3)).read_bytes()
    for data in (b"", whole[:1000], b"version https://git-lfs.github.com/spec/v1\n"):
        (tmp_path / "bad.ONNX").write_bytes(data)
        with pytest.raises(ModelError, match=r"bad\.ONNX: it is not an ONNX model"):
            anfopt.load(tmp_path / "bad.ONNX")


def test_without_the_extra_the_error_says_what_to_install():
    code = "import sys; sys.modules['onnx'] = None; from anfopt.cli import main; exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "show", "m.onnx"], capture_output=True, text=True
    )
    assert done.returncode == 2 and "anfopt[onnx]" in done.stderr


def test_control_flow_functions_and_metadata_round_trip(model):
    source = model(
        """g (float[n,3] x, bool c) => (float[n,3] y, float[?,n,3] z) {
            h = Relu(x)
            y = If(c) <then_branch = t () => (float[n,3] a) { a = Mul(h, w) },
                else_branch = e () => (float[n,3] b) { b = local.Twice(x) }>
            last, z = Loop(count, "", y) <body = l (int64 i, bool go, float[n,3] s) =>
                (bool more, float[n,3] next, float[n,3] item) {
                    more = Identity(go) next = Add(s, h) item = Neg(next) }>
        }
        <domain: "local", opset_import: ["" : 17]> Twice (p) => (q) { q = Add(p, p) }""",
        w=(3,),
        count=np.int64(3),
    )
    proto = onnx.load(source)
    helper.set_model_props(proto, {"labels": "a, b"})
    proto.doc_string, proto.graph.input[0].doc_string = "a model", "an input"
    proto.graph.node[0].metadata_props.add(key="line", value="7")
    onnx.save(proto, source)
    for test in (True, False):
        _, saved = optimized(source, [torch.randn(4, 3), torch.tensor(test)])
    back = onnx.load(saved)
    assert (back.functions, back.graph.input) == (proto.functions, proto.graph.input)
    assert (back.doc_string, back.metadata_props[0]) == ("a model", proto.metadata_props[0])
    assert back.graph.node[0].metadata_props == proto.graph.node[0].metadata_props
    with pytest.raises(ModelError, match=r"converted to torch: .*onnx\.If, onnx\.Loop"):
        anfopt.save(anfopt.load(source), source.with_suffix(".pt2"))


def test_unusual_initializers_round_trip_also_through_the_text_form(model, tmp_path):
    source = model(
        """g (float[4] x, float[4] given, float[2] unread) => (float[4] y, string[2] s) {
            a = DequantizeLinear(nibbles, scale) b = Cast <to = 1> (eighths)
            y = Sum(x, given, a, b, sparse) s = Identity(words) }""",
        21,
        given=(4,),
        unread=(2,),
        scale=np.float32(0.5),
        words=np.array(["one", "två"], object),
    )
    proto = onnx.load(source)
    for name, kind in (("nibbles", TensorProto.INT4), ("eighths", TensorProto.FLOAT8E4M3FN)):
        proto.graph.initializer.append(helper.make_tensor(name, kind, [4], [1, -2, 3, 7]))
    values = numpy_helper.from_array(np.float32([5]), "sparse")
    places = numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [4]))
    onnx.save(proto, source)
    anfopt.save(anfopt.optimize(anfopt.load(source)).graph, tmp_path / "m.anf")
    anfopt.save(anfopt.load(tmp_path / "m.anf"), saved := tmp_path / "saved.onnx")
    require_same(source, saved, inputs := [torch.randn(4)])
    got = anfopt.to_module(anfopt.load(saved)).run_flat(inputs)
    assert all(each.ok for each in compare_outputs(got, formats.source_runner(source)(inputs)))
    feed = {name: np.ones(size, "f") for name, size in (("x", 4), ("given", 4), ("unread", 2))}
    want, got = (onnxruntime.InferenceSession(path).run(["y"], feed) for path in (source, saved))
    np.testing.assert_array_equal(got, want)


def test_fixing_shapes_folds_their_arithmetic(model):
    source = model(
        """g (float[n,2,h,w] x) => (float[n,?] y) {
            s = Shape(x) sizes = Mul(s, factors) r = Resize <mode = "linear"> (x, "", "", sizes)
            b = Shape <end = 1> (r) shape = Concat <axis = 0> (b, rest) y = Reshape(r, shape) }""",
        factors=np.int64([1, 1, 3, 2]),
        rest=np.int64([-1]),
    )
    optimized(source, [torch.randn(2, 2, 4, 5)])
    graph, saved = optimized(source, shape={"x": (3, 2, 5, 4)}, passes=[])
    assert types(graph) == ["Resize", "Reshape"]
    assert [n.dim_value for n in onnx.load(saved).graph.output[0].type.tensor_type.shape.dim] == [
        3,
        240,
    ]


def test_older_opsets_are_upgraded(model):
    source = model(
        """g (float[1,2,5,6] x) => (float[1,2,?,?] y) {
            p = Pad <pads = [0,0,1,0,0,0,2,1], value = 2.0> (x) c = Clip <max = 0.5> (p)
            s = Slice <starts = [1], ends = [6], axes = [3]> (c)
            y = Upsample <mode = "linear"> (s, scales) }""",
        9,
        scales=np.float32([1, 1, 2, 3]),
    )
    assert types(optimized(source, passes=[])[0]) == ["Pad", "Clamp", "Slice", "Resize"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.prelu = nn.Conv2d(3, 16, 3, padding=1), nn.PReLU(16)
        self.group, self.layer, self.head = nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.Linear(4, 5)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        x = F.silu(self.group(F.pixel_shuffle(self.prelu(self.conv(x)), 2)))
        x = F.gelu(self.layer(x.flatten(2).transpose(1, 2))).unsqueeze(1)
        x = F.scaled_dot_product_attention(x, F.gelu(x, approximate="tanh"), x)
        return self.head(x.squeeze(1).mean(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("opset", [14, 17, 20])
def test_the_spellings_of_torchscript_are_recognized(tmp_path, opset, dynamic):
    torch.manual_seed(0)
    source, axes = tmp_path / "m.onnx", {"x": {0: "batch"}} if dynamic else None
    options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset}
    torch.onnx.export(Block().eval(), (torch.randn(2, 3, 4, 5),), source, dynamo=False, **options)
    graph = anfopt.load(source)
    found = types(graph)
    assert {"PReLU", "PixelShuffle", "GroupNorm", "Silu", "LayerNorm", "Attention"} <= set(found)
    assert found.count("Gelu") == 2 and not {"Mul", "Add", "Softmax"} & set(found)
    assert "/conv/Conv" in graph.cnodes()[0].origins
    inputs = [torch.randn(3 if dynamic else 2, 3, 4, 5)]
    optimized(source, inputs)
    anfopt.save(graph, tmp_path / "m.pt2")
    require_same(source, tmp_path / "m.pt2", inputs)


def test_torch_models_convert_with_dynamic_sizes(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x, factor):
            y = F.interpolate(x[:, :, 1:], scale_factor=1.5, mode="bilinear")
            return {"flat": y.reshape(x.shape[0] * 3, -1) * factor, "first": x.flatten(2)[:, 0]}

    torch.manual_seed(0)
    x, free = torch.randn(2, 3, 4, 5), torch.export.Dim.DYNAMIC
    block = Block().eval()
    anfopt.save(anfopt.from_torch(block, (x,), None, [{0: free}]), tmp_path / "a.onnx")
    graph = anfopt.from_torch(Scaled(), (x, 2.0), None, [{0: free, 2: free}, None])
    anfopt.save(graph, tmp_path / "b.onnx")
    a, b = (formats.source_runner(tmp_path / name) for name in ("a.onnx", "b.onnx"))
    assert_equivalent(block, lambda *x: a(x), [torch.randn(3, 3, 4, 5)])
    inputs = [torch.randn(3, 3, 7, 5), 2.0]
    assert_equivalent(lambda *x: list(Scaled()(*x).values()), lambda *x: b(x), inputs)
    assert [info.name for info in onnx.load(tmp_path / "b.onnx").graph.output] == ["flat", "first"]


def test_what_onnx_lacks_is_listed(tmp_path):
    class Odd(nn.Module):
        def forward(self, x):
            return torch.lgamma(x).sort().values

    with pytest.raises(ModelError, match=r"converted to ONNX: aten\.lgamma, aten\.sort"):
        anfopt.save(anfopt.from_torch(Odd(), (torch.ones(3),)), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_random_model_is_checked_on_the_same_noise(model, tmp_path):
    text = """g (float[8] x) => (float[8] y) { a = Identity(x) n = RandomNormalLike(a)
        m = RandomNormalLike(a) d = Sub(n, m) y = %s(x, d) }"""
    done = command("optimize", model(text % "Add"), "-o", tmp_path / "out.onnx")
    said = " ".join(done.output.split())
    assert done.exit_code == 0 and "Same answer: out.onnx under ONNX Runtime" in said
    assert "Same answer: out.onnx on the tuned runtime" in said
    require = model(text % "Sub", name="other.onnx"), tmp_path / "out.onnx"
    with pytest.raises(anfopt.errors.MismatchError):
        command("verify", *require)


def test_custom_operators_are_saved_only_unchecked(model, tmp_path):
    source = model('g (float[8] x) => (float[8] y) { y = local.Magic <kind = "é", k = [1.5]> (x) }')
    with pytest.raises(anfopt.AnfoptError, match="the source does not run"):
        command("optimize", source, "-o", tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()
    assert command("optimize", source, "-o", tmp_path / "out.onnx", "--no-verify").exit_code == 0
    assert written(tmp_path / "out.onnx")[0].attribute == written(source)[0].attribute


def test_run_takes_the_names_and_sizes_of_its_inputs(model, tmp_path):
    source = model(
        """g (float[1,2,h,w] x) => (float[1,2,?,?] up, float[1,2,h,w] same) {
            up = Resize <mode = "linear"> (x, "", scales) same = Relu(x) }""",
        scales=np.float32([1, 1, 1.5, 2]),
    )
    x = torch.randn(1, 2, 6, 5)
    np.save(tmp_path / "x.npy", x.numpy())
    command("run", source, "--input", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "y.npz")
    got = np.load(tmp_path / "y.npz")
    assert list(got) == Signature.of(anfopt.load(source)).output_names == ["up", "same"]
    np.testing.assert_allclose(got["up"], formats.source_runner(source)([x])[0], atol=1e-5)
    assert "onnx.Resize" in command("show", source).output


@pytest.mark.parametrize("batch", ["1", "n"])
@pytest.mark.parametrize("op", ["DepthToSpace", "SpaceToDepth"])
def test_depth_and_space_on_torch(model, op, batch):
    body = f"y = {op} <blocksize = 2> (x)"
    optimized(model(f"g (float[{batch},8,4,6] x) => (float[?,?,?,?] y) {{ {body} }}"))
