"""Sharded inference on real ranks, against the unsplit module in plain torch."""

import contextlib
import copy
import datetime
import functools
import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import anfopt
from anfopt.check.compare import relative_error, tolerance
from anfopt.cli.launching import Run, _run_rank
from anfopt.cli.options import Plan
from anfopt.distributed import shard_inference
from anfopt.errors import BudgetError, InputError, RankError
from anfopt.jobs.settings import Settings

SCALES = {
    "resnet50": 1 / 16,
    "mobilenet": 1 / 20,
    "unet2d": 1 / 25,
    "upscaler": 1 / 24,
    "vocoder": 1 / 256,
    "vae": 1 / 14,
    "unet3d": 1 / 5,
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Saves a workload's architecture with seeded weights, an input, and plain torch's answer."""
    for package in ("monai", "diffusers"):
        pytest.importorskip(package, reason="needs the bench extra")
    transformers = pytest.importorskip("transformers", reason="needs the bench extra")

    def resnet():
        backbone = transformers.ResNetModel(transformers.ResNetConfig())
        return workloads.enliven(workloads.Features(backbone), slope=1.5)

    @functools.cache
    def save(name):
        module, (x,) = workloads.build(name, SCALES[name])
        folder = tmp_path_factory.mktemp(name)
        anfopt.save(anfopt.from_torch(module, (x,)), folder / "model.anf")
        torch.save((x, module(x)), folder / "data")
        return folder

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        workloads = importlib.import_module("benchmarks.workloads")
        patch.setitem(
            workloads.WORKLOADS, "resnet50", (resnet, *workloads.WORKLOADS["resnet50"][1:])
        )
        yield save


def workload(folder):
    x, want = torch.load(folder / "data")
    module = shard_inference(anfopt.load(folder / "model.anf"))
    got, report = module(x), module.report
    assert all(rank.flops for rank in report.ranks)
    return None if got is None else relative_error(got, want)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", SCALES)
def test_the_workloads_give_the_same_answer(ranks, exported, name, size):
    error, *others = ranks(size).run(workload, exported(name))
    assert error <= tolerance(torch.float32)
    assert others == [None] * (size - 1)


def made(make, shape, seed=0):
    torch.manual_seed(seed)
    module = make().eval().requires_grad_(False)
    x = torch.randn(shape) + torch.linspace(-2, 2, shape[2])[:, None]
    return anfopt.from_torch(module, (x,)), x, module(x)


def normed():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 3))


def field_cases():
    def same(make, shape, **strategy):
        graph, x, want = made(make, shape)
        module = shard_inference(graph, strategy={"version": 1, **strategy}, gather="all")
        for _ in range(2):
            assert relative_error(module(x), want) <= tolerance(torch.float32)
        return [rank.flops > 0 for rank in module.report.ranks]

    def dilated():
        return nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=3, dilation=3) for _ in range(2)))

    for halo in ("keep", "exchange"):
        assert all(same(dilated, (1, 2, 5, 6), regions=[{"halo": halo}]))
        assert not all(same(dilated, (1, 2, 3, 6), regions=[{"halo": halo}]))
    for axis in ("N", "H"):
        assert all(same(lambda: nn.Conv2d(3, 8, 7, 2, 3), (4, 3, 33, 33), regions=[{"axis": axis}]))
    split = {"axis": "CIN", "parts": 2, "devices": ["rank:3", "rank:2"]}
    busy = same(lambda: nn.Conv2d(8, 8, 3), (1, 8, 9, 9), ops={"Conv2D": split})
    assert busy == [False, False, True, True]
    assert all(
        same(lambda: nn.Conv2d(8, 8, 3), (1, 8, 9, 9), ops={"Conv2D": {"axis": "COUT", "parts": 4}})
    )


def test_uneven_and_empty_shards_strides_and_channel_splits_in_a_subgroup(ranks):
    ranks(4).run(field_cases)


def deserted():
    """Ranks 1 and 2 are to reduce a convolution's parts, but rank 1 never starts."""
    graph, x, _ = made(lambda: nn.Conv2d(8, 8, 3), (1, 8, 9, 9))
    split = {"axis": "CIN", "parts": 2, "devices": ["rank:2", "rank:1"]}
    module = shard_inference(graph, strategy={"version": 1, "ops": {"Conv2D": split}})
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    usual, backend.options._timeout = backend.options._timeout, datetime.timedelta(seconds=1)
    try:
        if dist.get_rank() == 2:
            with pytest.raises(RankError, match="CollectiveReduce over group 'owners' failed"):
                module._local.run_flat([x])
    finally:
        backend.options._timeout = usual
    dist.barrier()


def test_a_subgroup_has_the_job_s_timeout(ranks):
    ranks(3).run(deserted)


def from_onnx(path):
    x, want = torch.load(path.with_name("data"))
    module = shard_inference(anfopt.load(path), shape={"input": x.shape}, gather="all")
    assert all(rank.flops and rank.sent for rank in module.report.ranks)
    return relative_error(module(x), want)


@pytest.mark.filterwarnings("ignore")  # the exporter that needs no onnxscript is deprecated
def test_an_onnx_model_gives_onnx_runtime_s_answer(ranks, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    x = torch.randn(1, 2, 23, 8) + torch.linspace(-2, 2, 23)[:, None]
    path, names = tmp_path / "model.onnx", {"input_names": ["input"]}
    torch.onnx.export(normed(), (x,), path, dynamo=False, dynamic_axes={"input": [2]}, **names)
    (want,) = runtime.InferenceSession(path).run(None, {"input": x.numpy()})
    torch.save((x, torch.from_numpy(want)), tmp_path / "data")
    assert max(ranks(3).run(from_onnx, path)) <= tolerance(torch.float32)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3)
        self.register_buffer("level", torch.zeros(1))

    def forward(self, x):
        y = self.conv(x.mul_(2)) + self.level
        self.level.add_(y.amax())
        return y


def keeps_state():
    torch.manual_seed(0)
    plain, x = Stateful().requires_grad_(False), torch.randn(1, 2, 12, 6)
    module = shard_inference(anfopt.from_torch(copy.deepcopy(plain), (x.clone(),)))
    ours, theirs = x.clone(), x.clone()
    for _ in range(3):
        got, want = module(ours), plain(theirs)
        assert got is None or relative_error(got, want) <= 1e-4
        assert torch.equal(ours, theirs)


def test_every_rank_writes_to_its_inputs_and_buffers(ranks):
    ranks(2).run(keeps_state)


def left_sharded():
    graph, x, want = made(normed, (1, 2, 22, 8))
    ((start, rows),) = shard_inference(graph, gather="none", max_memory="1MiB")(x)
    assert relative_error(rows, want[:, :, start[2] : start[2] + rows.shape[2]]) <= 1e-4
    return start, rows.shape[2]


def test_outputs_can_stay_on_their_ranks(ranks):
    assert ranks(3).run(left_sharded) == [((0, 0, 0, 0), 7), ((0, 0, 7, 0), 7), ((0, 0, 14, 0), 6)]


def disagreements():
    odd = dist.get_rank() == 1
    graph, x, want = made(normed, (1, 2, 22, 8))
    with pytest.raises(RankError, match="rank 1 was given a different model"):
        shard_inference(made(normed, (1, 2, 22, 8), seed=int(odd))[0])
    height = torch.export.Dim("height", min=4)
    dynamic = anfopt.from_torch(nn.ReLU(), (x,), dynamic_shapes=({2: height},))
    with pytest.raises(RankError, match="rank 1 was given inputs of different shapes"):
        shard_inference(dynamic, shape={"input": (1, 2, 8 + odd, 8)})
    with pytest.raises(RankError, match="rank 1 was given settings that give a different plan"):
        shard_inference(graph, strategy={"version": 1, "regions": [{"tile": {"H": 2 + odd}}]})
    with pytest.raises(RankError, match="rank 1 failed: no plan fits") as failed:
        shard_inference(graph, max_memory=16 if odd else None)
    assert failed.value.exit_status == 1
    with pytest.raises(BudgetError):
        shard_inference(graph, max_memory=16)
    with pytest.raises(InputError, match="gather must be"):
        shard_inference(graph, gather="root")
    module = shard_inference(graph, gather="all")
    with pytest.raises(RankError, match=r"rank 1 failed: .*input"):
        module(x[:, :, :9] if odd else x)
    assert relative_error(module(x), want) <= 1e-4


def test_ranks_that_disagree_all_get_the_same_error_and_stay_in_step(ranks):
    ranks(3).run(disagreements)


def reads_its_own_file(folder):
    """As two hosts do. Rank 1's second file differs only in the last rows."""
    rank = dist.get_rank()
    for name, refused in (("x", None), (f"x{rank}", "rank 1 was given different inputs")):
        files = [str(folder / f"{name}.npy")]
        outputs = [str(folder / f"y_{name}.npy")]
        run = Run(folder / "model.anf", files, outputs, Plan(), Settings.of(), False, 60)
        with pytest.raises(RankError, match=refused) if refused else contextlib.nullcontext():
            _run_rank(run, "cpu", None)


def test_a_host_with_another_input_file_ends_the_job(ranks, tmp_path):
    graph, x, _ = made(normed, (1, 2, 200, 8))
    anfopt.save(graph, tmp_path / "model.anf")
    for name, array in (("x", x), ("x0", x), ("x1", x.index_fill(2, torch.arange(190, 200), 0))):
        np.save(tmp_path / f"{name}.npy", array.numpy())
    ranks(2).run(reads_its_own_file, tmp_path)
    assert [path.name for path in tmp_path.glob("y_*")] == ["y_x.npy"]


def test_a_process_group_is_needed():
    with pytest.raises(RankError, match="need a process group"):
        shard_inference(made(normed, (1, 2, 8, 8))[0])
