import functools
import importlib
import mmap
import sys
import threading
import time

import pytest
import torch

from anfopt.check.measure import Job, measure
from anfopt.errors import ModelError
from anfopt.support import host
from anfopt.support.host import available_memory
from anfopt.target import machine

MIB = 1 << 20
ENGINES = """
import mmap, os, signal, torch

def known(folder, device):
    "Works in 64 MiB of heap and 48 MiB of output, among things that must not count or hide it."
    weights = torch.ones(100 << 18)
    torch.ones(300 << 18)
    heap = [bytes([1]) * (1 << 16) for _ in range(2048)][-1:]
    with open(folder / "mapped", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def run(inputs):
        sum(mapped[i] for i in range(0, len(mapped), 4096))
        scratch = [bytes([1]) * (1 << 16) for _ in range(1024)]
        # Mapped, since on the heap a second call's output may land on other pages of the freed
        # 128 MiB than the first one's, and then all of that is resident.
        output = torch.frombuffer(mmap.mmap(-1, 48 << 20, mmap.MAP_PRIVATE), dtype=torch.float32)
        return [output.fill_(inputs[0].item() * weights[len(heap + scratch)].item())]

    return run

def sandboxed(folder, device):
    "As under gVisor: no clear_refs, and a status that has only the present size."
    from anfopt.support import host
    host._SELF = folder / "proc"
    host._SELF.mkdir()
    (host._SELF / "status").write_text("Name:\\tpython\\nVmSize:\\t9 kB\\nVmRSS:\\t5 kB\\n")
    (host._SELF / "smaps").symlink_to("/proc/self/smaps")
    return known(folder, device)

def killed(device):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def engines(tmp_path, monkeypatch):
    (tmp_path / "trial_engines.py").write_text(ENGINES)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("trial_engines")
    del sys.modules["trial_engines"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["known", "sandboxed"])
def test_working_memory_is_scratch_and_output_alone(engines, tmp_path, name):
    (tmp_path / "mapped").write_bytes(bytes(40 * MIB))
    torch.save([torch.tensor(3.0)], tmp_path / "inputs")
    torch.save([torch.full((48 << 18,), 2.0)], tmp_path / "want")
    engine = functools.partial(getattr(engines, name), tmp_path)
    got = measure(Job("known", engine, tmp_path / "inputs", reference=tmp_path / "want"))
    assert got.memory == pytest.approx(112 * MIB, abs=8 * MIB)
    assert got.error == 0.5


def test_a_peak_is_found_with_no_files_of_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_SELF", tmp_path / "absent")
    meter, threads = host.ResidentMeter(), threading.active_count()
    for size in (64 * MIB, 16 * MIB):
        meter.start()
        with mmap.mmap(-1, size) as scratch:
            scratch[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
            time.sleep(0.2)
        assert meter.peak() == pytest.approx(size, abs=8 * MIB)
    assert threading.active_count() == threads


@pytest.mark.cuda
def test_on_a_gpu_what_the_allocator_keeps_counts():
    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda:0")  # its cache must not hide a call
    meter = machine.meter("cuda:0")
    meter.start()
    for size in (96 * MIB, 128 * MIB):  # the second does not fit where the first was
        torch.empty(size, dtype=torch.uint8, device="cuda:0")
    assert meter.peak() == 224 * MIB


def test_a_killed_process_is_explained(engines, tmp_path):
    with pytest.raises(ModelError, match=r"measuring it .* lack of memory"):
        measure(Job("it", engines.killed, tmp_path / "inputs"))


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/b/memory.limit_in_bytes")],
)
def test_a_containers_limit_bounds_the_available_memory(tmp_path, line, file):
    listing, limit = tmp_path / "proc/self/cgroup", tmp_path / "sys/fs/cgroup" / file
    for path, text in ((listing, f"1:cpu:/\n{line}\n"), (limit, "max\n")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert available_memory(tmp_path) > MIB
    limit.write_text(f"{MIB}\n")
    assert available_memory(tmp_path) == 0
