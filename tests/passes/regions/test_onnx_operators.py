"""No one operator of an ONNX file defeats a budget: in ONNX Runtime, or in `anfopt run`."""

import collections
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from typer.testing import CliRunner

import anfopt
from anfopt import formats
from anfopt.check.compare import relative_error
from anfopt.cli.commands import app
from anfopt.errors import BudgetError, MismatchError
from anfopt.formats.onnx.header import graphs_in

SIDE, WIDTH = 64, 16
F32, I64, NONE = np.float32, np.int64, np.float32([])
TF = 'coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor"'


def between_convolutions(folder, middle, opset=17, side=SIDE, functions="", **weights):
    """A file in which `middle` makes `b` of `a`. A tuple stands for random weights."""
    conv = "Conv <pads = [1,1,1,1]>"
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>
        g (float[1,1,{side},{SIDE}] x) => (float[1,1,?,?] y) {{
            c = {conv} (x, w1, b1) r = Relu(c) a = {conv} (r, w2) {middle}
            d = {conv} (b, w3) e = Relu(d) y = {conv} (e, w4) }} {functions}"""
    )
    square, rng = (WIDTH, WIDTH, 3, 3), np.random.default_rng(0)
    own = {"w1": (WIDTH, 1, 3, 3), "b1": (WIDTH,), "w2": square, "w3": square}
    for name, value in (own | {"w4": (1, WIDTH, 3, 3)} | weights).items():
        if isinstance(value, tuple):
            value = F32(rng.normal(size=value) / np.sqrt(np.prod(value[1:])))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"


def noise(rows=SIDE):
    return torch.randn(1, 1, rows, SIDE, generator=torch.Generator().manual_seed(rows))


def in_a_quarter(source):
    """The errors of the saved file and of a run, each in a quarter of its unsplit memory."""
    graph, x, saved = anfopt.load(source), noise(), source.with_name("saved.onnx")
    (want,) = formats.source_runner(source)([x])
    whole = anfopt.optimize(graph, passes=[]).report.before
    anfopt.save(anfopt.optimize(graph, max_memory=whole.memory_plain // 4).graph, saved)
    planned = anfopt.optimize(
        formats.for_torch(graph), runtime="torch", max_memory=whole.memory_tuned // 4
    )
    ran = [formats.source_runner(saved)([x])[0], anfopt.to_module(planned.graph)(x)]
    return [relative_error(y, want) for y in (*ran, anfopt.to_module(anfopt.load(saved))(x))]


CASES = {
    "hard sigmoid": ("b = HardSigmoid(a)", 11, {}),
    "old nearest": ("b = Resize(a, s)", 10, {"s": F32([1, 1, 2, 2])}),
    "old nearest, both ways": ("b = Resize(a, s)", 10, {"s": F32([1, 1, 0.7, 1.5])}),
    "tensorflow's nearest": (
        f"b = Resize <{TF}> (a, n, n, s)",
        11,
        {"n": NONE, "s": I64([1, WIDTH, 83, 50])},
    ),
    "channels last": (
        """t = Transpose <perm = [0,2,3,1]> (a) u = Resize <mode = "linear"> (t, n, s)
        v = Add(u, k) b = Transpose <perm = [0,3,1,2]> (v)""",
        13,
        {"n": NONE, "s": F32([1, 2, 1, 1]), "k": (WIDTH,)},
    ),
    "a term for each group": (
        "b = GroupNormalization <num_groups = 4> (a, s, t)",
        18,
        {"s": (4,), "t": (4,)},
    ),
    "old softmax": ("p = Softmax <axis = 1> (a) b = Mul(p, k)", 11, {"k": F32(1e4)}),
    "integer powers": ("p = Pow(a, k) b = Pow(p, j)", 15, {"k": I64(2), "j": np.int32([1])}),
    "across channels": (
        """p = LRN <size = 5, alpha = 0.5> (a) q = Gather <axis = 1> (p, i)
        n = ReduceL2 <axes = [1]> (q) b = Div(q, n)""",
        13,
        {"i": np.arange(WIDTH)[::-1].copy()},
    ),
    "a norm of each pixel": ("b = MeanVarianceNormalization <axes = [1]> (a)", 13, {}),
    "one channel": (
        "p = Gather <axis = 1> (a, i) q = Unsqueeze(p, j) b = Mul(a, q)",
        13,
        {"i": I64(3), "j": I64([1])},
    ),
    "ONNX Runtime's own": (
        """p = com.microsoft.QuickGelu(a) q = LpPool <kernel_shape = [3,2], pads = [2,0,0,1]> (p)
        b = com.microsoft.FusedConv <activation = "Relu", auto_pad = "SAME_UPPER",
            strides = [2,1]> (q, k)""",
        18,
        {"k": (WIDTH, WIDTH, 3, 3)},
    ),
    "ONNX Runtime's own, on tokens": (
        """t = Transpose <perm = [0,2,3,1]> (a) n = SimplifiedLayerNormalization(t, b1)
        p = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (n, k)
        b = Transpose <perm = [0,3,1,2]> (p)""",
        17,
        {"k": (WIDTH, WIDTH)},
    ),
    "a convolution that adds a map": (
        'b = com.microsoft.FusedConv <activation = "Relu", pads = [1,1,1,1]> (a, w2, b1, r)',
        17,
        {},
    ),
    "a last window that would start in the padding": (
        "b = MaxPool <kernel_shape = [1,2], strides = [2,3], ceil_mode = 1> (a)",
        12,
        {},
    ),
    "a function": (
        "b = local.Block(a, w2)",
        17,
        {
            "functions": """<domain: "local", opset_import: ["" : 17]> Block (p, w) => (q) {
                t = Conv <pads = [1,1,1,1]> (p, w) q = Softsign(t) }"""
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_fits_a_quarter(case, tmp_path):
    middle, opset, weights = CASES[case]
    assert max(in_a_quarter(between_convolutions(tmp_path, middle, opset, **weights))) < 1e-4


@pytest.mark.parametrize(
    ("middle", "opset", "culprit"),
    [
        ("b = Trilu(a)", 17, r"onnx\.Trilu 'b', which runs whole: onnx\.Trilu has no region rule"),
        ("h = Cast <to = 11> (a) k = Clip (h) b = Cast <to = 1> (k)", 9, "since Clip 'k' keeps it"),
    ],
)
def test_a_budget_that_is_refused_names_what_cannot_be_cut(middle, opset, culprit, tmp_path):
    graph = anfopt.load(between_convolutions(tmp_path, middle, opset))
    with pytest.raises(BudgetError, match=culprit):
        anfopt.optimize(graph, max_memory="256KiB")


def quantized(folder, form, side=SIDE, middle="s = Sigmoid(a) b = Add(s, r)", **weights):
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        left = iter([{"x": noise().numpy()}])

        def get_next(self):
            return next(self.left, None)

    source = between_convolutions(folder, middle, side=side, **weights)
    path, unsigned = folder / "quantized.onnx", q.QuantType.QUInt8
    settings = {
        "signed": {},
        "by channel": {"per_channel": True, "activation_type": unsigned},
        "nibbles": {"weight_type": q.QuantType.QInt4, "activation_type": q.QuantType.QUInt16},
        "operators": {"quant_format": q.QuantFormat.QOperator, "activation_type": unsigned},
    }
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            q.quantize_dynamic(source, path, weight_type=unsigned)
        else:
            q.quantize_static(source, path, Samples(), **settings[form])
    finally:
        logging.disable(logging.NOTSET)
    return path


def kernels(path):
    """The operators that ONNX Runtime makes of a file."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("kernels.onnx"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    graphs = graphs_in(onnx.load(options.optimized_model_filepath).graph)
    return collections.Counter(node.op_type for graph in graphs for node in graph.node)


@pytest.mark.parametrize("form", ["signed", "by channel", "operators", "dynamic"])
def test_a_quantized_model_fits_a_quarter_on_integer_kernels(form, tmp_path):
    source = quantized(tmp_path, form)
    in_onnx_runtime, *on_torch = in_a_quarter(source)
    assert in_onnx_runtime < 1e-4
    assert max(on_torch) < 3 / 128  # a few steps, of 128 on either side of zero
    before, after = kernels(source), kernels(tmp_path / "saved.onnx")
    assert after["Loop"] and after["QLinearConv"] + after["ConvInteger"] > 4
    assert not after["Conv"] or before["Conv"]


@pytest.mark.parametrize("is_optimized", [False, True])
def test_quantized_joins_pools_and_products_stream(is_optimized, tmp_path):
    """ONNX Runtime's optimizer saves them with their channels last."""
    middle = """p = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (a)
        j = Concat <axis = 1> (p, r)
        h = Conv <auto_pad = "SAME_UPPER", strides = [2,1]> (j, k) m = GlobalAveragePool(h)
        s = Mul(h, m) t = Transpose <perm = [0,2,3,1]> (s) u = MatMul(t, l)
        b = Transpose <perm = [0,3,1,2]> (u)"""
    weights = {"k": (WIDTH, 2 * WIDTH, 3, 3), "l": (WIDTH, WIDTH)}
    source = quantized(tmp_path, "operators", middle=middle, **weights)
    assert {"QLinearConcat", "QLinearGlobalAveragePool", "QLinearMatMul"} < set(kernels(source))
    assert max(in_a_quarter(tmp_path / "kernels.onnx" if is_optimized else source)) < 1e-4


def test_the_work_of_integer_operators_counts_before_they_are_split(tmp_path):
    graph = anfopt.load(quantized(tmp_path, "operators"))
    report = anfopt.optimize(graph, max_memory="512KiB").report
    assert report.regions and report.recomputed_flops < report.before.flops / 4


def test_weights_of_a_type_that_torch_lacks_do_not_defeat_a_budget(tmp_path):
    assert max(in_a_quarter(quantized(tmp_path, "nibbles"))) < 1e-3


@pytest.mark.parametrize("form", ["signed", "nibbles"])
def test_a_quantized_model_takes_any_size(form, tmp_path):
    source, saved = quantized(tmp_path, form, side="rows"), tmp_path / "saved.onnx"
    largest = {"x": (1, 1, 512, SIDE)}
    result = anfopt.optimize(anfopt.load(source), max_memory="2MiB", max_shape=largest)
    anfopt.save(result.graph, saved)
    want, got = map(formats.source_runner, (source, saved))
    for x in map(noise, (3, 150)):
        assert relative_error(got([x])[0], want([x])[0]) < 3 / 128
    assert kernels(saved)["Loop"]


def test_a_loop_may_read_rows_of_a_dequantized_tensor(tmp_path):
    """ONNX Runtime crashes on a subgraph that reads a slice of one directly."""
    middle = """q = QuantizeLinear(a, s, z) f = DequantizeLinear(q, s, z)
        b = Transpose <perm = [0,1,3,2]> (f)"""
    source = between_convolutions(tmp_path, middle, 21, s=F32(1e-3), z=np.uint16(30000))
    strategy = {"version": 1, "regions": [{"from": "d", "to": "y", "tile": {"H": 16}}]}
    anfopt.save(anfopt.optimize(anfopt.load(source), strategy=strategy).graph, tmp_path / "m.onnx")
    want, got = (formats.source_runner(p)([noise()])[0] for p in (source, tmp_path / "m.onnx"))
    assert relative_error(got, want) < 1e-3


def test_the_check_allows_for_steps_but_not_for_a_wrong_halo(tmp_path):
    source, saved = quantized(tmp_path, "signed"), tmp_path / "saved.onnx"

    def command(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    done = command("optimize", source, "-o", saved, "--max-memory", "1MiB")
    assert done.exit_code == 0 and done.output.count("Same answer") == 2, done.output
    model = onnx.load(saved)
    nodes = [node for graph in graphs_in(model.graph)[1:] for node in graph.node]
    join = [node for node in nodes if node.op_type == "Concat" and len(node.input) == 2][-1]
    join.input[:] = list(join.input)[::-1]
    onnx.save(model, saved)
    with pytest.raises(MismatchError):
        command("verify", source, saved)
