"""An operator is read and written by its own module, and the formats know none by name."""

import ast
import copy
from pathlib import Path

import attrs
import onnx
import pytest
import torch

import anfopt
import anfopt.formats.onnx
import anfopt.formats.pt2
from anfopt import formats, ops
from anfopt.errors import ModelError
from anfopt.ir import Record
from anfopt.ops.portable import RULES, Portable
from anfopt.testing import assert_equivalent

KINDS = {
    name: kind
    for name, kind in Record.registry.items()
    if issubclass(kind, Portable) and kind is not Portable and kind.__module__.startswith("anfopt")
}
FORMATS = Path(formats.__file__).parent
OTHER_USES = {
    "onnx/simplify.py": {"Concat", "Reshape", "Pointwise"},  # unrolls loops, and names sizes
    "onnx/to_aten.py": {"Pointwise"},  # alone needs no new type when a step changes size
    "pt2/decode.py": {"Permute"},  # lays a tensor out as a strided view expects it
    "pt2/origins.py": {"ConvBase", "Pad", "Pointwise"},  # names nodes after their modules
}


def named_in(source):
    """The operators whose classes a module imports, or takes from another."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {node.name for node in nodes if isinstance(node, ast.alias)}
    taken = (n for n in nodes if isinstance(n, ast.Attribute) and "ops" in ast.unparse(n.value))
    return (imported | {node.attr for node in taken}) & KINDS.keys()


def test_the_formats_name_no_operator():
    assert named_in("from ...ops import Op, Conv\nops.Pad") == {"Conv", "Pad"}
    for path in FORMATS.rglob("*.py"):
        allowed = OTHER_USES.get(path.relative_to(FORMATS).as_posix(), set())
        assert named_in(path.read_text()) <= allowed, path


def test_every_rule_lies_with_the_operators():
    rules = [rule for names in RULES.values() for each in names.values() for rule in each.values()]
    assert rules and all(rule.__module__.startswith("anfopt.ops.") for rule in rules)


@pytest.mark.parametrize("name", sorted(KINDS.keys() & ops.__all__))
def test_an_operator_is_written_by_its_own_module(name):
    kind = KINDS[name]
    if not any(other is not kind and issubclass(other, kind) for other in KINDS.values()):
        assert kind.to_onnx.__module__ == kind.__module__
    for method in (kind.from_aten, kind.from_onnx, kind.to_onnx):
        assert method.__module__ in (kind.__module__, Portable.__module__)


@pytest.fixture
def softsign():
    """A whole operator, defined after the formats were imported."""
    rules = copy.deepcopy(RULES)

    @attrs.frozen
    class Shrunk(Portable):
        onnx_names = ("Softsign",)

        def infer(self, inputs):
            return inputs[0]

        def lower(self, x):
            return x / (1 + x.abs())

        @classmethod
        def from_onnx(cls, call):
            return call.emit(cls(), call.x)

    yield Shrunk
    RULES.update(rules)
    del Record.registry["Shrunk"]


def test_one_class_is_a_new_operator(softsign, tmp_path):
    text = "g (float[2, 3] x) => (float[2, 3] y) { y = Softsign(x) }"
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    onnx.save(onnx.parser.parse_model(header + text), tmp_path / "source.onnx")
    graph = anfopt.load(tmp_path / "source.onnx")
    assert any(type(node.callee) is softsign for node in graph.cnodes())
    with pytest.raises(ModelError, match="cannot be converted to ONNX: Shrunk"):
        anfopt.save(graph, tmp_path / "saved.onnx")
    softsign.to_onnx = lambda self, out, result, x: out.op("Softsign", x)
    for name in ("saved.onnx", "saved.pt2"):
        anfopt.save(graph, tmp_path / name)
        run = formats.source_runner(tmp_path / name)
        assert_equivalent(graph, lambda x, run=run: run([x]))
    assert_equivalent(graph, torch.nn.functional.softsign)
