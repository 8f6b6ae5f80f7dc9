"""Imports flow one way, and the distribution ships every package."""

import ast
import importlib.util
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
    module_name(path): path for top in ("anfopt", "passes") for path in (ROOT / top).rglob("*.py")
}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            found |= {f"{base}.{alias.name}" for alias in node.names}
    return found


def part_of(module):
    return module.split(".")[1]


def reached_from(part):
    """The parts of anfopt that `part` imports, directly or through others."""
    seen, todo = set(), [part]
    while todo:
        current = todo.pop()
        names = {name for m in SOURCES if part_of(m) == current for name in imports_of(m)}
        new = {part_of(name) for name in names if name.startswith("anfopt.")} - seen
        seen |= new
        todo += new
    return seen - {part}


def test_ir_imports_nothing_else_and_ops_only_ir():
    assert reached_from("ir") == set()
    assert reached_from("ops") == {"ir"}


@pytest.mark.parametrize("part", sorted(LAYERS))
def test_formats_runtime_and_passes_stay_apart(part):
    reached = reached_from(part)
    assert "ir" in reached
    assert not reached & {*LAYERS, "api", "cli", "pipeline", "testing"}


def test_nothing_imports_a_top_level_passes():
    assert not [m for m in SOURCES if any(n.split(".")[0] == "passes" for n in imports_of(m))]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module.rpartition(".")[0] for module in SOURCES}


def test_help_does_not_import_torch():
    code = (
        "import sys; from anfopt.cli import main\n"
        "statuses = [main(['--help']), main(['optimize', '--help']), main(['optimize'])]\n"
        "assert statuses == [0, 0, 2] and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--strategy" in done.stdout
