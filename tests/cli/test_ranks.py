"""`anfopt run` on ranks. A launch costs a few imports of torch, so each checks several things."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import anfopt as library
from anfopt.check.compare import relative_error
from anfopt.data import create_sink, open_source

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def image(tmp_path):
    x = torch.randn(1, 3, 45, 20)
    np.save(tmp_path / "x.npy", x.numpy())
    return x


def test_ranks_give_the_same_answer_and_report_what_they_sent(
    net, dynamic_model, image, strategy, tmp_path
):
    plan = strategy("regions: [{halo: exchange, devices: ['rank:1', 'rank:0']}]")
    command = [sys.executable, "-m", "anfopt", "run", dynamic_model, "--input", "image=x.npy"]
    options = ["-o", "y.npz", "--ranks", "2", "--strategy", plan, "--max-memory", "1MiB"]
    done = subprocess.run(
        [*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert (
        relative_error(torch.from_numpy(np.load(tmp_path / "y.npz")["output"]), net(image)) <= 1e-4
    )
    header, first, second = done.stdout.splitlines()[:3]
    assert header.split() == ["rank", "FLOPs", "memory", "sent"]
    assert first.endswith(" 640 B"), "one row of 8 channels"
    assert second.endswith(" 4.2 KiB"), "that, and 23 rows of the output"
    assert sorted(os.listdir(tmp_path)) == ["x.npy", "y.npz"]


def test_ranks_write_their_own_chunks_of_labels(anfopt, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 3, padding=1)]
    model, x = nn.Sequential(*layers).eval(), torch.randint(256, (600, 300, 3), dtype=torch.uint8)
    with create_sink("x.tif", x.shape, "u1", "YXC") as sink:
        sink.write((), x.numpy())
    scores = model(seen := x.permute(2, 0, 1)[None].contiguous() / 255)[0].detach()
    path = tmp_path / "model.anf"
    library.save(library.from_torch(model, (seen,)), path)
    options = ("--scale", "1/255", "--argmax", "--ranks", 2)
    ran = anfopt("run", path, "--input", "x.tif", "-o", "y.zarr", *options)
    assert ran.status == 0, ran.err
    assert "refused" not in ran.err
    with open_source("y.zarr") as labels:
        chosen = scores.gather(0, torch.from_numpy(labels.read()).long()[None])[0]
    assert (scores.amax(0) - chosen).max() <= 1e-4 * scores.abs().max()
    assert not list(tmp_path.glob(".anfopt*"))


class Checked(nn.Module):
    """Fails, for a negative input, on the rank that gathers the output."""

    def forward(self, image):
        torch._assert_async(image.min() > -100, "the image is out of range")
        return torch.conv2d(image, torch.ones(1, 3, 3, 3))


def test_a_rank_that_fails_ends_the_job_with_its_own_error(anfopt, export, image, tmp_path):
    np.save("x.npy", image.numpy() - 1000)
    model = export(Checked(), image)
    ran = anfopt("run", model, "--input", "image=x.npy", "-o", "y.npy", "--ranks", 2)
    (line,) = ran.err.splitlines()
    assert ran.status == 2
    assert line.startswith("error: rank 0 failed: RuntimeError: the image is out of range")
    assert os.listdir(tmp_path) == ["x.npy"]


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    """Takes far longer than it takes a test to stop it, and exchanges rows all along."""
    layers = [nn.Conv2d(3, 3, 31, padding=15), nn.GroupNorm(1, 3)] * 60
    path = tmp_path_factory.mktemp("slow") / "model.anf"
    library.save(library.from_torch(nn.Sequential(*layers), (torch.zeros(1, 3, 768, 768),)), path)
    return path


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (signal.SIGKILL, "was ended by signal 9"),
        (signal.SIGSTOP, "a rank did not answer within 20 s"),
    ],
)
def test_a_rank_that_is_killed_or_stalls_ends_the_job(slow_model, tmp_path, sent, message):
    np.save(tmp_path / "x.npy", np.ones((1, 3, 768, 768), np.float32))
    (tmp_path / "y.npy").write_text("as it was")
    command = [sys.executable, "-m", "anfopt", "run", slow_model, "--input", "input=x.npy"]
    options = ["-o", "y.npy", "--ranks", "2", "--timeout", "20"]
    with psutil.Popen([*command, *options], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any(line.startswith("Running") for line in job.stderr)
            children = job.children()
            workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
            addresses = {link.laddr.ip for worker in workers for link in worker.net_connections()}
            workers[sent == signal.SIGSTOP].send_signal(sent)
            _, errors = job.communicate(timeout=120)
        finally:
            if job.poll() is None:
                job.terminate()
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    (line,) = errors.splitlines()
    assert job.returncode == 2 and line.startswith("error: ") and message in line
    assert not any(worker.is_running() for worker in workers)
    assert sorted(os.listdir(tmp_path)) == ["x.npy", "y.npy"]
    assert (tmp_path / "y.npy").read_text() == "as it was"


def test_torchrun_needs_no_flag(net, dynamic_model, image, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "anfopt", "run", dynamic_model, "--input", "image=x.npy", "-o", "y.npy"]
    done = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *command],
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote y.npy") == 1
    assert relative_error(torch.from_numpy(np.load(tmp_path / "y.npy")), net(image)) <= 1e-4
    assert sorted(os.listdir(tmp_path)) == ["x.npy", "y.npy"]


def test_flags_that_would_be_ignored_are_refused(
    anfopt, dynamic_model, image, strategy, monkeypatch
):
    run = ("run", dynamic_model, "--input", "image=x.npy", "-o", "y.npy")
    assert "it needs --ranks" in anfopt(*run, "--timeout", 5).error
    assert "--ranks" in anfopt(*run, "--ranks", 0).error
    assert "needs ranks" in anfopt(*run, "--strategy", strategy("devices: ['rank:0']")).error
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert "torchrun has already started" in anfopt(*run, "--ranks", 2).error
