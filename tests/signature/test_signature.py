import pytest
import torch
from torch.export import Dim

from anfopt.errors import InputError, ModelError
from anfopt.formats import from_torch
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter
from anfopt.ir.symbolic import value_of
from anfopt.ops import Pointwise
from anfopt.signature.model import Signature, example_inputs

A, B = torch.ones(6, 3), torch.ones(13, dtype=torch.int64)


class Model(torch.nn.Module):
    def forward(self, pair, *, mode):
        return {"sum": pair["a"].sum(), "rest": [pair["b"] + 1]}


@pytest.fixture(scope="module")
def graph():
    n = Dim("n", min=4, max=9)
    dynamic = {"pair": {"a": {0: n}, "b": {0: 2 * n + 1}}, "mode": None}
    return from_torch(Model(), ({"a": A, "b": B},), {"mode": "fast"}, dynamic)


def test_calls_flatten_and_unflatten(graph):
    signature = Signature.of(graph)
    for args, kwargs in [
        (({"b": B, "a": A},), {"mode": "fast"}),
        ((), {"mode": "fast", "pair": {"a": A, "b": B}}),
    ]:
        a, b, mode = signature.flatten(args, kwargs)
        assert a is A and b is B and mode == "fast"
    assert signature.unflatten_outputs([1, 2]) == {"sum": 1, "rest": [2]}
    assert signature.output_names == ["sum", "rest_0"]


@pytest.mark.parametrize(
    ("pair", "kwargs", "message"),
    [
        ({"a": A, "b": B}, {}, "'mode' is missing"),
        ({"a": A, "b": B}, {"mod": "fast"}, "'mod' is unknown"),
        ({"a": A, "b": B}, {"mode": "slow"}, "fixed to 'fast'"),
        ({"a": A}, {"mode": "fast"}, "must have the keys"),
        ([A, B], {"mode": "fast"}, "must be a dict"),
        ({"a": 1, "b": B}, {"mode": "fast"}, "must be a tensor"),
        ({"a": A.double(), "b": B}, {"mode": "fast"}, "must be torch.float32"),
        ({"a": A[:, :2], "b": B}, {"mode": "fast"}, "must have shape"),
        ({"a": A[:3], "b": B[:7]}, {"mode": "fast"}, "at least 4"),
        ({"a": A, "b": B[:11]}, {"mode": "fast"}, "such as 13"),
    ],
)
def test_bad_calls(graph, pair, kwargs, message):
    with pytest.raises(InputError, match=message):
        Signature.of(graph).flatten((pair,), kwargs)


def test_example_inputs_are_legal_and_seeded(graph):
    flat = example_inputs(graph)
    Signature.of(graph).check(flat)
    assert flat[0].equal(example_inputs(graph)[0])
    assert not flat[0].equal(example_inputs(graph, seed=1)[0])


def test_a_graph_without_a_signature():
    x = Parameter("x", AbstractTensor(torch.float16, (4000, None)))
    graph = FuncGraph("main", [x], CNode(Pointwise("relu"), [x]))
    (data,) = example_inputs(graph)
    assert data[-500:].float().mean() - data[:500].float().mean() > 1
    signature = Signature.of(graph)
    assert signature.flatten((data,), {})[0] is data
    assert (signature.unflatten_outputs([7]), signature.output_names) == (7, ["output"])
    graph.attrs["signature"] = signature.to_json() | {"version": 2}
    with pytest.raises(ModelError, match="version 2"):
        Signature.of(graph)


def test_expressions_are_only_arithmetic():
    assert value_of("Max(1, (s0 - 1) // 2) + 1", {"s0": 65}) == 33
    for text in ("s1 + 1", "print(1)", "9 ** 9 ** 9", "1 // 0", "batch size"):
        assert value_of(text, {"s0": 65}) is None
