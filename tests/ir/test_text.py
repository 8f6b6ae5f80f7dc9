import contextlib
import math

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anfopt import ir
from anfopt.ir import CNode, FuncGraph, Parameter, ParseError, parse, to_text, weight_names
from anfopt.testing import assert_equivalent, graphs

names = st.text(st.characters(exclude_categories=()), max_size=6) | st.sampled_from(
    ["w", "w~2", '"w"', "a#b", "return", "1", "a\r\nb"]
)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | names
shapes = st.none() | st.lists(st.none() | st.integers(0, 9) | names, max_size=3).map(tuple)
abstracts = st.recursive(
    st.builds(ir.AbstractTensor, st.sampled_from([torch.bool, torch.complex64]), shapes)
    | st.builds(ir.AbstractScalar, st.just("int"), st.none() | names)
    | st.builds(ir.AbstractOpaque, names)
    | st.just(ir.AbstractState()),
    lambda items: st.lists(items, max_size=3).map(lambda x: ir.AbstractTuple(tuple(x))),
    max_leaves=4,
)


@attrs.frozen
class Tagged(ir.Primitive):
    payload: object = 0

    def infer(self, inputs):
        return inputs[0]


def described(root):
    """Everything that the text form must keep, without going through the printer."""
    numbers, facts = {}, []

    def number(thing):
        return numbers.setdefault(thing, len(numbers))

    for graph in root.graphs():
        facts.append((number(graph), graph.name, graph.attrs))
        for node in (*graph.parameters, *graph.cnodes(), graph.return_node):
            facts.append((number(node), node.name))
            if node is not graph.return_node:
                facts.append(
                    (node.abstract, getattr(node, "origins", 0), getattr(node, "device", 0))
                )
            for arg in getattr(node, "inputs", ()):
                if isinstance(arg, ir.ValueNode):
                    facts.append(number(arg.value) if ir.graph_of(arg) else repr(arg.value))
                else:
                    facts.append((number(arg), arg.name, ir.weight_of(arg)))
    return facts


@given(graphs(), st.data())
def test_random_graphs_round_trip_under_any_names(graph, data):
    graph.name, graph.attrs = data.draw(names), {"note": [data.draw(st.text()), 1.5, None]}
    for node in (*graph.parameters, *graph.cnodes(), *graph.weights().values()):
        node.name = data.draw(names)
        if isinstance(node, CNode):
            node.origins = tuple(data.draw(st.lists(names, max_size=2)))
            node.device = data.draw(st.none() | names)
    text = to_text(graph).encode().decode()
    back = parse(text, weight_names(graph))
    assert described(back) == described(graph)
    assert to_text(back) == text
    assert_equivalent(graph, back)


nested = st.recursive(
    scalars | abstracts | st.just(torch.int8),
    lambda items: st.lists(items, max_size=3).map(tuple) | st.builds(Tagged, items),
    max_leaves=6,
)


@settings(max_examples=3 * settings().max_examples)
@given(abstracts, nested, scalars)
def test_any_abstract_attribute_and_constant_round_trips(abstract, payload, constant):
    x = Parameter("x", abstract)
    graph = FuncGraph("g", [x], CNode(Tagged(payload), [x, ir.ValueNode(constant)]))
    assert described(parse(to_text(graph))) == described(graph)


@pytest.mark.parametrize("payload", [0.0, -0.0, False, math.nan, -math.inf, 1e-300])
def test_a_value_that_only_equals_the_default_is_printed(payload):
    x = Parameter("x", ir.AbstractState())
    back = parse(to_text(FuncGraph("g", [x], CNode(Tagged(payload), [x]))))
    assert repr(back.output.callee.payload) == repr(payload)


def test_a_foreign_operator_round_trips():
    graph = parse("""
        graph $g(%x: f32[2, 3]) {
          %y = Foreign{"aten", "cumsum.default", (Operand{0}, -1), (("dtype", f64),), f64[2, 3]}(%x)
          return %y
        }""")
    assert_equivalent(parse(to_text(graph)), lambda x: x.cumsum(-1, dtype=torch.float64))


TEXT = """\
weight @w: f32[2, 3, 3]  # a comment
weight @twin = @w
graph $f(%p: f32[1, 3, n]) { %y = Conv{(1,), ((1, 1),), dilation=(1,)}(%p, @w) return %y }
graph $f~2(%x: float32[1, 3, 8]) {
  attrs {"a": "#"}  # another
  %late = Pointwise{"clamp"}(%x, -inf, 6) from ("b", "c") on "cuda:0"
  %early = $f(%x)
  return (%early, %late, @twin, none)
}
"""


def test_handwritten_text():
    graph = parse(TEXT)
    late, early, _ = graph.cnodes()
    assert (late.origins, late.device, early.origins) == (("b", "c"), "cuda:0", ("early",))
    assert early.tensor.shape == (1, 2, "n")
    assert (graph.name, graph.attrs, list(weight_names(graph))) == ("f", {"a": "#"}, ["w"])
    assert described(parse(to_text(graph), weight_names(graph))) == described(graph)
    assert "groups" not in to_text(graph)
    assert_equivalent(graph, parse(TEXT))


@pytest.mark.parametrize("end", ["\r\n", "\r", " \t\n\n"])
def test_line_ends_and_a_byte_order_mark_change_nothing(end):
    assert to_text(parse("\ufeff" + TEXT.replace("\n", end))) == to_text(parse(TEXT))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight @w", "anf 3 weight @w", "line 1, column 5: this is version 3"),
        ("Conv{", "Cnov{", "line 3, column 35: unknown .* did you mean Conv"),
        ("dilation=", "dilaton=", "line 3, column 57: .* did you mean dilation"),
        ("dilation=(1,)", "dilation=(1.0,)", r"must be tuple\[int, ...\]"),
        ("dilation=(1,)", "dilation=(true,)", "must be tuple"),
        ("((1, 1),)", "((1, 1, 1),)", "attribute 'pads' of Conv must be"),
        (", dilation=(1,)", "", "Conv needs the attribute 'dilation'"),
        ("dilation=", "stride=", "given twice"),
        ("Conv{", "ConvBase{", "line 3, column 35: ConvBase cannot take"),
        ("%early = $f(%x)", "%late = $f(%x)", "line 7, column 3: '%late' is defined twice"),
        ("$f(%x)", "$f(%p)", "line 7, column 15: '%p' is not defined"),
        ("$f(%x)", "$f~2(%x)", "not defined above"),
        ("$f(%x)", "$f(%x, %x)", "takes 1 arguments, not 2"),
        ("$f(%x)", "$f(%x) : f64[1, 2, 8]", "the result is f32"),
        ("$f(%x)", "%x(%x)", "expected an operator"),
        ('"cuda:0"', '"cuda:0', "line 6, column 62: a string has"),
        ('{"a": "#"}', "{a}", "line 5, column 3: attrs must be a JSON object"),
        ("attrs {", "attrs1 {", "line 5, column 3: expected 'attrs"),
        ("f32[2, 3, 3]", "f32[2, 3, ?]", "fixed shape"),
        ("none)\n}", "none)", "found the end of the text"),
        ("-inf", "9" * 5000, "expected a value"),
        ("-inf", "(" * 5000, "nest more than 32"),
        ('"#"', "[" * 100_000, "attrs must be a JSON object"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_name_the_place_and_the_cause(old, new, message):
    with pytest.raises(ParseError, match=message):
        parse(TEXT.replace(old, new))


def test_text_past_the_limits_is_refused():
    doubling = " ".join(f"%t{i + 1} = MakeTuple(%t{i}, %t{i})" for i in range(30))
    with pytest.raises(ParseError, match="100,000 items"):
        parse(f"graph $g(%t0: f32[1]) {{ {doubling} return %t30 }}")
    calling = " ".join(f"graph $g{i + 1}() {{ %y = $g{i}() return %y }}" for i in range(40))
    with pytest.raises(ParseError, match="more than 32 deep"):
        parse("graph $g0() { return 1 }" + calling)
    with pytest.raises(ParseError, match="longer than"):
        parse(" " * (65 << 20))


def test_stored_weights_must_match_their_declarations():
    with pytest.raises(ParseError, match="'w' is not among the stored weights"):
        parse(TEXT, {})
    with pytest.raises(ParseError, match=r"stored as f32\[2\]"):
        parse(TEXT, {"w": ir.Weight.of(torch.ones(2))})


@settings(max_examples=10 * settings().max_examples)
@given(
    st.integers(0, len(TEXT)), st.integers(0, 6), st.text('(){}[]"\\,=%@$~-.1e\u00b2 ', max_size=2)
)
def test_damaged_text_is_a_parse_error_or_a_valid_graph(at, dropped, added):
    with contextlib.suppress(ParseError):
        ir.verify(parse(TEXT[:at] + added + TEXT[at + dropped :]))


@pytest.mark.parametrize(
    ("version", "name", "clauses", "is_split"),
    [
        ("anf 1", "conv_parallel0", 'from ("conv")', True),
        ("anf 1", "Loop_conv_parallel", "from ()", True),
        ("anf 1", "in_parallel", "", False),
        ("anf 1", "in_parallel_parallel0", 'from ("in_parallel")', True),
        ("anf 2", "conv_parallel0", 'from ("conv")', False),
        ("anf 2", "part", 'on "cpu" split', True),
        ("", "part", "split", True),
    ],
)
def test_only_version_1_reads_a_split_from_the_name(version, name, clauses, is_split):
    call = f'%{name} = Pointwise{{"neg"}}(%x) {clauses}'
    graph = parse(f"{version}\ngraph $main(%x: f32[1]) {{\n{call}\nreturn %{name}\n}}")
    for each in (graph, graph.clone(), parse(to_text(graph))):
        assert each.output.is_split is is_split
