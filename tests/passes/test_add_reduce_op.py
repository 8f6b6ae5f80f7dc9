import pytest
import torch

import anfopt
from anfopt import ops
from anfopt.cli import main
from anfopt.errors import AnfoptError
from anfopt.ir import FuncGraphManager, parse, to_text
from anfopt.passes import AddReduceOp
from anfopt.signature.model import example_inputs
from anfopt.testing import assert_equivalent

TEXT = """
weight @scale: f32[1, 2, 1, 1]
weight @bn.mean: f32[2]
weight @bn.var: f32[2]
weight @bn.weight: f32[2]
weight @bn.training: f32[2]
graph $g(%x: f32[1, 2, 32, 4]) {
  %mul = Pointwise{fn="mul"}(%x, @scale) on "cpu"
  %bn = BatchNorm(%mul, @bn.mean, @bn.var, @bn.weight, @bn.training) from ("bn", "alias")
  %twice = Pointwise{fn="add"}(%mul, %mul)
  %mask = Pointwise{fn="gt"}(%x, 0)
  return (%bn, %mul, %twice, %mask)
}"""


def reduced(roots, *more, graph=None, **options):
    passes = [AddReduceOp(roots, **options), *more]
    return anfopt.optimize(graph or parse(TEXT), passes=passes).graph


@pytest.mark.parametrize(
    ("direction", "kind"), [("backward", ops.ReduceGradient), ("forward", ops.CollectiveReduce)]
)
def test_it_takes_over_every_user(direction, kind):
    graph = reduced({"mul": 1, "scale": 0}, direction=direction)
    nodes, manager = {node.name: node for node in graph.cnodes()}, FuncGraphManager(graph)
    old, new = nodes["mul"], nodes["ncclreduce_mul"]
    assert new.callee == kind(root_id=1) and nodes["ncclreduce_scale"].callee == kind(root_id=0)
    assert (new.abstract, new.origins, new.device) == (old.abstract, ("mul",), "cpu")
    assert manager.users(old) == [new] and graph.output.args[1] is new
    assert nodes["twice"].args == (new, new) and old.args[1] is nodes["ncclreduce_scale"]
    assert graph.cnodes().index(new) < graph.cnodes().index(nodes["bn"])


@pytest.mark.parametrize("direction", ["backward", "forward"])
def test_a_second_run_changes_nothing(direction):
    roots = {"x": 1, "scale": 1, "twice": 0}
    once = parse(to_text(reduced(roots, "fuse_collectives", direction=direction)))
    assert to_text(reduced(roots, graph=once, direction=direction)) == to_text(once)
    with pytest.raises(AnfoptError, match="'x' is already reduced, with other settings"):
        reduced({"x": 0}, graph=once, direction=direction)


@pytest.mark.parametrize(
    ("roots", "message"),
    [
        ({"scael": 0}, "no node is named 'scael'; did you mean 'scale'"),
        ({"mul": -1}, "a rank is a whole number"),
        ({"mul": 0.5}, "a rank is a whole number"),
        ({"mask": 0}, "has no gradient"),
        ({"bn.var": 0}, "running statistics"),
        ({"bn": 0, "alias": 1}, "name the same node"),
        ("missing.yaml", "the roots of pass 'add_reduce_op': missing.yaml"),
    ],
)
def test_refusals(roots, message):
    with pytest.raises(AnfoptError, match=message):
        reduced(roots)


def test_a_streamed_node_is_refused():
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Conv2d(2, 2, 3)).eval()
    graph = anfopt.from_torch(model, (torch.ones(1, 1, 68, 8),))
    strategy = {"version": 1, "regions": [{"axis": "H", "parts": 16}]}
    split = anfopt.optimize(graph, strategy=strategy).graph
    for name in ("0", "0.weight"):
        with pytest.raises(AnfoptError, match="before the passes that split"):
            reduced({name: 0}, graph=split)


def test_the_module_has_the_source_s_weights_unfolded():
    graph = reduced({"bn.training": 0, "mul": 1}, "cleanup", "merge_weights", "fold_conv")
    module = anfopt.to_module(graph)
    trainable = {name: p.requires_grad for name, p in module.named_parameters()}
    assert trainable == {"scale": True, "bn.weight": False, "bn.training": True}
    assert list(dict(module.named_buffers())) == ["bn.mean", "bn.var"]
    assert_equivalent(parse(TEXT), module)
    assert module(*example_inputs(graph))[0].requires_grad
    with torch.no_grad():
        module.scale.zero_()
    assert not module(*example_inputs(graph))[1].any()
    assert_equivalent(parse(TEXT), graph)


@pytest.mark.parametrize(("direction", "checked"), [("backward", True), ("Forward", False)])
def test_from_the_command_line(tmp_path, monkeypatch, capsys, direction, checked):
    monkeypatch.chdir(tmp_path)
    anfopt.save(parse(TEXT), "m.anf")
    (tmp_path / "roots.yaml").write_bytes(b"\xef\xbb\xbfscale:  1\r\nbn.weight: 0\r\n")
    spec = f"add_reduce_op:roots=roots.yaml,direction={direction}"
    command = ["optimize", "m.anf", "-o", "out.anf", "--pass", spec]
    if not checked:
        assert main(command) == 2 and "it needs ranks" in capsys.readouterr().err
    assert main(command if checked else [*command, "--no-verify"]) == 0
    assert ("Same answer" in capsys.readouterr().out) == checked
    assert "%ncclreduce_bn.weight" in (tmp_path / "out.anf").read_text()
    assert main(["optimize", "m.anf", "-o", "out.pt2", "--pass", spec]) == 2
    assert "saves only to .anf" in capsys.readouterr().err
    (tmp_path / "roots.yaml").write_text("scale: 1\nscale: 0\n")
    assert main(["optimize", "m.anf", "-o", "out.anf", "--pass", spec]) == 2
    assert "roots.yaml" in capsys.readouterr().err
