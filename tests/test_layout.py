"""Imports flow one way, and the distribution ships every package."""

import ast
import collections
import functools
import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = {"formats", "runtime", "passes"}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "anfopt" else ("anfopt", *parts))


SOURCES = {
    module_name(path): path.read_text()
    for top in ("anfopt", "passes")
    for path in (ROOT / top).rglob("*.py")
}


def part_of(name):
    """The module or package of anfopt that holds `name`. The rest comes through `__init__`."""
    part = (*name.split("."), "")[1]
    return part if part in PARTS else "__init__"


PARTS = {module.split(".")[1] for module in SOURCES}


@functools.cache
def imports_of(module, source):
    """Those inside functions too, and what a string names for `import_module`."""
    package, found = module.rpartition(".")[0], set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{base}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Constant) and "import_module" in source:
            names = re.findall(r"\A(?:anfopt\.|\.\.+)\w[\w.]*\Z", str(node.value))
            found |= {importlib.util.resolve_name(name, package) for name in names}
    return found


def faults(sources):
    direct, found = collections.defaultdict(set), []
    for module, source in sources.items():
        names = imports_of(module, source)
        ours = {part_of(name) for name in names if name.split(".")[0] == "anfopt"}
        direct[part_of(module)] |= ours - {part_of(module)}
        if any(name.split(".")[0] == "passes" for name in names):
            found.append(f"{module} imports a top-level passes")
    barred = {"ir": PARTS, "ops": PARTS - {"ir"}}
    barred |= {layer: {*LAYERS, "api", "cli", "pipeline", "testing"} for layer in LAYERS}
    for part in sorted(PARTS):
        reached, todo = set(), [part]
        while todo:
            todo += (new := direct[todo.pop()] - reached)
            reached |= new
        found += [f"{part} reaches {each}" for each in reached & {part, *barred.get(part, ())}]
    return found


def test_imports_flow_one_way():
    assert not faults(SOURCES)


@pytest.mark.parametrize(
    ("module", "line", "fault"),
    [
        ("ir.node", "from ..ops import Conv", "ir reaches ops"),
        ("ir.node", "import anfopt", "ir reaches __init__"),
        ("ops.conv", "def f(): from .. import errors", "ops reaches errors"),
        ("ops.conv", "import_module('anfopt.runtime')", "ops reaches runtime"),
        ("formats.anf", "import_module('..runtime', __package__)", "formats reaches runtime"),
        ("formats.anf", "class A: import anfopt.passes.cleanup", "formats reaches passes"),
        ("passes.parallel", "from anfopt import optimize", "passes reaches api"),
        ("passes.parallel", "import passes", "anfopt.passes.parallel imports a top-level passes"),
        ("origins", "from .runtime import heap", "passes reaches runtime"),
        ("origins", "from .pattern import rule", "origins reaches origins"),
    ],
)
def test_an_import_against_the_flow_is_found(module, line, fault):
    name = f"anfopt.{module}"
    assert fault in faults(SOURCES | {name: f"{SOURCES[name]}\n{line}"})


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module.rpartition(".")[0] for module in SOURCES}


def test_help_does_not_import_torch():
    code = (
        "import sys, typer; from anfopt.cli import app, main\n"
        "names = list(typer.main.get_command(app).commands)\n"
        "assert not any(main([*name.split(), '--help']) for name in ['', *names])\n"
        "assert main(['optimize']) == 2 and not {'torch', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--strategy" in done.stdout
