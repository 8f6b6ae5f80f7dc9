"""Imports flow one way, and the top of the package stays small."""

import ast
import functools
import importlib.util
import re
import subprocess
import sys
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


def module_of(name):
    """The module that a dotted name is, or is in."""
    while not (found := {name, f"{name}.__init__"} & SOURCES.keys()):
        name = name.rpartition(".")[0]
    return found.pop()


def part_of(module):
    return module.split(".")[1]


PARTS = set(map(part_of, SOURCES))
BARRED = {"ir": PARTS, "ops": PARTS - {"ir"}}
BARRED |= {layer: {*LAYERS, "api", "capture", "cli", "pipeline", "testing"} for layer in LAYERS}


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
    direct, found = {}, set()
    for module, source in sources.items():
        names = imports_of(module, source)
        direct[module] = {module_of(name) for name in names if name.split(".")[0] == "anfopt"}
        if any(name.split(".")[0] == "passes" for name in names):
            found.add(f"{module} imports a top-level passes")
    for module in sources:
        reached, todo, part = set(), [module], part_of(module)
        while todo:
            todo += (new := direct[todo.pop()] - reached)
            reached |= new
        if module in reached:
            found.add(f"{module} is in a circle")
        barred = set(map(part_of, reached)) & BARRED.get(part, set()) - {part}
        found |= {f"{part} reaches {other}" for other in barred}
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
        ("editor", "from .runtime import program", "passes reaches runtime"),
        ("editor", "from .pattern import rule", "anfopt.editor is in a circle"),
    ],
)
def test_an_import_against_the_flow_is_found(module, line, fault):
    name = f"anfopt.{module}"
    assert fault in faults(SOURCES | {name: f"{SOURCES[name]}\n{line}"})


def test_few_modules_lie_loose():
    assert len(list((ROOT / "anfopt").glob("*.py"))) <= 10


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


KNOWS_DEVICES = ("anfopt.target.", "anfopt.runtime.cpu.", "anfopt.runtime.cuda.")
PICKS_BY_DEVICE = {"anfopt.ops.groups", "anfopt.ops.nccl"}
"""They pick gloo or NCCL, and may not import `target`."""


def device_questions(source):
    """The lines that ask whether a device is a CPU or a GPU, or that go to `torch.cuda`."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        tested = []
        if isinstance(node, ast.Compare):
            tested = [node.left, *node.comparators]
        elif isinstance(node, ast.MatchValue):
            tested = [node.value]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith":
            tested = node.args
        texts = [ast.unparse(each) for each in tested]
        kind = r"^[({\[]*(['\"].*, )?['\"](cpu|cuda|gpu)\b|^CPU(\.device)?$|\.processor$"
        if any(re.search(kind, text) for text in texts):
            lines.add(node.lineno)
        name = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Name) else ""
        if re.search(r"\bis_(cpu|cuda|gpu)$|^torch\.cuda$", name):
            lines.add(node.lineno)
    return sorted(lines)


def test_only_targets_and_their_kernels_tell_devices_apart():
    others = (
        name for name in SOURCES.keys() - PICKS_BY_DEVICE if not name.startswith(KNOWS_DEVICES)
    )
    assert not {name: lines for name in others if (lines := device_questions(SOURCES[name]))}


@pytest.mark.parametrize(
    ("line", "asks"),
    [
        ("device != 'cpu'", True),
        ("x.device.type in ('mps', 'cuda')", True),
        ("set(places) == {'cpu'}", True),
        ("device.startswith('cuda:')", True),
        ("match kind:\n case 'cuda': pass", True),
        ("x.is_cuda", True),
        ("is_gpu(device)", True),
        ("target.processor == rule", True),
        ("device == CPU.device", True),
        ("torch.cuda.synchronize()", True),
        ("torch.empty(1, device='cpu')", False),
        ("target.has_own_memory and device != default", False),
    ],
)
def test_a_question_about_a_device_is_found(line, asks):
    assert bool(device_questions(line)) == asks
