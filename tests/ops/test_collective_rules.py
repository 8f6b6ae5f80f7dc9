"""What the verifier makes of collectives. tests/distributed runs them."""

import pytest

import anfopt
from anfopt import ops
from anfopt.errors import AnfoptError, InputError, RankError
from anfopt.ir import parse, to_text
from anfopt.ir.printer import type_text

PAIR = 'group=Group{name="pair", ranks=(2, 3)}'


def graph(call):
    return parse(f"""
        graph $g(%x: f32[4, 3], %h: f16[2], %b: bool[2], %d: f32["n", 3]) {{
          %s = InitialState()
          %y = {call}
          return %y
        }}""")


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (f'CollectiveReduce{{{PAIR}, op="prod", root_id=3, ring_id=2}}(%x, %s)', "f32[4, 3]"),
        ("AllReduce{use_calc_stream=true}(%x, %d, %s)", '(f32[4, 3], f32["n", 3])'),
        (f"AllGather{{{PAIR}, axis=1}}(%x, %s)", "f32[4, 6]"),
        (f"AllGather{{{PAIR}}}(%d, %s)", 'f32["2*n", 3]'),
        (f"ReduceScatter{{{PAIR}}}(%x, %s)", "f32[2, 3]"),
        ("Broadcast{root_id=7}(%b, %s)", "bool[2]"),
        ("Send{peer=1}(%x, %s)", "AbstractState"),
        ("Receive{peer=1, result=i64[5]}(%s)", "i64[5]"),
    ],
)
def test_shapes_and_text(call, result):
    made = graph(call)
    assert type_text(made.output.abstract) == result
    assert parse(to_text(made)).output.callee == made.output.callee
    assert made.output.callee.has_effect and not made.output.callee.is_pure


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (f"CollectiveReduce{{{PAIR}}}(%x, %s)", "root_id 0 is not in group 'pair'"),
        ("Broadcast{root_id=-1}(%x, %s)", "root_id -1 is not in group"),
        (f"Send{{{PAIR}, peer=1}}(%x, %s)", "peer 1 is not in group"),
        ("AllReduce(%x, %h, %s)", "mix torch.float16 and torch.float32"),
        ("AllReduce(%b, %s)", "cannot reduce torch.bool"),
        ('AllReduce{op="mean"}(%x, %s)', "op must be one of sum, max, min, prod"),
        ("AllReduce(%x)", "last operand is a state"),
        ("AllReduce(%s)", "at least one tensor"),
        ("AllReduce{ring_id=-1}(%x, %s)", "ring_id"),
        ('AllReduce{group=Group{name="g", ranks=(1, 1)}}(%x, %s)', "lists a rank twice"),
        (f"ReduceScatter{{{PAIR}, axis=1}}(%x, %s)", "2 ranks do not divide the extent 3"),
        (f"ReduceScatter{{{PAIR}}}(%d, %s)", "do not divide the extent n"),
        (f"AllGather{{{PAIR}, axis=2}}(%x, %s)", "no axis 2"),
        ("AllGather(%x, %s)", "must list its ranks"),
        ("Receive{peer=0, result=f32[?]}(%s)", "fixed shape"),
        ("UpdateState(%x)", "takes a state"),
        ("ReduceGradient(%b)", "has no gradient"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(AnfoptError, match=message):
        graph(call)


def test_the_count_rule():
    four = ops.Group("four", (0, 1, 2, 3))
    for op in (ops.AllReduce(), ops.Broadcast(), ops.CollectiveReduce()):
        assert op.offsets([480, 481, 4, 5 << 30]) == [0, 512, 1536, 2048, (5 << 30) + 2560]
    assert ops.AllGather(group=four).offsets([480, 481]) == [0, 480, 961]
    assert ops.ReduceScatter(group=four).offsets([480, 16]) == [0, 120, 124]


@pytest.mark.parametrize("call", ["AllReduce(%x, %s)", "ReduceGradient(%x)"])
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_they_save_only_to_anf(tmp_path, call, suffix):
    with pytest.raises(InputError, match=r"'y' is a collective .* saves only to \.anf"):
        anfopt.save(graph(call), tmp_path / f"m{suffix}")
    assert not list(tmp_path.iterdir())
    anfopt.save(graph(call), tmp_path / "m.anf")
    assert to_text(anfopt.load(tmp_path / "m.anf")) == to_text(graph(call))


def test_running_needs_a_process_group():
    with pytest.raises(RankError, match="torchrun"):
        anfopt.to_module(graph("AllReduce(%x, %s)"))


def test_the_default_passes_keep_every_effect_in_order():
    source = parse("""
        weight @w: f32[2, 2, 3, 3]
        graph $g(%x: f32[1, 2, 64, 8]) {
          %s = InitialState()
          %unused = AllReduce(%x, %s)
          %s1 = UpdateState(%s, %unused)
          %twin = AllReduce(%x, %s1)
          %s2 = UpdateState(%s1, %twin)
          %constant = Broadcast(@w, %s2)
          %s3 = UpdateState(%s2, %constant)
          %sent = Send{peer=1}(%x, %s3)
          %s4 = UpdateState(%s3, %sent)
          %r = Pointwise{fn="relu"}(%twin)
          %y = Depend(%r, %s4)
          return (%y)
        }""")
    result = anfopt.optimize(
        source, strategy={"version": 1, "regions": [{"axis": "H", "parts": 4}]}
    )
    names = [n.name for n in result.graph.cnodes() if isinstance(n.callee, ops.Collective)]
    assert names == ["unused", "twin", "constant", "sent"]
