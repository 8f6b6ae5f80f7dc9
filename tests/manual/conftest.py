"""Follows a page of the manual as a reader would: block by block, in an empty folder.

| Block | What happens |
|---|---|
| `sh` | `anfopt` and `python - <<` commands run. Others must name real targets, files and flags. |
| `python` | Runs, in one scope for the page; so do the `test_` functions that it defines. |
| `yaml` | Is applied to the sample model as a strategy. |
| `anf`, or no language | Is parsed and verified as the IR's text form. |
| `toml`, `json` | Is parsed. |
| `text` | A synopsis or some output: the flags of any `anfopt` command in it are checked. |

A comment on the line before a block changes that:

    <!-- file: NAME -->        The block is also saved under that name.
    <!-- not run: REASON -->   Its syntax, flags, names and keywords are only checked.
    <!-- given: CODE -->       Python that defines what the block leaves to the reader.

Pages under docs/ find the sample model, whose input is `x`, as `model.pt2`, `model.onnx`,
`model.anf` and so on, and an input as `x.npy`. The README finds nothing.
"""

import ast
import functools
import importlib
import inspect
import json
import re
import shlex
import shutil
import socket
import sys
import tomllib
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import typer
from torch import nn

import anfopt
from anfopt import cli, passbase
from anfopt.cli import benching
from anfopt.distributed.inference import plan_rank
from anfopt.ir import parse, verify
from anfopt.pipeline.running import available_passes, make_pass
from anfopt.strategy.source import read_yaml

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>[a-z ]+):\s(?P<argument>(?:(?!-->).)+?)\s-->\n)?"
    r"(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)
COMMAND = re.compile(r"python3? - <<'(\w+)'\n(?P<script>.*?)^\1$|(?P<line>[^\n]+)", re.S | re.M)


class Block(NamedTuple):
    line: int
    language: str
    code: str
    mark: str | None
    argument: str | None


def blocks_of(text):
    for found in BLOCK.finditer(text):
        code = re.sub(f"(?m)^{found['indent']}", "", found["code"])
        line = text.count("\n", 0, found.start("code"))
        yield Block(line, found["language"], code, found["mark"], found["argument"])


def sample_model():
    """Has the names that the manual's strategies select."""

    def block(before=4, **after):
        return nn.Sequential(OrderedDict(conv=nn.Conv2d(before, 4, 3, padding=1), **after))

    class Sample(nn.Sequential):
        def forward(self, x):
            return super().forward(x / 3)

    torch.manual_seed(0)
    middle = {name: block(act=nn.ReLU()) for name in ("layer1", "layer2", "down", "mid")}
    last = {"up": block(norm=nn.GroupNorm(2, 4)), "head": block()}
    return Sample(OrderedDict(stem=block(3), **middle, **last)).eval()


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("samples"), torch.randn(1, 3, 32, 264)
    torch.export.save(torch.export.export(sample_model(), (x,)), folder / "model.pt2")
    shutil.copy(folder / "model.pt2", folder / "m.pt2")
    graph = anfopt.load(folder / "model.pt2")
    for name in ("model.anf", "model.onnx"):
        anfopt.save(graph, folder / name)
    np.save(folder / "x.npy", x.numpy())
    return folder, graph


class Reader:
    def __init__(self, graph):
        self.graph, self.scope = graph, {"__name__": __name__, "__file__": "example.py"}

    def follow(self, text, page="the page"):
        for block in blocks_of(text):
            try:
                self._block(block)
            except Exception as error:
                error.add_note(f"In the block at {page}:{block.line}")
                raise

    def _block(self, block):
        assert block.mark in (None, "file", "not run", "given"), f"unknown mark {block.mark!r}"
        runs = block.mark != "not run"
        if block.mark == "given":
            exec(block.argument, self.scope)
        if block.mark == "file":
            Path(block.argument).write_text(block.code)
        match block.language:
            case "sh":
                self._shell(block.code, runs)
            case "python" if block.mark == "file" and not block.argument.startswith("test_"):
                check_python(block.code)  # whatever names the file runs it
            case "python":
                self._python(block.code, runs, self.scope)
            case "yaml":
                self._yaml(block.code, runs, block.argument if block.mark == "file" else "s.yaml")
            case "anf" | "":
                verify(parse(block.code))
            case "toml":
                tomllib.loads(block.code)
            case "json":
                json.loads(block.code)
            case "text":
                for synopsis in re.findall(r"^anfopt .*(?:\n +.*)*", block.code, re.MULTILINE):
                    check_mention(synopsis)
            case other:
                raise AssertionError(f"nothing checks a block of {other!r}")

    def _python(self, code, runs, scope):
        check_python(code)
        if runs:
            before = dict(scope)
            exec(code, scope)
            for name, value in list(scope.items()):
                if name.startswith("test_") and value is not before.get(name):
                    value()

    def _yaml(self, code, runs, name):
        path = Path("block.yaml")
        path.write_text(code)
        read_yaml(path)
        if runs and name != "roots.yaml":
            if "rank:" in code or "halo: exchange" in code:
                plan_rank(self.graph, passbase.Ranks(4), path)
            else:
                anfopt.optimize(self.graph, strategy=path)

    def _shell(self, code, runs):
        for found in COMMAND.finditer(code.replace("\\\n", " ")):
            if found["script"]:
                self._python(found["script"], runs, {"__name__": "__main__"})
            elif words := shlex.split(found["line"], comments=True):
                check_command(words)
                if runs and words[0] == "anfopt":
                    assert cli.main(words[1:]) == 0, f"{found['line']} failed"
                else:
                    assert not runs or words[0] != "torchrun", "say why it is not run"


def check_command(words):
    while re.fullmatch(r"[A-Z_]+=.*", words[0]):
        words = words[1:]
    match words:
        case ["anfopt", *args] | ["python", "-m", "anfopt", *args]:
            options = parsed(cli.app, args)
            for spec in options.get("passes") or () if not options.get("plugins") else ():
                make_pass(spec)
        case ["torchrun", *args]:
            from torch.distributed.run import parse_args

            job = parse_args(args)
            check_command(["python", "-m", job.training_script, *job.training_script_args])
        case ["python", "-m", module, *args] if module.startswith("benchmarks"):
            name = "benchmarks.__main__" if module == "benchmarks" else module
            (app := typer.Typer()).command()(importlib.import_module(name).main)
            parsed(app, args)
        case ["python", "-m", "venv", _] | [".", _] | ["git", "clone", *_] | ["cd", _]:
            pass
        case ["python" | "pytest" as program, *args]:
            paths = [arg.partition("::")[0] for arg in args if ".py" in arg or "/" in arg]
            assert paths or program == "pytest", f"nothing checks {shlex.join(words)}"
            assert all(Path(path).exists() or (ROOT / path).exists() for path in paths), paths
        case ["make", *args]:
            makefile = (ROOT / "Makefile").read_text()
            for name, is_variable, _ in (arg.partition("=") for arg in args):
                assert (f"$({name})" if is_variable else f"\n{name}:") in makefile, name
        case ["pip", "install", *args]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            for extras in re.findall(r"\[(.*?)\]", " ".join(args)):
                assert set(extras.split(",")) <= set(project["optional-dependencies"]), extras
        case _:
            raise AssertionError(f"nothing checks {shlex.join(words)}")


def parsed(app, args):
    """The values of the options. Raises for a usage error, and runs nothing."""
    command = typer.main.get_command(app)
    if hasattr(command, "commands"):
        command, args = command.commands[args[0]], args[1:]
    return command.make_context("example", list(args)).params


def check_mention(text):
    """The flags of an `anfopt` command that has placeholders, or is not whole."""
    _, name, *_ = text.split()
    command = typer.main.get_command(cli.app)
    if not name.startswith("-"):
        command = command.commands[name]
    known = {"--help", *(flag for option in command.params for flag in option.opts)}
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)) <= known, text


def check_python(code):
    """Calls of `anfopt.NAME` must name something, and fit its signature."""
    for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
        if re.fullmatch(r"anfopt(\.\w+)+", path := ast.unparse(call.func)):
            function = functools.reduce(getattr, path.split(".")[1:], anfopt)
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(function).bind(*call.args, **keywords)


@pytest.fixture
def reader(samples, tmp_path, monkeypatch, measure_in_process):
    """Its process group, if it makes one, has one rank."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])  # for the benchmarks
    monkeypatch.setenv("ANFOPT_TRACEBACK", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(
        dist, "init_process_group", functools.partial(dist.init_process_group, **alone)
    )
    measure_in_process(benching)
    passes = dict(available_passes())
    yield Reader(samples[1])
    passbase.registry.clear()
    passbase.registry.update(passes)
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def mention():
    return check_mention
