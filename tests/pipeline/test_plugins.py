"""Plugins, starting with the one that docs/guides/pass.md builds."""

import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import anfopt
from anfopt.cli import main
from anfopt.errors import PassError
from anfopt.ir import parse
from anfopt.passbase import registry
from anfopt.pipeline.running import available_passes

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "pass.md").read_text()
PLUGIN, PROPERTY = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
GRAPH = 'graph $g(%x: f32[4]) {\n %y = Pointwise{fn="div"}(%x, 4)\n return %y\n}'
REPLACE = 'manager.replace(node, node.like(Pointwise("mul"), [x, ValueNode(1 / c)]))'
LINE = PLUGIN[: PLUGIN.index(REPLACE)].count("\n") + 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reciprocal.py").write_text(PLUGIN)
    before = dict(available_passes())
    yield
    sys.modules.pop("reciprocal", None)
    registry.clear()
    registry.update(before)


def optimized(spec="reciprocal", plugins="reciprocal.py"):
    return anfopt.optimize(parse(GRAPH), passes=spec, plugins=plugins).graph.output.callee.fn


def test_the_page_s_property_test_can_fail():
    Path("test_reciprocal.py").write_text(PROPERTY)
    test = runpy.run_path("test_reciprocal.py")["test_reciprocal"]
    Path("reciprocal.py").write_text(PLUGIN.replace("ValueNode(1 / c)", "ValueNode(c)"))
    with pytest.raises(AssertionError, match="not the same answer"):
        test()


def test_the_page_s_commands(capsys):
    class Third(torch.nn.Module):
        def forward(self, x):
            return x / 3

    torch.export.save(torch.export.export(Third(), (torch.ones(4),)), "model.pt2")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^anfopt .*", PAGE, re.MULTILINE)]
    assert [main(command) for command in commands] == [0, 0]
    out = capsys.readouterr().out
    assert "exact=True" in out and "reciprocal: rewritten (1)" in out and "Same answer" in out
    Path("reciprocal.py").write_text(PLUGIN.replace("ValueNode(1 / c)", "ValueNode(c)"))
    assert main(commands[1]) == 1
    assert "Plugins that ran: reciprocal.py" in capsys.readouterr().err


def test_a_file_s_passes_last_for_one_call():
    text = "from __future__ import annotations\n" + PLUGIN
    Path("reciprocal.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert optimized("reciprocal:exact=No", ["reciprocal.py", "./reciprocal.py"]) == "mul"
    with pytest.raises(PassError, match="there is no pass 'reciprocal'"):
        optimized(plugins=None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ANFOPT_API = 1", "", "add the line ANFOPT_API = 1"),
        ("ANFOPT_API = 1", "ANFOPT_API = 2", "for API version 2, but this anfopt has version 1"),
        ("ANFOPT_API = 1", "ANFOPT_API = 2\nanfopt.newer", "for API version 2"),
        ("import math", "import math(", "failed to load: SyntaxError"),
        ("import math", "raise SystemExit(0)", r"failed to load: SystemExit: 0 \(line 1\)"),
        ("@anfopt.register_pass", "", "has no pass"),
        ("(anfopt.Pass)", "", "not a subclass"),
        ('"reciprocal"', '"cleanup"', "there is already a pass 'cleanup'"),
        ("exact: bool = True", "exact: bool", "missing 1 required"),
        ("exact: bool", "exact: 'Boolean'", "the type of an option"),
        (REPLACE, "1 / 0", rf"failed: ZeroDivisionError.*\(line {LINE}\)"),
        (REPLACE, "anfopt.load('none.anf')", "failed: ModelError"),
        (REPLACE, "node.abstract = x.abstract.resized(0, 9)", "broke the graph: node 'y'"),
        (REPLACE, "node.abstract = None", "broke the graph"),
    ],
)
def test_a_faulty_plugin_is_named(old, new, message):
    before = dict(registry)
    Path("reciprocal.py").write_text(PLUGIN.replace(old, new))
    with pytest.raises(PassError, match=rf"plugin reciprocal\.py.*{message}"):
        optimized()
    assert registry == before


@pytest.mark.parametrize(
    ("spec", "plugins", "message"),
    [
        ("reciprocal:exact=2", "reciprocal.py", "option 'exact' must be one of"),
        ("reciprocal:exakt=1", "reciprocal.py", "did you mean 'exact'"),
        ("reciprocl", "reciprocal.py", "did you mean 'reciprocal'"),
        (None, "reciprocal.py", "would run: add --pass reciprocal"),
        ("reciprocal", "none.py", "cannot read plugin none.py"),
    ],
)
def test_bad_usage(spec, plugins, message):
    with pytest.raises(PassError, match=message):
        optimized(spec, plugins)


def test_a_plugin_with_operators_needs_none_of_its_passes_to_run():
    Path("reciprocal.py").write_text(
        f"{PLUGIN}\nimport torch\ntorch.library.define('a::b', '() -> ()')"
    )
    assert optimized("cleanup") == "div"
    assert optimized() == "mul"  # it does not run again, which torch would refuse


@pytest.mark.parametrize("whole_module", [False, True])
def test_an_installed_plugin(tmp_path, monkeypatch, whole_module):
    table = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    ((group, points),) = table["project"]["entry-points"].items()
    value = "reciprocal" if whole_module else points["reciprocal"]
    info = tmp_path / "fast_math-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fast-math\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nreciprocal = {value}\nold = old_plugin\n")
    Path("old_plugin.py").write_text("ANFOPT_API = 0")
    monkeypatch.syspath_prepend(tmp_path)
    assert optimized("cleanup", None) == "div" and "reciprocal" not in sys.modules
    assert optimized(plugins=None) == "mul"
    with pytest.raises(PassError, match=r"plugin 'old' \(old_plugin in fast-math\).*version 0"):
        optimized("old", None)
