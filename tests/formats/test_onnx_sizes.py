"""The symbolic sizes of ONNX models are those that ONNX Runtime finds."""

import numpy as np
import pytest

import anfopt
from anfopt.analysis.bounds import worst_case
from anfopt.formats import largest_result
from anfopt.ir.symbolic import value_of
from anfopt.signature.model import Signature

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

CONSTANTS = """
    i0 = Constant<value_ints = [0]>()  i1 = Constant<value_ints = [1]>()
    i2 = Constant<value_ints = [2]>()  i3 = Constant<value_ints = [3]>()
    i5 = Constant<value_ints = [5]>()  open = Constant<value_ints = [-1]>()
    zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
    s = Shape(x)  n = Gather(s, i0)  h = Gather(s, i2)  w = Gather(s, i3)
"""


@pytest.fixture
def written(tmp_path):
    def write(body, inputs="float[N, 2, H, W] x", output="float[] y"):
        head = '<ir_version: 9, opset_import: ["": 18]>'
        text = f"{head} g ({inputs}) => ({output}) {{ {CONSTANTS} {body} }}"
        onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return write


def run(path, **shapes):
    feed = {name: np.ones(shape, "f") for name, shape in shapes.items()}
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


def cleaned(path):
    saved = path.with_name("saved.onnx")
    anfopt.save(anfopt.optimize(anfopt.load(path), passes="cleanup").graph, saved)
    return saved


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Flatten<axis = 2>(x)", ("2*N", "H*W")),
        ("t = Concat<axis = 0>(n, w, open)  y = Reshape(x, t)", ("N", "W", "2*H")),
        (
            "c = Cast<to = 7>(x)  i = Transpose<perm = [0, 2, 3, 1]>(c)"
            "k = Sub(i, i)  y = GatherND(x, k)",
            ("N", "H", "W", "H", "W"),
        ),
        ("y = Concat<axis = 3>(x, x, x)", ("N", 2, "H", "3*W")),
        ("t = Concat<axis = 0>(i1, i1, i2, n)  y = Tile(x, t)", ("N", 2, "2*H", "N*W")),
        ("k = Div(h, i2)  t = Concat<axis = 0>(k, w)  y = ConstantOfShape(t)", ("H//2", "W")),
        (
            "t = Concat<axis = 0>(i1, w)  y = Pad(x, t, , i2)",
            ("N", 2, "H + W + 1", "W"),
        ),
        (
            "k = Add(h, w)  e = Squeeze(k)  r = Range(zero, e, one)  y = Cast<to = 1>(r)",
            ("H + W",),
        ),
        (
            "f = Constant<value_floats = [1.0, 1.0, 2.0, 3.0]>()"
            'y = Resize<mode = "linear">(x, , f)',
            ("N", 2, "2*H", "3*W"),
        ),
        (
            "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
            ("N", 2, "(H + 1)//2", "(W + 1)//2"),
        ),
    ],
)
def test_a_size_is_an_expression_in_those_of_the_inputs(written, body, shape):
    path = written(body)
    assert anfopt.load(path).output.abstract.items[0].shape == shape
    for n, h, w in [(1, 4, 7), (3, 9, 2)]:
        sizes = tuple(value_of(str(dim), {"N": n, "H": h, "W": w}) for dim in shape)
        assert run(path, x=(n, 2, h, w)).shape == sizes


def test_inputs_and_outputs_keep_their_names(written):
    inputs = 'float["batch size", 2, H, "2*H"] x'
    path = written("y = Concat<axis = 2>(x, x)", inputs, 'float["batch size", 2, tall, "2*H"] y')
    source, saved = onnx.load(path).graph, onnx.load(cleaned(path)).graph
    assert (saved.input, saved.output) == (source.input, source.output)
    assert list(Signature.of(anfopt.load(path)).declared.values()) == ["2*H"]


def test_a_false_name_is_not_computed_with(written):
    body = "k = Sub(w, h)  y = ConstantOfShape(k)"
    path = written(body, 'float[N, 2, H, "H + 1"] x')
    assert run(cleaned(path), x=(1, 2, 3, 8)).shape == (5,)


def test_what_a_branch_shows_of_a_size_holds_only_there(written):
    body = """
        k = Sub(h, i5)  long = Greater(h, i5)
        z = If(long) <
            then_branch = a () => (float[] u) {
                rs = Shape(x)  rh = Gather(rs, i2)  rk = Sub(rh, i5)
                c = ConstantOfShape(rk)  cs = Shape(c)  u = Cast<to = 1>(cs)
            },
            else_branch = b () => (float[] v) { v = Constant<value_floats = [0.0]>() }>
        later = Shape(z)  again = Mul(k, later)  hit = Equal(again, open)
        number = Cast<to = 1>(hit)  y = Add(z, number)
    """
    path = written(body)
    assert run(cleaned(path), x=(1, 2, 4, 1)).tolist() == [1]


def test_constants_are_computed_past_a_size_that_their_values_decide(written):
    body = """
        many = Constant<value_ints = [3000]>()
        all = ConstantOfShape<value = float[1] {1}>(many)  at = NonZero(all)
        row = Squeeze(at, i0)  real = Cast<to = 1>(row)  total = ReduceSum(real)  y = Add(x, total)
    """
    saved = cleaned(written(body))
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Add"]
    assert run(saved, x=(1, 2, 1, 1)).max() == 1 + 2999 * 1500


def test_a_sum_of_many_selections_has_a_bound(written):
    picks = " ".join(f"p{i} = NonZero(x)" for i in range(22))
    body = f"{picks}  y = Concat<axis = 1>({', '.join(f'p{i}' for i in range(22))})"
    graph = anfopt.load(written(body, "float[1, 2, 3, 4] x", "int64[] y"))
    assert worst_case(graph, largest_result).output.abstract.items[0].shape == (4, 22 * 24)


def test_equal_selections_have_one_size(written):
    body = "a = NonZero(x)  b = NonZero(x)  r = Relu(x)  c = NonZero(r)"
    outputs = anfopt.load(written(body, output="int64[] a, int64[] b, int64[] c")).output
    a, b, c = (item.shape for item in outputs.abstract.items)
    assert a == b != c
