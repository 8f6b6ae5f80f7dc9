"""Ranks for the tests: torch's launcher starts them on loopback, once for each world size.

`ranks(3).run(check, *args)` calls `check(*args)`, a top-level function of a test module, on each
of three ranks, and returns their results in order. The ranks share a gloo process group. One that
dies has the result EOFError. `ranks(2, "cuda")` have a GPU each, named in RANK_DEVICE, and NCCL.
"""

import datetime
import multiprocessing.connection
import os
import pickle
import runpy
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

TIMEOUT = 120


class Ranks:
    def __init__(self, size, kind, folder):
        self.size, self.kind, self.broken = size, kind, False
        listener = multiprocessing.connection.Listener(str(folder / "jobs"), "AF_UNIX", size)
        listener._listener._socket.settimeout(TIMEOUT)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        settings = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        self.processes = start_processes(
            "ranks",
            sys.executable,
            {rank: (__file__, str(rank), str(size), kind, str(folder)) for rank in range(size)},
            {rank: settings | {"OMP_NUM_THREADS": "1"} for rank in range(size)},
            DefaultLogsSpecs(str(folder)),
        )
        try:
            links = [listener.accept() for _ in range(size)]
            self.links = sorted(links, key=lambda link: link.recv())
        except BaseException:
            self.close()
            raise
        finally:
            listener.close()

    def run(self, function, *args):
        job = pickle.dumps((function.__code__.co_filename, function.__name__, args))
        self.broken, results = True, {}
        for link in self.links:
            link.send_bytes(job)
        while waiting := [link for link in self.links if link not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, f"{len(waiting)} ranks did not finish {function.__name__}"
            for link in ready:
                try:
                    failure, results[link] = pickle.loads(link.recv_bytes())
                except EOFError:
                    failure, results[link] = None, EOFError
                if failure:
                    pytest.fail(f"on rank {self.links.index(link)}:\n{failure}", pytrace=False)
        self.broken = any(each is EOFError for each in results.values())
        return [results[link] for link in self.links]

    def close(self):
        self.processes.close()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Ranks that a failure may have left out of step are replaced."""
    started = {}

    def of_size(size, kind="cpu"):
        key = size, kind
        if key in started and started[key].broken:
            started.pop(key).close()
        if key not in started:
            started[key] = Ranks(size, kind, tmp_path_factory.mktemp("ranks"))
        return started[key]

    yield of_size
    for each in started.values():
        each.close()


@pytest.fixture(
    params=[
        pytest.param((size, kind), id=f"{size}-{kind}", marks=[pytest.mark.cuda] * (kind == "cuda"))
        for kind in ("cpu", "cuda")
        for size in (1, 2)
    ]
)
def job(request, ranks):
    """One rank and two, on gloo and on NCCL."""
    size, kind = request.param
    if kind == "cuda" and torch.cuda.device_count() < size:
        pytest.skip("needs two CUDA devices")
    return ranks(size, kind)


def serve(rank, size, kind, folder):
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), RANK_DEVICE=f"cuda:{rank}" if kind == "cuda" else kind)
    dist.init_process_group(
        "nccl" if kind == "cuda" else "gloo",
        store=dist.FileStore(os.path.join(folder, "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
    link, modules = multiprocessing.connection.Client(os.path.join(folder, "jobs")), {}
    link.send(rank)
    while True:
        path, name, args = pickle.loads(link.recv_bytes())
        try:
            if path not in modules:
                modules[path] = runpy.run_path(path)
            answer = pickle.dumps((None, modules[path][name](*args)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        link.send_bytes(answer)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
