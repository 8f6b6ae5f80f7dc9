"""The clean-up passes on ONNX files, checked in ONNX Runtime at several sizes."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import anfopt
from anfopt.passes.selection import origin_names

SIZES = [(2, 3), (1, 5), (4, 1)]


@pytest.fixture
def cleaned(tmp_path):
    def clean(body, output="float[?,?,?]", opset=17, spec="cleanup", sizes=SIZES, compare=True):
        """The operators left of a graph from `x`, of (N, L, 4), to `y`."""
        source, saved = tmp_path / "source.onnx", tmp_path / "saved.onnx"
        head = f'<ir_version: 9, opset_import: ["" : {opset}]>'
        text = f"{head} main (float[N,L,4] x) => ({output} y) {{ {body} }}"
        onnx.save(onnx.parser.parse_model(text), source)
        graph = anfopt.load(source)
        result = anfopt.optimize(graph, passes=spec).graph
        assert set(origin_names(result)) >= set(origin_names(graph))
        assert not anfopt.optimize(result, passes=spec).report.decisions
        anfopt.save(result, saved)
        want, got = (onnxruntime.InferenceSession(path) for path in (source, saved))
        for seed, size in enumerate(sizes if compare else ()):
            feed = {"x": np.random.default_rng(seed).normal(size=(*size, 4)).astype("f")}
            np.testing.assert_allclose(
                got.run(None, feed)[0], want.run(None, feed)[0], 1e-6, strict=True
            )
        nodes = onnx.load(saved).graph.node
        inner = [n for node in nodes for a in node.attribute for n in a.g.node]
        return Counter(node.op_type for node in (*nodes, *inner))

    return clean


def ints(**values):
    return " ".join(f"{name} = Constant<value_ints = {list(v)}>()" for name, v in values.items())


EXTENTS = f"""
    {ints(i0=[0], i1=[1], two=[2], four=[4], open=[-1])}
    s = Shape(x)  n = Gather(s, i0)  l = Gather(s, i1)
"""


@pytest.mark.parametrize("opset", [13, 17])
def test_a_reshape_to_computed_extents_gets_a_constant_target(cleaned, opset):
    body = "nl = Mul(n, l)  t = Concat<axis = 0>(nl, two, two)  y = Reshape(x, t)"
    assert cleaned(EXTENTS + body, opset=opset) == {"Reshape": 1}


def test_a_target_with_two_moved_extents_stays_computed(cleaned):
    left = cleaned(EXTENTS + "t = Concat<axis = 0>(l, n, four)  y = Reshape(x, t)")
    assert left["Shape"] == left["Reshape"] == 1


def test_an_extent_that_may_be_zero_is_not_copied_beside_an_open_one(cleaned):
    body = """
        big = Constant<value = float {100}>()  hits = Greater(x, big)  at = NonZero(hits)
        rows = Transpose(at)  picked = GatherND(x, rows)  flat = Reshape(x, open)
        column = Unsqueeze(picked, i1)  wide = Mul(column, flat)
        ws = Shape(wide)  count = Gather(ws, i0)  nl = Mul(n, l)
        t = Concat<axis = 0>(count, nl, four)  y = Reshape<allowzero = 1>(wide, t)
    """
    assert cleaned(EXTENTS + body)["Concat"] == 1


def test_equal_extents_are_read_once(cleaned):
    body = """
        r = Relu(x)  s2 = Shape(r)  l2 = Gather(s2, i1)
        a = Cast<to = 1>(l)  b = Cast<to = 1>(l2)  p = Mul(r, a)  y = Add(p, b)
    """
    left = cleaned(EXTENTS + body)
    assert left["Shape"] == left["Gather"] == left["Cast"] == 1


@pytest.mark.parametrize(("first", "second"), [(1, 1), (0, 2)])
def test_a_squeeze_cancels_an_unsqueeze(cleaned, first, second):
    body = f"""
        {ints(a=[first, 4], b=[first, -1], c=[second])}
        u = Unsqueeze(x, a)  v = Squeeze(u, b)  w = Unsqueeze(v, c)  z = Squeeze(w, c)  y = Relu(z)
    """
    assert cleaned(body) == {"Relu": 1}


def test_reshapes_merge_without_copying_the_wrong_extent(cleaned):
    body = f"{ints(a=[-1, 2], b=[0, 1, 2])} u = Reshape(x, a)  v = Reshape(u, b)  y = Relu(v)"
    assert cleaned(body) == {"Reshape": 1, "Relu": 1}


@pytest.mark.parametrize(
    ("start", "stop", "step", "kept"), [(0, 2**63 - 1, 1, 0), (-1, -(2**63), -1, 1), (0, 3, 1, 1)]
)
def test_only_a_whole_forward_slice_goes(cleaned, start, stop, step, kept):
    cut = ints(start=[start], stop=[stop], axis=[1], step=[step])
    assert cleaned(f"{cut} u = Slice(x, start, stop, axis, step)  y = Relu(u)")["Slice"] == kept


@pytest.mark.parametrize(("axis", "left"), [(0, 1), (-2, 2)])
def test_slices_of_different_axes_merge(cleaned, axis, left):
    body = f"""
        {ints(one=[1], end=[1000], axis=[axis])}
        u = Slice(x, one, end, one)  y = Slice(u, one, end, axis)
    """
    assert cleaned(body)["Slice"] == left


def test_a_foreign_operator_on_constants_is_computed_within_the_limit(cleaned):
    body = f"""
        {ints(shape=[600, 1, 1, 4])} axis = Constant<value = int64 {{0}}>()
        ones = ConstantOfShape<value = float[1] {{1}}>(shape)  ramp = CumSum(ones, axis)
        y = Mul(x, ramp)
    """
    assert cleaned(body, "float[?,?,?,?]") == {"Mul": 1}
    assert cleaned(body, "float[?,?,?,?]", spec="cleanup:max_bytes=1000")["CumSum"] == 1


def test_quantized_weights_stay_quantized(cleaned):
    body = """
        q = Constant<value = int8[4] {1, 2, 3, 4}>()  scale = Constant<value = float {0.5}>()
        w = DequantizeLinear(q, scale)  y = Mul(x, w)
    """
    assert cleaned(body)["DequantizeLinear"] == 1


def test_random_operators_stay(cleaned):
    body = """
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = RandomUniform<shape = [4]>()
        d = Sub(a, b)  y = Add(d, c)
    """
    left = cleaned(body, compare=False)
    assert (left["RandomNormalLike"], left["RandomUniform"]) == (2, 1)


def test_branches_are_cleaned_and_lose_unused_results(cleaned):
    branch = """{name} () => (float[?,?,?] {name}_unused, float[?,?,?] {name}_used) {{
        {name}_unused = Exp(other)
        {name}_a = {op}(x)  {name}_b = {op}(x)  {name}_used = Add({name}_a, {name}_b)
    }}"""
    body = f"""
        other = Tanh(x)  test = Greater(n, i1)
        unused, y = If(test) <
            then_branch = {branch.format(name="yes", op="Sin")},
            else_branch = {branch.format(name="no", op="Cos")}>
    """
    left = cleaned(EXTENTS + body)
    assert (left["Sin"], left["Cos"], left["Exp"], left["Tanh"]) == (1, 1, 0, 0)


def test_a_loop_body_is_cleaned(cleaned):
    body = """
        count = Constant<value = int64 {3}>()  one = Constant<value = float {1}>()
        y = Loop(count, "", x) <body = step (int64 i, bool go, float[N,L,4] v)
            => (bool again, float[N,L,4] out) {
            again = Identity(go)  same = Mul(v, one)  a = Sin(same)  b = Sin(v)  out = Add(a, b)
        }>
    """
    left = cleaned(body)
    assert (left["Loop"], left["Sin"], left["Mul"]) == (1, 1, 0)
