"""Training on ranks, against one process that trains on the whole batch, in float64."""

import copy
import gc
import io
import os
import signal
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anfopt
from anfopt.distributed import ShardedOptimizer, assign_owners, shard_gradients
from anfopt.errors import InputError, ModelError, RankError
from anfopt.ir import parse
from anfopt.passes import AddReduceOp

SIZES = pytest.mark.parametrize("size", [2, 3])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 6, 3, padding=1)
        self.frozen = nn.Conv2d(6, 6, 1).requires_grad_(False)
        self.norm = nn.GroupNorm(2, 6)
        self.first, self.second = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.second.weight = self.first.weight
        self.wide, self.head = nn.Linear(96, 1400), nn.Linear(1400, 3)

    def forward(self, x):
        x = self.norm(self.frozen(self.stem(x))).tanh()
        x = self.second(self.first(x).tanh()) + x
        return self.head(self.wide(x.flatten(1)).tanh())


def here():
    return os.environ.get("RANK_DEVICE", "cpu")


def built(make=Net, seed=0):
    torch.manual_seed(seed)
    return make().double().to(here())


def batch(step, count):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(count, 2, 4, 4, generator=generator, dtype=torch.float64).to(here()) + 0.3


def own(x, members=None):
    members = members or range(dist.get_world_size())
    return x.chunk(len(members))[members.index(dist.get_rank())]


def assert_same(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-11)


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def grouped(model):
    named = list(model.named_parameters())
    biases = [p for name, p in named if name.endswith("bias")]
    return [{"params": biases, "lr": 3e-3}, {"params": [p for n, p in named if "bias" not in n]}]


def follows(kind, options, ranks=None):
    """With accumulation, clipping, a scheduler, changing batch sizes, a thaw and a restart."""
    rank, members = dist.get_rank(), ranks or list(range(dist.get_world_size()))
    if rank not in members:
        return None
    kind, reference = getattr(torch.optim, kind), built(seed=members[0])
    model = built(seed=rank).to(memory_format=torch.channels_last)
    assert shard_gradients(model, ranks=ranks, bucket_size="4KiB") is model
    owners = {name: members[i] for name, i in assign_owners(model, len(members)).items()}
    plain = kind(grouped(reference), **options)
    sharded = ShardedOptimizer(model, kind, grouped(model), **options)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (plain, sharded)]
    for step in range(6):
        for each in (model, reference):
            each.frozen.requires_grad_(step >= 4)
        for part in range(1 + step % 2):
            x = batch(10 * step + part, len(members) * (1 + step))
            reference(x).square().mean().backward()
            model(own(x, members)).square().mean().backward()
        for name, owner in owners.items():
            got, want = model.get_parameter(name).grad, reference.get_parameter(name).grad
            torch.testing.assert_close(got, want if owner == rank else None, rtol=0, atol=1e-11)
        if step in (1, 2):
            order = 2.0 if step == 1 else torch.inf
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01, order)
            torch.testing.assert_close(sharded.clip_grad_norm_(0.01, order), norm)
        for optimizer, scheduler in zip((plain, sharded), schedulers, strict=True):
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=step != 2)
        assert_same(model, reference)
        if step == 3:
            state, schedule = saved(sharded.state_dict()), schedulers[1].state_dict()
            assert state["param_groups"] == plain.state_dict()["param_groups"]
            want = plain.state_dict()["state"]
            want = {key: want[key] for key in state["state"]}
            torch.testing.assert_close(state["state"], want, check_device=False)
            sharded = ShardedOptimizer(model, kind, grouped(model), **options)
            schedulers[1] = torch.optim.lr_scheduler.StepLR(sharded, 2, 0.5)
            sharded.load_state_dict(state)
            schedulers[1].load_state_dict(schedule)
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(x), reference(x))
        model.train()
    return [name for name, p in model.named_parameters() if p in sharded.state]


@SIZES
@pytest.mark.parametrize(
    ("kind", "options"),
    [("AdamW", {"lr": 1e-3}), ("SGD", {"lr": 0.01, "momentum": 0.9}), ("Adagrad", {"eps": 1e-6})],
)
def test_training_follows_one_process(ranks, size, kind, options):
    kept = ranks(size).run(follows, kind, options)
    assert all(kept)
    assert sorted(name for names in kept for name in names) == sorted(
        dict(Net().named_parameters())
    )


def test_training_over_each_transport(job):
    assert all(job.run(follows, "SGD", {"lr": 0.01, "momentum": 0.9}))


def test_training_on_some_of_the_ranks(ranks):
    assert ranks(3).run(follows, "AdamW", {"lr": 1e-3}, [2, 1])[0] is None


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.unused = nn.Linear(32, 32), nn.Linear(2, 2)
        self.table = nn.Embedding(4, 32, sparse=True)
        self.heads = nn.ModuleList(nn.Linear(32, 1) for _ in range(3))
        self.phase = nn.Parameter(torch.randn(32, dtype=torch.complex128))

    def forward(self, x, head):
        x = self.trunk(x.flatten(1)) * self.phase.abs() + self.table(torch.tensor(head))
        for _ in range(2):
            x = checkpoint(self.trunk, x.tanh(), use_reentrant=True)
        return self.heads[head](x).square().mean()


def branching():
    rank, size = dist.get_rank(), dist.get_world_size()
    reference, model = built(Branches), shard_gradients(built(Branches), bucket_size="1KiB")
    reference.table.sparse = False
    plain = torch.optim.AdamW(reference.parameters(), weight_decay=0.5)
    sharded = ShardedOptimizer(model, torch.optim.AdamW, weight_decay=0.5)
    for step in range(3):
        parts = batch(step, 2 * size).chunk(size)
        (sum(reference(x, (i + step) % 3) for i, x in enumerate(parts)) / size).backward()
        sharded.step(lambda: model(parts[rank], (rank + step) % 3).backward())  # noqa: B023
        plain.step()
        assert_same(model, reference)
        for each in (model, reference):
            each.zero_grad()


@SIZES
def test_ranks_that_use_different_parameters_and_nested_backward(ranks, size):
    ranks(size).run(branching)


def leaves_the_module_ordinary():
    model = shard_gradients(built(lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))))
    optimizer = ShardedOptimizer(model, torch.optim.SGD, lr=0.1)
    x, alone = own(batch(0, 4)), copy.deepcopy(model)
    local = torch.autograd.grad(model(x).exp().sum(), model[0].weight)
    alone(x).exp().sum().backward()
    torch.testing.assert_close(local[0], alone[0].weight.grad)
    model(x).exp().sum().backward()
    optimizer.step()
    state, parameter = copy.deepcopy(model.state_dict()), weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert parameter() is None
    return state


def test_buffers_agree_and_copies_and_autograd_grad_stay_local(ranks):
    first, second = ranks(2).run(leaves_the_module_ordinary)
    assert first["1.running_mean"].abs().min() > 0
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def most_buckets_held(bucket_size):
    from anfopt.distributed.gradients import reducers

    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(40)))
    reducer, held = reducers[shard_gradients(model, bucket_size=bucket_size)], []

    def count(_):
        others = (bucket for bucket in reducer._buckets if bucket.op.root_id != dist.get_rank())
        held.append(sum(bucket.data is not None for bucket in others))

    for layer in model:
        layer.weight.register_hook(count)
    model(torch.ones(1, 64)).sum().backward()
    count(None)
    return max(held), held[-1], sum(layer.weight.grad is not None for layer in model)


def test_gradients_of_other_ranks_are_freed_during_backward(ranks):
    assert ranks(2).run(most_buckets_held, "32KiB") == [(2, 0, 20)] * 2


def test_only_one_bucket_that_is_larger_than_the_size_is_held(ranks):
    assert ranks(2).run(most_buckets_held, "1KiB") == [(1, 0, 20)] * 2


def refusals():
    with pytest.raises(RankError, match=r"different models: rank 0 has 'weight'.*\(2, 2\).*rank 2"):
        shard_gradients(nn.Linear(2, 3 if dist.get_rank() == 2 else 2))
    with pytest.raises(InputError, match="no rank owns 'weight'"):
        ShardedOptimizer(nn.Linear(2, 2), torch.optim.SGD)
    model = shard_gradients(nn.Linear(2, 2))
    with pytest.raises(InputError, match=r"'0\.weight' is already sharded"):
        shard_gradients(nn.Sequential(model))
    with pytest.raises(InputError, match="not its parameters"):
        ShardedOptimizer(model.parameters(), torch.optim.SGD)
    with pytest.raises(InputError, match="LBFGS"):
        ShardedOptimizer(model, torch.optim.LBFGS)
    optimizer, scaler = ShardedOptimizer(model, torch.optim.SGD), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(2)).sum()).backward()
    with pytest.raises(InputError, match="GradScaler"):
        scaler.step(optimizer)
    with pytest.raises(InputError, match="moved or cast"):
        ShardedOptimizer(model.double(), torch.optim.SGD).step()


def test_refusals(ranks):
    ranks(3).run(refusals)


def test_without_a_process_group():
    with pytest.raises(RankError, match="torchrun"):
        anfopt.distributed.shard_gradients(Net())


def test_owners_are_balanced_by_size():
    sizes = {"a": 1, "b": 5, "c": 3, "d": 8, "e": 1}
    model = nn.ParameterDict({name: torch.ones(size) for name, size in sizes.items()})
    assert assign_owners(model, 2) == {"a": 0, "b": 1, "c": 1, "d": 0, "e": 1}


def graph_follows(path):
    reference, model = built(), anfopt.to_module(anfopt.load(path))
    plain = torch.optim.AdamW(reference.parameters())
    sharded = ShardedOptimizer(model, torch.optim.AdamW)
    for step in range(3):
        x = batch(step, 2 * dist.get_world_size())
        reference(x).square().mean().backward()
        model(own(x)).square().mean().backward()
        for name, op in model.reductions.items():
            assert (model.get_parameter(name).grad is None) == (op.root_id != dist.get_rank())
        for optimizer in (plain, sharded):
            optimizer.step()
            optimizer.zero_grad()
        got, want = dict(model.named_parameters()), dict(reference.named_parameters())
        torch.testing.assert_close(got, want, rtol=0, atol=1e-11)


@SIZES
def test_a_saved_graph_trains_like_its_module(ranks, size, tmp_path):
    graph = anfopt.from_torch(built(), (batch(0, 2),))
    passes = [AddReduceOp(assign_owners(built(), size), average=True), "cleanup"]
    anfopt.save(anfopt.optimize(graph, passes=passes).graph, tmp_path / "net.anf")
    ranks(size).run(graph_follows, tmp_path / "net.anf")


GRAPH = """
graph $g(%x: f64[3]) {
  %a = Pointwise{fn="square"}(%x)
  %b = Pointwise{fn="neg"}(%x)
  %c = Pointwise{fn="add"}(%a, %a)
  return (%a, %b, %c)
}"""


def directions():
    rank = dist.get_rank()
    x = torch.full([3], rank + 1.0, dtype=torch.float64, requires_grad=True)
    graph = anfopt.optimize(parse(GRAPH), passes=AddReduceOp({"x": 1})).graph
    a, b, _ = anfopt.to_module(graph)(x)
    assert torch.equal(a, x * x)
    (a + b).sum().backward()
    passes = [AddReduceOp({"a": 0, "b": 0}, "forward"), "fuse_collectives"]
    values = anfopt.to_module(anfopt.optimize(parse(GRAPH), passes=passes).graph)(x.detach())
    with pytest.raises(ModelError, match="do not flow through a CollectiveReduce"):
        anfopt.to_module(anfopt.optimize(graph, passes=passes).graph)(x)
    return None if x.grad is None else x.grad.tolist(), [value[0].item() for value in values]


def test_both_directions(ranks):
    (no_gradient, values), (gradient, _) = ranks(2).run(directions)
    assert no_gradient is None and gradient == [1.0 + 3.0] * 3
    assert values == [5.0, -3.0, 10.0]


def loses_a_rank():
    """Rank 1 dies halfway through its second backward."""
    model = shard_gradients(built(), bucket_size="4KiB")
    optimizer = ShardedOptimizer(model, torch.optim.AdamW)
    try:
        for step in range(3):
            if (step, dist.get_rank()) == (1, 1):
                model.first.bias.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            model(own(batch(step, 6))).square().mean().backward()
            optimizer.step()
    except RankError as error:
        return step, "another rank may have stopped" in str(error), "Timed out" in str(error)


def test_a_rank_that_is_killed_stops_the_other_at_once(ranks):
    assert ranks(2).run(loses_a_rank) == [(1, True, False), EOFError]
