"""A kill or a full disk leaves the old output or the new one, whole, side files included."""

import itertools
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import anfopt
from anfopt import ops
from anfopt.ir import parse

X = torch.randn(1, 8, 64, 64, generator=torch.Generator().manual_seed(0))
TEXT = """
weight @KEY: f32[8, 8, 3, 3]
graph $main(%x: f32[1, 8, 64, 64]) {
  %conv = Conv{(1, 1), ((1, 1), (1, 1)), (1, 1)}(%x, @KEY)
  %y = Pointwise{"mul"}(%conv, 2.0)
  return %y
}"""

OPTIMIZE = "optimize {} -o {} --no-verify --strategy s.yaml"
COMMANDS = {
    "out.anf": OPTIMIZE.format("m.anf", "out.anf"),
    **{f"own.{kind}": OPTIMIZE.format(*[f"own.{kind}"] * 2) for kind in ("anf", "onnx", "pt2")},
    "out.npz": "run m.anf --input x=x.npy -o out.npz",
    "y.npy": "run m.anf --input x=x.npy -o y.npy",
    "s.yaml": "plan m.anf --strategy s.yaml -o s.yaml",
}


def content(path):
    """What a user gets from the file."""
    if path.suffix == ".yaml":
        return path.read_text()
    if path.suffix in (".npy", ".npz"):
        loaded = np.load(path)
        return (loaded["output"] if path.suffix == ".npz" else loaded).tobytes()
    graph = anfopt.load(path)
    return len(graph.cnodes()), ops.evaluate(graph, [X]).numpy().tobytes()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def trial(capped, tmp_path, name, monkeypatch):
    """Runs the command on a fresh copy of a folder that holds its inputs and an older output."""
    monkeypatch.setattr("anfopt.formats.onnx.writing.LARGEST_FILE", 1000)
    start, numbers = tmp_path / "start", itertools.count()
    start.mkdir()
    anfopt.save(parse(TEXT.replace("KEY", "new")), start / "m.anf")
    np.save(start / "x.npy", X.numpy())
    np.save(start / "y.npy", np.zeros(3))
    np.savez(start / "out.npz", output=np.zeros(3))
    (start / "s.yaml").write_text("ops: {Conv2D: {axis: COUT, parts: 2}}")
    if name.endswith((".anf", ".onnx", ".pt2")):
        anfopt.save(parse(TEXT.replace("KEY", "old")), start / name)

    def run(**caps):
        folder = shutil.copytree(start, tmp_path / str(next(numbers)))
        return capped(COMMANDS[name], folder, **caps), folder

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_before_each_change_to_the_disk(trial, capped, tmp_path, name):
    old, seen, littered = content(tmp_path / "start" / name), [], None
    for number in itertools.count():
        ended, folder = trial(kill=number)
        seen.append(content(folder / name))
        if ended.status == 0:
            break
        assert ended.status == -signal.SIGKILL, ended
        littered = folder if seen[-1] == old and list(folder.glob(".anfopt-*/*")) else littered
    new, turn = seen[-1], seen.count(old)
    assert new != old and 3 < turn < len(seen) - 1
    assert seen == [old] * turn + [new] * (len(seen) - turn)
    assert capped(COMMANDS[name], littered).status == 0
    assert content(littered / name) == new


@pytest.mark.parametrize("name", COMMANDS)
def test_a_write_that_fails_or_is_killed_half_way(trial, tmp_path, name):
    before = files(tmp_path / "start")
    after = files(trial()[1])
    sizes = {len(after[key]) for key in after if key.startswith(name)}
    for disk in (0, *(size - 1 for size in sizes)):
        ended, folder = trial(disk=disk)
        assert ended.status == 2 and "error: cannot write" in ended.text, ended
        assert files(folder) == before
    ended, folder = trial(disk=max(sizes) // 2, fatal=True)
    assert ended.status == -signal.SIGXFSZ
    assert {key: (folder / key).read_bytes() for key in before} == before


@pytest.mark.parametrize("name", ["own.onnx", "own.anf"])
def test_a_copy_of_the_old_output_still_opens(trial, request, tmp_path, name, monkeypatch):
    run = request.getfixturevalue("anfopt")
    monkeypatch.chdir(tmp_path / "start")
    backup = shutil.copy(name, Path(f"backup-{name}"))
    before, old = files(Path()), content(backup)
    assert run("optimize", "m.anf", "-o", name).status == 0
    assert content(backup) == old != content(Path(name))
    assert [key for key, data in before.items() if Path(key).read_bytes() != data] == [name]
