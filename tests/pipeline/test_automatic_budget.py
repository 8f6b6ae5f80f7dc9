import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import anfopt
from anfopt.capture.backend import backend
from anfopt.check.compare import relative_error
from anfopt.errors import BudgetError, DeviceError, InputError
from anfopt.ops.loop import holds_loop
from anfopt.support import host
from anfopt.target import machine

MIB = 1 << 20


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 1, 3, padding=1)]
    return nn.Sequential(*layers).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def graph():
    return anfopt.from_torch(network(), (torch.empty(1, 3, 2048, 2048),))


@pytest.fixture
def gpus(monkeypatch):
    """Sets the MiB that the driver has free on each of two GPUs of 16 GiB."""
    free = {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu] * MIB, 16 << 30))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda gpu: 0.5)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: 300 * MIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: 200 * MIB)
    return free


@pytest.mark.parametrize(("driver", "free"), [(1000, 1100), (15000, 8192 - 200)])
def test_a_gpu_has_free_what_torch_caches_too_within_its_limit(gpus, driver, free):
    gpus["cuda:0"] = driver
    assert machine.free_memory("cuda:0") == free * MIB


@pytest.mark.parametrize(("free", "streams"), [(4000, False), (700, True)])
def test_a_model_runs_whole_on_a_gpu_that_has_room_for_it(graph, gpus, free, streams):
    gpus["cuda:0"] = free
    result = anfopt.optimize(graph, device="cuda:0", max_memory="auto")
    assert holds_loop(result.graph) == streams
    inputs = graph.parameters[0].abstract.nbytes
    assert result.report.after.memory_tuned <= result.report.budget < free * MIB - inputs


def test_the_fullest_gpu_of_a_strategy_sets_the_budget(graph, gpus):
    gpus.update({"cuda:0": 7000, "cuda:1": 2000})
    strategy = {"devices": ["cuda:0", "cuda:1"], "regions": [{"axis": "H", "parts": 16}]}
    result = anfopt.optimize(graph, device="cuda:0", strategy=strategy, max_memory=" Auto")
    assert 1000 * MIB < result.report.budget < 2000 * MIB


def test_an_absent_device_has_nothing_free(graph):
    with pytest.raises(DeviceError, match=r"auto asks cuda:99 .* has no cuda:99.* give a size"):
        anfopt.optimize(graph, device="cuda:99", max_memory="auto")


def test_weights_that_fill_the_memory_are_named(graph, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10_000)
    with pytest.raises(BudgetError, match=r"cpu has 9\.8 KiB free.* for the weights"):
        anfopt.optimize(graph, max_memory="auto")


def test_it_is_not_ignored_without_the_planner(graph):
    with pytest.raises(InputError, match="would ignore the memory budget"):
        anfopt.optimize(graph, max_memory="auto", passes=["cleanup"])


@pytest.mark.parametrize("through_torch", [False, True])
def test_compile_asks_once_for_each_plan(through_torch, monkeypatch):
    asked = []
    monkeypatch.setattr(machine, "available_memory", lambda: asked.append(1) or 8 * MIB)
    module, x = network(), torch.randn(1, 3, 256 + through_torch, 128)
    if through_torch:
        fast = torch.compile(module, backend=backend, options={"max_memory": "auto"})
    else:
        fast = anfopt.compile(module, max_memory="auto")
    assert max(relative_error(fast(x), module(x)) for _ in range(2)) < 1e-5
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("listing", "folder", "limit", "stat"),
    [
        ("0::/job", "job", "memory.max", "anon {0}\nfile {0}\nshmem {1}"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "total_rss {0}\ntotal_shmem {1}"),
    ],
)
def test_a_containers_other_processes_count(listing, folder, limit, stat, tmp_path, monkeypatch):
    monkeypatch.setattr(
        host.psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1 << 50)
    )
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(listing)
    (group / limit).write_text(str(100 << 30))
    (group / "memory.stat").write_text(stat.format(90 << 30, 3 << 30))
    assert host.available_memory(tmp_path) == 7 << 30


CAPPED = """
import resource, sys, psutil, torch
import anfopt.cli.running, anfopt.passes
from anfopt.cli import main
torch.set_num_threads(1)
limit = psutil.Process().memory_info().data + (100 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mappings only on Linux")
def test_run_keeps_within_the_limit_of_its_process(tmp_path):
    first, _, last = network()
    module = nn.Sequential(first, nn.GroupNorm(4, 32), last).eval()  # its operand takes 128 MiB
    x = torch.randn(1, 3, 1024, 1024)
    anfopt.save(anfopt.from_torch(module, (x,)), tmp_path / "m.anf")
    np.save(tmp_path / "x.npy", x.numpy())
    flags = ["run", "m.anf", "--input", "x.npy", "-o", "y.npy", "--max-memory", "auto"]
    command = [sys.executable, "-c", CAPPED, *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    got = torch.from_numpy(np.load(tmp_path / "y.npy"))
    assert relative_error(got, module(x).detach()) < 1e-4
