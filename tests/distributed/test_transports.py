"""How ranks connect and fail. Tests that take `job` run on gloo, and on NCCL given the GPUs."""

import contextlib
import datetime
import os
import runpy
import socket
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt import ops
from anfopt.check.compare import relative_error
from anfopt.distributed import shard_inference
from anfopt.errors import RankError
from anfopt.ops import groups, nccl
from anfopt.target.gpus import TYPICAL


def here():
    return torch.device(os.environ["RANK_DEVICE"])


@contextlib.contextmanager
def timeout(seconds):
    """For the communicators that are made meanwhile."""
    default = dist.group.WORLD
    options = default._get_backend(default._device_types[0]).options
    usual, options._timeout = options._timeout, datetime.timedelta(seconds=seconds)
    try:
        yield
    finally:
        options._timeout = usual


def case():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 3)]
    model = nn.Sequential(*layers).double().requires_grad_(False)
    x = torch.randn(1, 2, 40, 9, dtype=torch.float64).cumsum(2)
    return anfopt.from_torch(model, (x,)), x, model(x)


def sharded(made=None):
    """A GPU's rank has not made it current, and only says "cuda"."""
    graph, x, want = made or case()
    entries = [{"regions": [{"halo": halo}]} for halo in ("keep", "exchange")]
    entries += [{"ops": {"Conv2D": {"axis": axis, "parts": 2}}} for axis in ("CIN", "COUT")]
    streamed = {"regions": [{"tile": {"H": 8}}]}
    for strategy in [streamed, *entries * (dist.get_world_size() > 1)]:
        module = shard_inference(graph, strategy=strategy, device=here().type, gather="all")
        for given in (x, x.to(here())):
            got = module(given)
            assert got.device == here() and relative_error(got.cpu(), want) < 1e-10


def test_sharded_inference(job):
    job.run(sharded)


def on_stand_in_gpus():
    """Gloo takes NCCL's place, once the stream has made what is to be sent."""
    made, rank = case(), dist.get_rank()
    stand_ins = runpy.run_path(Path(__file__).parents[1] / "runtime/cuda/conftest.py")

    class Link(Nccl):
        def __init__(self, store, rank, size, options):
            self.gloo, self.ends = dist.ProcessGroupGloo(store, rank, size, options._timeout), []

        def __getattr__(self, name):
            def call(*args):
                tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
                assert {x.device for x in tensors} == {here()}
                torch.cuda.current_stream(here()).synchronize()
                with torch._C._DisableTorchDispatch():
                    getattr(self.gloo, name)(*args).wait()
                return types.SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

            return call

    with pytest.MonkeyPatch.context() as patch:
        gpus = stand_ins["installed"](patch)
        patch.setenv("RANK_DEVICE", f"cuda:{rank}")
        patch.setattr(dist, "ProcessGroupNCCL", Link, raising=False)
        patch.setattr(torch.cuda, "get_device_properties", lambda d: types.SimpleNamespace(uuid=d))
        patch.setattr("anfopt.target.gpus.cost_of", lambda device: TYPICAL)
        patch.setitem(groups._made, dist.group.WORLD, links := {})
        with gpus.entered():
            sharded(made)
        nccl.close(links.values())


def test_sharded_inference_on_stand_in_gpus(ranks):
    ranks(2).run(on_stand_in_gpus)


def stalled():
    """The last rank never comes to the second reduction. A rank alone is too slow for it."""
    reduce, x = ops.AllReduce(ring_id=7), torch.ones(4, device=here())
    groups.communicator(tuple(range(dist.get_world_size())), 8, torch.device("cpu"))  # all are here
    with timeout(10 if here().type == "cuda" and dist.get_world_size() > 1 else 3):  # to connect
        assert reduce.lower(x, None).tolist() == [dist.get_world_size()] * 4
    if dist.get_world_size() == 1:
        torch.cuda._sleep(12 * 10**9)
    if dist.get_rank() == 0:
        with pytest.raises(RankError, match="AllReduce over group 'world' failed on rank 0"):
            reduce.lower(x, None)
    return (x + 1).tolist()


def test_a_timeout_is_an_error_that_the_process_survives(job):
    if job.size == 1 and job.kind == "cpu":
        pytest.skip("nothing can keep it waiting")
    assert job.run(stalled) == [[2.0] * 4] * job.size
    job.broken = job.kind == "cuda"


def on_the_first_gpu():
    with pytest.raises(RankError, match="ranks 0 and 1 are on the same GPU"):
        ops.AllReduce(ring_id=9).lower(torch.ones(4, device="cuda:0"), None)


@pytest.mark.cuda
def test_ranks_that_share_a_gpu_are_told_so(ranks):
    ranks(2).run(on_the_first_gpu)


class Nccl:
    """Notes how it was made and ended."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.made = rank, size, options._timeout.seconds, os.environ["TORCH_NCCL_BLOCKING_WAIT"]
        self.ends = []

    def abort(self):
        self.ends.append("abort")

    def shutdown(self):
        self.ends.append("shutdown")


def connections():
    rank, gpu = dist.get_rank(), torch.device("cuda:0")
    with pytest.MonkeyPatch.context() as patch:
        properties = types.SimpleNamespace(uuid=f"GPU-{rank}")
        patch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        patch.setenv("TORCH_NCCL_BLOCKING_WAIT", "0")
        with timeout(100):
            link, peer = groups.link_to(1 - rank, 0, gpu)  # though the default one takes a GPU's
        assert (link.made, peer) == ((rank, 2, 100, "1"), 1 - rank)
        assert os.environ["TORCH_NCCL_BLOCKING_WAIT"] == "0"
        assert groups.communicator((0, 1), 0, gpu) is link
        if rank == 0:
            with (
                timeout(0.1),
                pytest.raises(RankError, match="may have stopped"),
                groups.communicating("A meeting"),
            ):
                groups.communicator((0, 1), 1, gpu)
        nccl.close([link])
        properties.uuid = "the same"
        with pytest.raises(RankError, match="ranks 0 and 1 are on the same GPU"):
            groups.communicator((0, 1), 2, gpu)
        return link.ends


def test_nccl_has_no_watchdog_and_is_aborted_after_a_failure(ranks):
    assert ranks(2).run(connections) == [["abort"], ["shutdown"]]


def test_communicators_end_with_the_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
    properties = types.SimpleNamespace(uuid="GPU-0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        link = groups.communicator((0,), 0, torch.device("cuda:0"))
    finally:
        dist.destroy_process_group()
    assert link.ends == ["shutdown"]


def calls():
    rank, sent, gather = dist.get_rank(), [], ops.AllGather._call
    x = torch.randn(1, 2, 300, 40, generator=torch.manual_seed(0))
    x[0, 0, 0, 0] = torch.nan
    module = shard_inference(anfopt.from_torch(nn.ReLU(), (x,)), gather="none")

    def counted(self, link, bucket, members):
        sent.append(bucket.nbytes)
        return gather(self, link, bucket, members)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops.AllGather, "_call", counted)
        module(x * (1 + 1e-6 * rank))
    assert len(sent) == 1 and sent[0] < 2100
    with pytest.raises(RankError, match="rank 1 was given different inputs from rank 0: 'input'"):
        module(x + rank)
    module(x)


def test_a_call_compares_its_inputs_in_one_short_message(ranks):
    ranks(2).run(calls)
