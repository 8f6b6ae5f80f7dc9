"""A chain four times as long takes four times the calls and memory, and no deeper a stack."""

import cProfile
import inspect
import sys
import tracemalloc
import zipfile

import onnx
import pytest

import anfopt
from anfopt import ops  # noqa: F401
from anfopt.analysis.memory import peak_memory
from anfopt.ir import parse

CHAINS = {
    "pointwise": ['Pointwise{"tanh"}(X)', 'Pointwise{"add"}(X, 0.5)'],
    "views": ["Reshape{(1, 4, 32, 8)}(X)", "Permute{(0, 1, 3, 2)}(X)"],
    "convolutions": ["Conv{(1, 1), ((1, 1), (1, 1)), (1, 1)}(X, @wI)", 'Pointwise{"relu"}(X)'],
}
SHORT, STACK = 60, 150


def chain(kind, count):
    weights = "".join(f"weight @w{i}: f32[4, 4, 3, 3]\n" for i in range(0, count, 2))
    calls = (CHAINS[kind][i % 2].replace("X", f"%n{i}").replace("I", str(i)) for i in range(count))
    body = "".join(f"%n{i + 1} = {call}\n" for i, call in enumerate(calls))
    return parse(f"{weights}graph $main(%n0: f32[1, 4, 16, 16]) {{ {body} return %n{count} }}")


def as_from_another_tool(path):
    """Remove the embedded graph, so that the model itself is read."""
    if path.suffix == ".onnx":
        model = onnx.load(path)
        model.ClearField("metadata_props")
        onnx.save(model, path)
    else:
        with zipfile.ZipFile(path) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name in records.keys() - {"model/extra/anfopt.json"}:
                archive.writestr(name, records[name])


def saved_and_read(graph, path):
    anfopt.save(graph, path)
    assert len(anfopt.load(path).cnodes()) == len(graph.cnodes())
    if path.suffix != ".anf":
        as_from_another_tool(path)
        assert len(anfopt.load(path).cnodes()) >= len(graph.cnodes())


JOBS = {
    "anf": lambda graph, folder: saved_and_read(graph, folder / "m.anf"),
    "onnx": lambda graph, folder: saved_and_read(graph, folder / "m.onnx"),
    "pt2": lambda graph, folder: saved_and_read(graph, folder / "m.pt2"),
    "passes": lambda graph, _: anfopt.to_module(anfopt.optimize(graph).graph),
    "region": lambda graph, _: anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 8}}]}),
}


def calls_of(job, *args):
    limit, profile = sys.getrecursionlimit(), cProfile.Profile()
    sys.setrecursionlimit(len(inspect.stack(0)) + STACK)
    try:
        profile.runcall(job, *args)
    finally:
        sys.setrecursionlimit(limit)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("kind", CHAINS)
def test_calls_grow_in_proportion(kind, job, tmp_path):
    JOBS[job](chain(kind, 4), tmp_path)  # imports and caches
    short, long = (calls_of(JOBS[job], chain(kind, n), tmp_path) for n in (SHORT, 4 * SHORT))
    assert long < 4.2 * short


def test_a_chain_of_views_takes_memory_in_proportion():
    peaks = []
    for graph in (chain("views", 200), chain("views", 800)):
        tracemalloc.start()
        peak_memory(graph)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 6 * peaks[0]
