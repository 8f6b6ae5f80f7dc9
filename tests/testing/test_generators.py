import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from anfopt.errors import InputError
from anfopt.ir import Weight, parse, verify
from anfopt.ops import node_type
from anfopt.testing import assert_equivalent, assert_local, graphs, strategies
from anfopt.testing.layers import LAYERS


def test_graphs_are_well_formed_and_varied():
    seen = set()

    def collect(graph):
        verify(graph)
        nodes = graph.cnodes()[:-1]
        assert len({node.origins for node in nodes}) == len(nodes)
        weights = [arg for node in nodes for arg in node.args if getattr(arg, "default", None)]
        seen.update(node_type(node).rstrip("123D") for node in nodes)
        seen.update([graph.parameters[0].tensor.dtype, graph.parameters[0].tensor.rank])
        seen.add("shared" if len(set(weights)) < len(weights) else "unshared")
        seen.add("several" if len(graph.output.args) > 1 else "one")
        seen.add("tall" if graph.parameters[0].tensor.sizes[2] > 60 else "short")

    settings(max_examples=100)(given(graphs())(collect))()
    for layer in LAYERS:  # each alone, so that none depends on the luck of the seed
        settings(max_examples=12)(given(graphs(dims=[2], layers=[layer], max_layers=2))(collect))()
    wanted = {"Conv", "DepthwiseConv", "ConvTranspose", "MaxPool", "AvgPool", "BatchNorm", "Pad"}
    wanted |= {"Upsample", "PixelShuffle", "Slice", "Permute", "Reshape", "Concat", "Add", "Cast"}
    wanted |= {torch.float16, torch.bfloat16, torch.float32, torch.float64, 3, 4, 5}
    assert wanted | {"shared", "several", "tall"} <= seen


@given(graphs(dims=[1], dtypes=[torch.float64], layers=["max_pool"], tall=True))
def test_options_narrow_the_graphs(graph):
    assert {node.type_name for node in graph.cnodes()} == {"MaxPool1D", "MakeTuple"}
    assert graph.parameters[0].tensor.dtype == torch.float64
    assert graph.parameters[0].tensor.sizes[2] >= 32


def test_an_unknown_layer_is_refused():
    with pytest.raises(InputError, match="no layer is named 'cnov'"):
        graphs(layers=["cnov"])


def test_a_module_cannot_be_planted():
    with pytest.raises(InputError, match="not a ReLU"):
        graphs(plant=torch.nn.ReLU())


@pytest.mark.parametrize("kind", ["ops", "nodes", "regions"])
def test_each_kind_of_entry_is_drawn_unless_switched_off(kind):
    graph = parse("""
        weight @w: f32[2, 2, 3]
        graph $main(%x: f32[1, 2, 20]) {
          %a = Conv{(1,), ((1, 1),), (1,)}(%x, @w)
          %b = Conv{(1,), ((1, 1),), (1,)}(%a, @w)
          return %b
        }""")
    assert getattr(find(strategies(graph), lambda s: getattr(s, kind)), kind)

    @given(st.data())
    def never(data):
        assert not getattr(data.draw(strategies(graph, **{kind: False})), kind)

    never()


def scaled(factor):
    return parse(f'graph $g(%x: f32[4, 4]) {{ %y = Pointwise{{"mul"}}(%x, {factor}) return %y }}')


def test_a_zero_must_be_exact_unless_terms_cancel_to_make_it():
    text = """
        weight @w: f32[1]
        graph $g(%x: f32[1, 1, 9]) {
          %a = Pointwise{"add"}(%x, @w)
          %c = Pointwise{"sub"}(%a, 0.5)
          return %c
        }"""
    cancelling = parse(text, {"w": Weight.of(torch.tensor([0.5]))})
    assert_local(cancelling, lambda x: x + 1e-9, [0.0])
    with pytest.raises(AssertionError, match=r"should be 0\.0"):
        assert_local(scaled(1.0), lambda x: x + 1e-9, [0.0])


def test_assert_equivalent_draws_the_line_at_the_tolerance():
    assert_equivalent(scaled(1.0), scaled(1.00005))
    assert_equivalent(scaled(2.0), lambda x: [x.mul_(2)])
    with pytest.raises(AssertionError, match="output 0: relative error"):
        assert_equivalent(scaled(1.0), scaled(1.0002))
    assert_equivalent(scaled(1.0), scaled(2.0), [torch.zeros(4, 4)])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: x[:2], "shape"),
        (lambda x: x.double(), "dtype"),
        (lambda x: (x, x), "there are 2, not 1"),
        (lambda x: x * torch.nan, "NaNs"),
        (lambda x: x / 0, "infinities"),
        (lambda x: None, "NoneType"),
    ],
)
def test_assert_equivalent_names_the_difference(other, message):
    with pytest.raises(AssertionError, match=message):
        assert_equivalent(scaled(1.0), other)
