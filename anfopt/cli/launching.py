"""`anfopt run` on several ranks: under torchrun, or started here for `--ranks`."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import multiprocessing.connection
import os
import signal
import socket
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from .. import formats
from ..data import format_of
from ..data.staging import Stage
from ..distributed.agreement import agreeing
from ..distributed.files import RankStreamer
from ..errors import AnfoptError, InputError, RankError
from ..jobs.entry import require_outputs
from ..jobs.events import Listener
from ..jobs.planning import Planner
from ..jobs.ranks import run_on_ranks
from ..jobs.runner import Runner
from ..jobs.settings import Settings
from ..jobs.targets import is_archive
from ..pipeline.arguments import default_device, with_shapes
from ..pipeline.plugins import run_files
from ..support.files import replacing
from ..support.host import available_memory
from ..support.progress import shown_by
from ..support.sizes import format_flops, format_size
from ..target.machine import require_present
from ..target.ranks import device_of_rank, enter_rank
from .failures import explained
from .optimizing import print_refusals
from .options import Plan
from .running import named_files, print_arrays
from .terminal import complain, progress, say, table

_RANK_BYTES = 128 << 20
"""Less than a process takes just to import torch."""

_SINKS = "sinks"
"""The file in which the first rank tells its launcher the outputs' paths."""

_GRACE = 1.0
"""Seconds that the other ranks get to say why they stopped, once one has."""


@attrs.frozen
class Run:
    """One `anfopt run`. No rank waits for another for more than `timeout` seconds."""

    model: Path
    files: Sequence[str]
    outputs: Sequence[str]
    plan: Plan
    settings: Settings
    trust: bool
    timeout: int
    plugins: Sequence[Path] = ()

    def device(self, local_rank: int) -> str:
        return device_of_rank(default_device(self.plan.device), local_rank)


def join_job(run: Run) -> None:
    """Be one of the ranks that torchrun started."""
    with _ended_cleanly():
        sinks = _serve(run, int(os.environ["LOCAL_RANK"]), None)
    if os.environ["RANK"] == "0":
        say(f"Wrote {' and '.join(sinks)}")


def launch(run: Run, count: int) -> None:
    """Start `count` ranks. They meet through a file, and talk over loopback."""
    run.plan.keywords()
    require_present(run.device(count - 1))
    if count * _RANK_BYTES > (room := available_memory()):
        raise InputError(
            f"{count} ranks need over {format_size(count * _RANK_BYTES)} just to start, "
            f"and this machine has {format_size(room)} available"
        )
    threads = torch.get_num_threads()
    threads = threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // count)
    with _ended_cleanly(), contextlib.ExitStack() as stack:
        folder, given = Path(stack.enter_context(tempfile.TemporaryDirectory())), run.outputs
        if is_packed := len(given) == 1 and is_archive(given[0]):
            require_outputs({"": given[0]}, [run.model, *(f.rpartition("=")[2] for f in run.files)])
            # In a folder that goes, with whatever a killed rank has left in it.
            run = attrs.evolve(run, outputs=[str(stack.enter_context(replacing(given[0])))])
        arguments = run, count, threads, folder
        started: Any = start_processes(_worker, arguments, count, join=False)
        try:
            codes = _awaited(started.processes)
        finally:
            for process in started.processes:
                process.kill()
                process.join()
            sinks = json.loads((folder / _SINKS).read_text()) if (folder / _SINKS).exists() else []
            for path in sinks:
                _clear_stage(Path(path).expanduser())
        if any(codes):
            raise _cause(codes, folder, run.timeout)
    say(f"Wrote {' and '.join(given if is_packed else sinks)}")


def _clear_stage(path: Path) -> None:
    """What a first rank that was killed has begun. A stage that is in use is refused."""
    if (format := format_of(path)) and Stage.path_for(path).parent.exists():
        with contextlib.suppress(InputError, OSError):
            Stage(path, is_folder=format.name == "Zarr").close()


def _awaited(processes: Sequence[Any]) -> list[int | None]:
    """The exit codes, once all have ended or one has failed. None is for one that still runs."""
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            multiprocessing.connection.wait(running, _GRACE)
            break
        multiprocessing.connection.wait(running)
    return [process.exitcode for process in processes]


def _cause(codes: Sequence[int | None], folder: Path, timeout: int) -> RankError:
    """The first failure, rather than those of the ranks that only lost touch with it."""
    notes = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    for note in notes:
        if not note["lost"]:
            error = RankError(note["message"])
            error.exit_status = note["status"]
            return error
    for rank, code in enumerate(codes):
        if code and code < 0:
            hint = ", perhaps for lack of memory" * (code == -signal.SIGKILL)
            return RankError(f"rank {rank} was ended by signal {-code}{hint}")
    if notes:
        return RankError(f"a rank did not answer within {timeout} s: {notes[0]['message']}")
    rank, code = next(pair for pair in enumerate(codes) if pair[1])
    return RankError(f"rank {rank} ended with status {code}")


def _worker(rank: int, run: Run, count: int, threads: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # which torch has sent if the launcher dies
    torch.set_num_threads(threads)
    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    try:
        store = dist.FileStore(str(folder / "store"), count)  # type: ignore[attr-defined]
        store.set_timeout(datetime.timedelta(seconds=run.timeout))
        _serve(run, rank, folder, store=store, rank=rank, world_size=count)
    except Exception as error:
        status, message = explained(error)
        if not isinstance(error, AnfoptError):
            message = f"rank {rank} failed: {message}"
        lost = isinstance(error, RankError) and isinstance(error.__cause__, RuntimeError)
        with replacing(folder / f"{rank:06}.json") as path:
            path.write_text(json.dumps({"status": status, "message": message, "lost": lost}))
        if os.environ.get("ANFOPT_TRACEBACK"):
            traceback.print_exc()
        raise SystemExit(status) from error


def _serve(run: Run, local_rank: int, folder: Path | None, **meeting: Any) -> list[str]:
    device = run.device(local_rank)
    require_present(device)
    enter_rank(device)
    timeout = datetime.timedelta(seconds=run.timeout)
    try:
        dist.init_process_group("gloo", timeout=timeout, **meeting)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise RankError(f"the ranks did not meet within {run.timeout} s: {cause}") from error
    try:
        return _run_rank(run, device, folder)
    finally:
        dist.destroy_process_group()


def _run_rank(run: Run, device: str, folder: Path | None) -> list[str]:
    """Rank 0 alone reports. Returns the outputs' paths. `folder` is the launcher's."""
    first, plan = dist.get_rank() == 0, run.plan
    with progress() if first else shown_by(lambda _: None) as step:
        with agreeing():
            step(f"Reading {run.model}")
            run_files(run.plugins)
            graph = with_shapes(formats.load(run.model, trust=run.trust), plan.keywords()["shape"])
            sources, sinks = named_files(graph, run.files, run.outputs)
            runner = Runner(graph, run.settings, Planner(graph, device, None, None, tune=False))
            if first and folder:
                with replacing(folder / _SINKS) as path:
                    path.write_text(json.dumps(list(sinks.values())))
        step(f"Planning for {dist.get_world_size()} ranks")
        once = functools.cache(step)
        listener = Listener(complain if first else lambda _: None, lambda *_: once("Running"))
        streamer = functools.partial(
            RankStreamer, strategy=plan.strategy, max_memory=plan.max_memory, device=device
        )
        written, report = run_on_ranks(runner, sources, sinks, [run.model], listener, streamer)
        with agreeing():  # no rank reports success unless the outputs have appeared
            pass
    if first:
        print_refusals(report, complain)
        rows = enumerate(report.ranks)
        cells = [
            [str(rank), format_flops(r.flops), format_size(r.memory), format_size(r.sent)]
            for rank, r in rows
        ]
        table(["rank", "FLOPs", "memory", "sent"], cells)
        print_arrays({each.name: each for each in written})
    return list(sinks.values())


@contextlib.contextmanager
def _ended_cleanly() -> Iterator[None]:
    """Launchers end a job with SIGTERM: treat it as an interrupt, which removes what was begun."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
