import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from anfopt.errors import PassError, StrategyError
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    to_text,
    verify,
)
from anfopt.ops import Concat, Conv, ConvBase, ConvTranspose, Pointwise, Refusal, evaluate
from anfopt.passbase import PassContext
from anfopt.passes import OperatorInfo, OperatorInfoFactory, ParallelPass, SplitOpKey
from anfopt.strategy.file import load_strategy

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10, torch.float16: 2e-2, torch.bfloat16: 2e-2}
LAYERS = {
    False: [torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d],
    True: [torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d],
}


def call(layer, x, name="conv"):
    pads = tuple((p, p - q) for p, q in zip(layer.padding, layer.output_padding, strict=True))
    op = (ConvTranspose if layer.transposed else Conv)(
        layer.stride, pads, layer.dilation, layer.groups
    )
    weights = [Parameter.weight(f"{name}.{key}", value) for key, value in layer.named_parameters()]
    return CNode(op, [x, *weights], origins=(name,))


def chain(shape, layers):
    node = x = Parameter("x", AbstractTensor(next(iter(layers.values())).weight.dtype, shape))
    for name, layer in layers.items():
        node = call(layer, node, name)
    return FuncGraph("model", [x], node)


def apply(graph, options=None, **strategy):
    context = PassContext(load_strategy(strategy))
    changed = ParallelPass(**options or {}).run(FuncGraphManager(graph), context)
    verify(graph)
    return changed, context.report


def convs(graph):
    return [node for node in graph.cnodes() if isinstance(node.callee, ConvBase)]


def sloped(shape, dtype=torch.float32):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (noise + torch.linspace(-1, 2, noise.numel()).view(shape)).to(dtype)


def assert_same(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    error = (got.double() - want.double()).abs().max()
    assert error <= TOLERANCE[want.dtype] * want.double().abs().max()


def split_and_compare(layer, shape, entry):
    graph = chain(shape, {"conv": layer})
    weights = set(graph.weights())
    assert apply(graph, nodes={"conv": entry})[0]
    x = sloped(shape, layer.weight.dtype)
    assert_same(evaluate(graph, [x]), layer(x))
    assert set(graph.weights()) == weights
    assert all("_parallel" in n.name and n.origins == ("conv",) for n in graph.cnodes())
    text = to_text(graph)
    assert not apply(graph, nodes={"conv": entry})[0]
    assert to_text(graph) == text
    return graph


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rank", "axis"),
    [(rank, axis) for rank in (1, 2, 3) for axis in ("N", "CIN", "COUT", *"WHD"[:rank])],
)
def test_every_axis_rank_and_dtype_equals_torch(rank, axis, transposed, dtype):
    for groups in (1, 3, 6):
        layer = LAYERS[transposed][rank - 1](6, 12, 3, 2, 1, groups=groups, dtype=dtype)
        graph = split_and_compare(
            layer, (3, 6, *(7, 8, 9)[:rank]), {"axis": axis, "ratio": [1, 3, 2]}
        )
        assert len(convs(graph)) >= 3


@settings(max_examples=250, deadline=None, derandomize=True)
@given(st.data())
def test_any_geometry_equals_torch(data):
    rank, transposed = data.draw(st.integers(1, 2)), data.draw(st.booleans())
    kernel, stride, dilation, padding, sizes = (
        data.draw(st.tuples(*[st.integers(lo, hi)] * rank))
        for lo, hi in [(1, 4), (1, 4), (1, 3), (0, 5), (1, 14)]
    )
    groups, cin, cout = (data.draw(st.integers(1, 4)) for _ in range(3))
    options = {"dilation": dilation, "groups": groups, "bias": data.draw(st.booleans())}
    if transposed:
        options["output_padding"] = tuple(data.draw(st.integers(0, s - 1)) for s in stride)
    layer = LAYERS[transposed][rank - 1](
        cin * groups, cout * groups, kernel, stride, padding, **options, dtype=torch.float64
    )
    shape = (2, cin * groups, *sizes)
    try:
        out = layer(torch.zeros(shape, dtype=torch.float64)).shape
    except RuntimeError:
        assume(False)
    assume(min(out) > 0)
    extents = {"CIN": groups if groups > 1 else cin, "COUT": out[1], "N": 2}
    extents |= zip("WH"[:rank], out[::-1], strict=False)
    axis = data.draw(st.sampled_from(list(extents)))
    ratio = data.draw(st.lists(st.integers(1, 50), min_size=1, max_size=extents[axis]))
    split_and_compare(layer, shape, {"axis": axis, "ratio": ratio})


@pytest.mark.parametrize(
    ("ratio", "rows"),
    [([1000, 3000], [3, 9]), ([1, 1, 1, 1, 1], [3, 2, 3, 2, 2]), ([10**9, 1, 1], [10, 1, 1])],
)
def test_the_ratio_divides_the_output(ratio, rows):
    layer = torch.nn.Conv2d(2, 2, 3, 2, 1)
    graph = split_and_compare(layer, (1, 2, 24, 5), {"axis": "H", "ratio": ratio})
    assert [conv.tensor.dims[2] for conv in convs(graph)] == rows


@pytest.mark.parametrize("transposed", [False, True])
def test_cout_honours_the_ratio_inside_groups(transposed):
    layer = LAYERS[transposed][1](3, 12, 3, groups=3)
    entry = {"axis": "COUT", "ratio": [1, 9, 2], "devices": ["cpu", "cuda:0", "cuda:1"]}
    graph = split_and_compare(layer, (1, 3, 5, 5), entry)
    shares = itertools.groupby(convs(graph), lambda conv: conv.device)
    assert [sum(conv.tensor.dims[1] for conv in part) for _, part in shares] == [1, 9, 2]


def test_grouped_cin_falls_on_group_borders():
    layer = torch.nn.Conv2d(12, 6, 3, groups=3)
    graph = split_and_compare(layer, (1, 12, 5, 5), {"axis": "CIN", "parts": 2})
    assert [conv.args[0].tensor.dims[1] for conv in convs(graph)] == [8, 4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cin_partial_sums_neither_overflow_nor_cancel_in_half_types(dtype):
    layer = torch.nn.Conv1d(4, 1, 1, dtype=dtype)
    layer.weight.data = torch.tensor([512, 1, -512, 1], dtype=dtype).view(1, 4, 1)
    layer.bias.data.fill_(2)
    graph = chain((1, 4, 3), {"conv": layer})
    apply(graph, ops={"Conv1D": {"axis": "CIN", "parts": 2}})
    x = torch.tensor([512, 1, 512, 3], dtype=dtype).view(1, 4, 1).expand(1, 4, 3)
    assert_same(evaluate(graph, [x]), torch.full((1, 1, 3), 6, dtype=dtype))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("tile", "count"), [({"H": 5, "W": 4}, 9), ({"CIN": 3, "H": 8}, 4), ({"COUT": 1, "N": 1}, 6)]
)
def test_tiles(tile, count, transposed):
    layer = LAYERS[transposed][1](4, 3, 3, padding=1)
    assert len(convs(split_and_compare(layer, (2, 4, 11, 9), {"tile": tile}))) == count


@pytest.mark.parametrize("axis", ["N", "H"])
def test_resnet_stem(axis):
    split_and_compare(torch.nn.Conv2d(3, 8, 7, 2, 3), (4, 3, 33, 33), {"axis": axis, "parts": 4})


def test_halos_reach_past_the_nearest_part():
    layer = torch.nn.Conv2d(2, 2, 3, padding=3, dilation=3)
    split_and_compare(layer, (1, 2, 5, 5), {"axis": "H", "parts": 4})


@pytest.mark.parametrize("axis", ["H", "W", "CIN", "COUT"])
def test_grouped_conv_transpose_with_output_padding(axis):
    layer = torch.nn.ConvTranspose2d(8, 12, 3, 2, 1, output_padding=1, groups=2)
    split_and_compare(layer, (1, 8, 7, 6), {"axis": axis, "parts": 2})


def test_sixteen_tiles_store_the_weights_once():
    graph = split_and_compare(torch.nn.Conv2d(2, 4, 3), (1, 2, 40, 9), {"axis": "H", "parts": 16})
    assert (len(convs(graph)), len(graph.weights())) == (16, 2)


@pytest.mark.parametrize(("axis", "merge"), [("H", "Concat"), ("CIN", "AddN")])
def test_names(axis, merge):
    graph = split_and_compare(torch.nn.Conv2d(2, 2, 1), (1, 2, 4, 4), {"axis": axis, "parts": 2})
    assert [conv.name for conv in convs(graph)] == ["conv_parallel0", "conv_parallel1"]
    assert convs(graph)[0].args[0].name == "Split_conv_parallel_input"
    assert graph.output.name == f"{merge}_conv_parallel"


def rows(count):
    return {"axis": "H", "parts": count}


def parts_by_origin(graph):
    return {
        key: len(list(run)) for key, run in itertools.groupby(c.origins[0] for c in convs(graph))
    }


def test_exact_name_then_first_glob_then_type():
    names = ["a.x", "a.y", "a.z", "b[0]", "b0", "in_parallel", "dw"]
    layers = {name: torch.nn.Conv2d(2, 2, 1, groups=1 + (name == "dw")) for name in names}
    graph = chain((1, 2, 8, 2), layers)
    nodes = {"*.z": None, "a.*": rows(3), "*.y": rows(7), "a.x": rows(4), "b[0]": rows(5)}
    strategy = {"nodes": nodes, "ops": {"Conv2D": rows(2), "DepthwiseConv2D": rows(6)}}
    apply(graph, **strategy)
    assert parts_by_origin(graph) == dict(zip(names, [4, 3, 1, 5, 2, 2, 6], strict=True))
    assert not apply(graph, **strategy)[0]


def test_nodes_in_a_region_are_left_alone():
    graph = chain((1, 2, 8, 2), {name: torch.nn.Conv2d(2, 2, 1) for name in "abc"})
    apply(graph, nodes={"*": rows(2)}, regions=[{"from": "b"}])
    assert parts_by_origin(graph) == {"a": 2, "b": 1, "c": 1}


def test_devices_come_from_the_entry_then_the_file():
    def placed(**file):
        graph = chain((1, 2, 8, 2), {name: torch.nn.Conv2d(2, 2, 1) for name in "ab"})
        apply(graph, nodes={"a": rows(3) | {"devices": ["cuda:1", "cpu"]}, "b": rows(2)}, **file)
        return [conv.device for conv in convs(graph)]

    assert placed() == ["cuda:1", "cpu", "cuda:1", None, None]
    assert placed(devices=["cuda:0"]) == ["cuda:1", "cpu", "cuda:1", "cuda:0", "cuda:0"]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (rows(5), "5 parts of an extent of 4"),
        ({"axis": "D", "parts": 2}, "no axis D"),
        ({"axis": "CIN", "parts": 3}, "3 parts of 2 groups"),
        ({"tile": {"CIN": 3}}, "would cut groups"),
        ({"tile": {"CIN": 2, "COUT": 2}}, "not both"),
        ({"axis": "W", "parts": 2}, r"--shape x=1x4x4x\?"),
    ],
)
def test_a_refusal_changes_nothing_and_is_an_error_only_by_exact_name(entry, reason):
    layers = {"first": torch.nn.Conv2d(4, 4, 1), "conv": torch.nn.Conv2d(4, 4, 1, groups=2)}
    graph = chain((1, 4, 4, "s0"), layers)
    before = graph.cnodes(), to_text(graph)
    for strategy in (
        {"nodes": {"first": None}, "ops": {"Conv2D": entry}},
        {"nodes": {"c*": entry}},
    ):
        changed, report = apply(graph, **strategy)
        (refusal,) = report.refusals
        assert not changed and refusal.node == "conv"
        assert reason.replace("\\", "") in refusal.detail
    with pytest.raises(StrategyError, match=f"cannot split 'conv'.*{reason}"):
        apply(graph, nodes={"first": rows(2), "conv": entry})
    assert (graph.cnodes(), to_text(graph)) == before


@pytest.mark.parametrize("axis", ["H", "CIN", "COUT"])
def test_other_axes_stay_dynamic(axis):
    layer = torch.nn.Conv2d(4, 4, 3, 2, 1)
    graph = chain(("n", 4, 9, "w"), {"conv": layer})
    graph.output.abstract = abstract = graph.output.tensor.resized(3, "(w + 1)//2")
    apply(graph, nodes={"conv": {"axis": axis, "parts": 2}})
    assert graph.output.abstract == abstract
    for x in (sloped((1, 4, 9, 64)), sloped((3, 4, 9, 65))):
        assert_same(evaluate(graph, [x]), layer(x))


def test_a_glob_that_matches_no_convolution_is_reported():
    x = Parameter("x", AbstractTensor(torch.float32, (1, 2, 4, 4)))
    graph = FuncGraph("model", [x], CNode(Pointwise("relu"), [x], origins=("act",)))
    (refusal,) = apply(graph, nodes={"a*": rows(2)})[1].refusals
    assert "matches no convolution" in refusal.detail


def test_several_users():
    layer, x = torch.nn.Conv2d(2, 2, 3), sloped((1, 2, 6, 6))
    parameter = Parameter("x", AbstractTensor.of(x))
    conv = call(layer, parameter)
    graph = FuncGraph(
        "m", [parameter], CNode(MakeTuple(), [conv, CNode(Pointwise("relu"), [conv])])
    )
    changed, report = apply(graph, {"single_user_only": True}, ops={"Conv2D": rows(2)})
    assert not changed and "2 users" in report.refusals[0].detail
    assert apply(graph, ops={"Conv2D": rows(2)})[0] and len(convs(graph)) == 2
    for got, want in zip(evaluate(graph, [x]), (layer(x), F.relu(layer(x))), strict=True):
        assert_same(got, want)


def test_a_convolution_in_a_called_graph_is_split():
    layer, x = torch.nn.Conv2d(2, 2, 3), sloped((1, 2, 6, 6))
    inner, parameter = chain(x.shape, {"conv": layer}), Parameter("x", AbstractTensor.of(x))
    graph = FuncGraph("outer", [parameter], CNode(inner, [parameter]))
    apply(graph, nodes={"conv": rows(2)})
    assert len(convs(inner)) == 2
    assert_same(evaluate(graph, [x]), layer(x))


@pytest.fixture
def register():
    key = SplitOpKey("Conv2D", torch.float32, is_depthwise=True)
    yield lambda info: OperatorInfoFactory.register(key, info)
    OperatorInfoFactory.unregister(key)
    assert OperatorInfoFactory.find(key).__name__ == "ConvInfo"


def depthwise_then_plain():
    layers = {"dw": torch.nn.Conv2d(2, 2, 1, groups=2), "plain": torch.nn.Conv2d(2, 2, 1)}
    return chain((1, 2, 4, 4), layers)


def test_a_registered_info_takes_its_key_only_and_is_marked(register):
    class Whole(OperatorInfo):
        def split(self):
            return CNode(Concat(0), [CNode(self.node.callee, self.node.args)])

    register(Whole)
    graph = depthwise_then_plain()
    assert apply(graph, nodes={"*": rows(2)})[0]
    assert parts_by_origin(graph) == {"dw": 1, "plain": 2}
    assert not apply(graph, nodes={"*": rows(2)})[0]


def test_a_registered_info_may_refuse_but_not_change_the_shape(register):
    class Never(OperatorInfo):
        def split(self):
            raise Refusal("too small")

    class Doubles(OperatorInfo):
        def split(self):
            return CNode(Concat(0), [self.node.args[0]] * 2)

    register(Never)
    assert apply(depthwise_then_plain(), nodes={"*": rows(2)})[1].refusals[0].detail == "too small"
    register(Doubles)
    with pytest.raises(PassError, match=r"Doubles\.split must return"):
        apply(depthwise_then_plain(), nodes={"*": rows(2)})


def test_a_key_that_no_node_has_is_refused():
    with pytest.raises(PassError, match="no node has"):
        OperatorInfoFactory.register(SplitOpKey("DepthwiseConv2D", torch.float32), OperatorInfo)
