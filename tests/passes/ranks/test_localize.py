"""Each rank's graph runs on the tuned runtime, in a thread, over a stand-in for the transport.

A send blocks until it is received, as under NCCL, so a wrong order shows as a timeout.
"""

import collections
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import anfopt
from anfopt import ops
from anfopt.analysis.storage import Storage
from anfopt.check.compare import compare_outputs
from anfopt.distributed import inference
from anfopt.distributed.inference import ShardedModule, plan_rank
from anfopt.errors import BudgetError, InputError, StrategyError
from anfopt.ir import FuncGraphManager
from anfopt.ops import collectives, groups
from anfopt.passbase import PassContext, Ranks
from anfopt.passes import ShardRanks
from anfopt.passes.ranks import localize
from anfopt.signature.model import example_inputs
from anfopt.testing import assert_pass, graphs, strategies
from anfopt.testing.assertions import assert_same, run_flat

from ...faults import assert_caught

DONE = SimpleNamespace(wait=lambda: None)


class Wire:
    def __init__(self, count):
        self.count, self.local, self.sent = count, threading.local(), [0] * count
        self.boxes = {(a, b): queue.Queue() for a in range(count) for b in range(count)}

    def world(self):
        return self.local.rank, self.count

    def put(self, tensor, to):
        taken = threading.Event()
        self.sent[self.local.rank] += tensor.nbytes
        self.boxes[self.local.rank, to].put((tensor.clone(), taken))
        return taken

    def get(self, sender):
        tensor, taken = self.boxes[sender, self.local.rank].get(timeout=60)
        taken.set()
        return tensor

    def link(self, members, ring=0, device=None):
        own = self.local.rank

        def send(tensors, peer, tag):
            assert self.put(tensors[0], members[peer]).wait(60), "nobody received"
            return DONE

        def recv(tensors, peer, tag):
            message = self.get(members[peer])
            assert message.shape == tensors[0].shape
            tensors[0].copy_(message)
            return DONE

        def gather(out, part):
            for other in set(members) - {own}:
                self.put(part, other)
            out.copy_(torch.cat([part if rank == own else self.get(rank) for rank in members]))
            return DONE

        def reduce(tensors, options):
            if members[options.rootRank] != own:
                return send(tensors, options.rootRank, 0)
            for other in set(members) - {own}:
                tensors[0] += self.get(other)
            return DONE

        return SimpleNamespace(send=send, recv=recv, _allgather_base=gather, reduce=reduce)


def sharded(graph, count, inputs, gather="first", **settings):
    """The ranks' outputs, their graphs, and the report. Checks its figures for bytes sent."""
    plans = [plan_rank(graph, Ranks(count, rank, gather), **settings) for rank in range(count)]
    return run_together(graph, plans, inputs)


def run_together(graph, plans, inputs):
    count = len(plans)
    assert len({local.attrs["plan"] for local, _ in plans}) == 1
    wire = Wire(count)

    def run(rank):
        wire.local.rank = rank
        given = [x.clone() for x in inputs]
        return ShardedModule(graph, *plans[rank]).run_flat(given)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(count) as pool:
        patch.setattr(groups, "world", wire.world)
        patch.setattr(collectives, "world", wire.world)
        patch.setattr(collectives, "communicator", wire.link)
        patch.setattr(
            collectives.PointToPoint, "_link", lambda op, _: (wire.link(range(count)), op.peer)
        )
        patch.setattr(inference, "STRIP_BYTES", 1000)
        outputs = list(pool.map(run, range(count)))
    report = plans[0][1].report
    assert [rank.sent for rank in report.ranks] == wire.sent
    return outputs, [local for local, _ in plans], report


def check(graph, count, gather="first", **settings):
    inputs = example_inputs(graph)
    want = run_flat(graph, inputs)
    outputs, local, report = sharded(graph, count, inputs, gather, **settings)
    if gather == "none":
        outputs = [list(map(assembled, zip(*outputs, strict=True), want))]
    for rank, got in enumerate(outputs):
        if rank and gather == "first":
            assert got == [None] * len(want)
        else:
            assert [str(c) for c in compare_outputs(got, want) if not c.ok] == []
    return local, report


def assembled(parts, like):
    if isinstance(parts[0], torch.Tensor):
        assert all(torch.equal(part, parts[0]) for part in parts)
        return parts[0]
    result, shards = torch.full_like(like, 77), [shard for part in parts for shard in part]
    assert sum(shard.tensor.numel() for shard in shards) == like.numel()
    for start, tensor in shards:
        result[tuple(slice(a, a + n) for a, n in zip(start, tensor.shape, strict=True))] = tensor
    return result


def calls(graph, kind):
    return [node for node in graph.cnodes() if isinstance(node.callee, kind)]


def traced(*layers, shape):
    return anfopt.from_torch(nn.Sequential(*layers).eval(), (torch.zeros(shape),))


def conv(cin, cout, kernel=3, **options):
    return nn.Conv2d(cin, cout, kernel, **{"padding": kernel // 2} | options)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@given(graphs(), st.integers(1, 5), st.sampled_from(["first", "all", "none"]))
def test_the_automatic_plan_gives_the_same_answer(graph, count, gather):
    check(graph, count, gather)


def test_the_pass_alone_is_right_and_a_fault_in_it_is_caught():
    def placed(graph):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ShardRanks, "run", lambda *_: False)
            return plan_rank(graph, Ranks(2))[0]

    def with_the_other_rank(graph, first):
        plans = [(graph.clone(), PassContext(ranks=Ranks(2, rank))) for rank in range(2)]
        for local, context in plans:
            ShardRanks().run(FuncGraphManager(local), context)
        inputs, plans[0] = example_inputs(graph), (first, plans[0][1])
        assert_same(run_together(graph, plans, inputs)[0][0], run_flat(graph, inputs))

    options = {
        "graphs": graphs(layers=["conv", "residual"], tall=True, max_layers=3).map(placed),
        "contexts": lambda graph: st.just(PassContext(ranks=Ranks(2))),
        "compare": with_the_other_rank,
    }
    assert_pass("shard_ranks", **options, settings=settings(max_examples=10))
    fault = localize._Rank.parts, "map(self.value, trees)", "map(self.value, trees[::-1])"
    assert_caught(fault, "shard_ranks", **options)


@given(graphs(tall=True, dims=(2, 3)), st.integers(2, 4), st.data())
def test_streamed_and_banded_shares_give_the_same_answer(graph, count, data):
    outer = "H" if graph.parameters[0].tensor.rank == 4 else "D"
    tile = {outer: data.draw(st.integers(2, 9))} | data.draw(st.sampled_from([{}, {"W": 4}]))
    halo = data.draw(st.sampled_from(["keep", "recompute", "exchange"]))
    barriers = data.draw(st.sampled_from(["keep", "recompute", "host"]))
    region = {"tile": tile, "halo": halo, "barriers": barriers}
    check(graph, count, strategy={"version": 1, "regions": [region]})


@given(st.data())
def test_any_strategy_on_any_ranks_gives_the_same_answer(data):
    graph = data.draw(graphs())
    strategy = data.draw(strategies(graph))
    ranks = st.lists(st.sampled_from(["rank:0", "rank:1", "rank:2"]), max_size=3).map(tuple)

    def placed(entry):
        return entry and attrs.evolve(entry, devices=data.draw(ranks))

    strategy = attrs.evolve(
        placed(strategy),
        ops={key: placed(entry) for key, entry in strategy.ops.items()},
        nodes={key: placed(entry) for key, entry in strategy.nodes.items()},
        regions=tuple(map(placed, strategy.regions)),
    )
    check(graph, 3, data.draw(st.sampled_from(["first", "all"])), strategy=strategy)


def test_halos_come_from_beyond_the_next_rank_and_a_shard_may_be_empty():
    strategy = {"version": 1, "regions": [{"halo": "exchange"}]}
    graph = traced(conv(2, 3), conv(3, 2, padding=3, dilation=3), shape=(1, 2, 5, 6))
    local, _ = check(graph, 4, strategy=strategy)
    assert {node.callee.peer for node in calls(local[0], ops.Receive)} == {1, 2, 3}
    _, report = check(graph, 7, strategy=strategy)
    assert sum(rank.flops == 0 for rank in report.ranks) == 2


def test_exchange_recomputes_nothing_and_sends_one_row_a_layer():
    graph = traced(conv(2, 4), nn.ReLU(), conv(4, 4), nn.ReLU(), conv(4, 2), shape=(1, 2, 30, 8))
    _, report = check(graph, 3, "none", strategy={"version": 1, "regions": [{"halo": "exchange"}]})
    row = 4 * 8 * 4
    assert [rank.sent for rank in report.ranks] == [2 * row, 4 * row, 2 * row]
    assert sum(rank.flops for rank in report.ranks) == report.before.flops
    _, report = check(graph, 3, "none", strategy={"version": 1, "regions": [{"halo": "keep"}]})
    assert [rank.sent for rank in report.ranks] == [0, 0, 0]
    assert sum(rank.flops for rank in report.ranks) > report.before.flops


def normed(shape=(1, 4, 96, 16)):
    blocks = [layer for _ in range(3) for layer in (conv(4, 4), nn.GroupNorm(2, 4), nn.SiLU())]
    return traced(*blocks, conv(4, 2), shape=shape)


KEPT = {"version": 1, "regions": [{"tile": {"H": 4}, "barriers": "keep"}]}


def test_a_shard_is_neither_copied_nor_gathered_and_is_overwritten_in_place():
    local, _ = check(normed(), 3, strategy=KEPT)
    for graph in local:
        assert len(calls(graph, ops.AllGather)) == 3
        assert all(node.abstract.nbytes < 4 * 16 * 4 * 4 for node in calls(graph, ops.Concat))
        assert {node.tensor.sizes[2] for node in calls(graph, ops.Receive)} == {1}
        storage = Storage(graph)
        assert [bool(storage.recycled(n)) for n in calls(graph, ops.Loop)] == [0, 1, 1, 0]


def test_ranks_do_not_wait_for_each_other_in_turn():
    """Even where, as under a stride, the first rank needs nothing from the second."""
    layers = [conv(2, 2, stride=2) for _ in range(3)]
    strategy = {"version": 1, "regions": [{"halo": "exchange"}]}
    local, _ = check(traced(*layers, shape=(1, 2, 64, 8)), 4, strategy=strategy)
    loops_before = collections.defaultdict(lambda: ([], []))
    for rank, graph in enumerate(local):
        done = 0
        for node in graph.cnodes():
            done += isinstance(node.callee, ops.Loop)
            if isinstance(node.callee, ops.Send):
                loops_before[rank, node.callee.peer][0].append(done)
            if isinstance(node.callee, ops.Receive):
                loops_before[node.callee.peer, rank][1].append(done)
    assert loops_before == {(rank, rank + 1): ([1, 2], [1, 2]) for rank in range(3)}


def test_a_rank_reads_only_its_rows_of_the_input():
    graph = traced(conv(2, 2), conv(2, 2), shape=(1, 2, 40, 8))
    for rank, rows in enumerate([(0, 12), (8, 22), (18, 32), (28, 40)]):
        local, _ = plan_rank(graph, Ranks(4, rank))
        (loop,) = calls(local, ops.Loop)
        reads = [(w, stage.count) for stage in loop.callee.stages for w in stage.windows]
        ends = [w.start + (count - 1) * w.stride + w.size for w, count in reads]
        assert (min(w.start for w, _ in reads), max(ends)) == rows


def test_input_channels_reduce_to_the_first_rank_listed_and_output_channels_gather():
    graph = traced(conv(8, 8), conv(8, 6), shape=(1, 8, 9, 7))
    nodes = {
        "0": {"axis": "CIN", "parts": 4, "devices": ["rank:3", "rank:2"]},
        "1": {"axis": "COUT", "parts": 2, "devices": ["rank:3", "rank:1"]},
    }
    local, report = check(graph, 4, strategy={"version": 1, "nodes": nodes})
    reduces = [[node.callee for node in calls(each, ops.CollectiveReduce)] for each in local]
    assert [[(op.root_id, op.group.ranks) for op in found] for found in reduces] == [
        *[[]] * 2,
        *[[(3, (2, 3))]] * 2,
    ]
    whole = 8 * 9 * 7 * 4
    assert [rank.sent for rank in report.ranks] == [0, whole * 3 // 8, whole, whole * 11 // 8]


def test_a_nan_in_one_share_reaches_just_the_outputs_that_it_does_unsplit():
    graph = traced(conv(128, 128), conv(128, 128), shape=(1, 128, 32, 32))
    (x,) = example_inputs(graph)
    x[0, 0, 15, 9] = torch.nan
    (got, _), _, _ = sharded(
        graph, 2, [x], strategy={"version": 1, "regions": [{"halo": "exchange"}]}
    )
    assert all(c.ok for c in compare_outputs(got, run_flat(graph, [x])))


class Noisy(nn.Module):
    def forward(self, x):
        noise = torch.randn(x.shape)
        return torch.conv2d(x * 0 + noise, torch.ones(1, 1, 3, 3), padding=1), noise


def test_all_ranks_see_the_same_random_numbers():
    graph = anfopt.from_torch(Noisy(), (torch.zeros(1, 1, 12, 5),))
    ((blurred, noise), *_), _, _ = sharded(graph, 3, example_inputs(graph))
    torch.testing.assert_close(blurred, torch.conv2d(noise, torch.ones(1, 1, 3, 3), padding=1))


@pytest.mark.parametrize("count", [1, 2])
def test_the_prediction_holds_the_output_unless_it_is_mapped(count):
    graph = traced(conv(2, 16), nn.ReLU(), conv(16, 16), shape=(1, 2, 2048, 2048))
    held, mapped = (
        plan_rank(graph, Ranks(count), strategy=KEPT, mapped_outputs=flag)[1].report.ranks[0].memory
        for flag in (False, True)
    )
    assert held - mapped == graph.output.abstract.nbytes


def test_memory_falls_with_the_ranks_and_the_budget_binds_each():
    graph = normed((1, 4, 8192, 4096))

    def memory(count, **settings):
        _, context = plan_rank(graph, Ranks(count), mapped_outputs=True, **settings)
        return max(rank.memory for rank in context.report.ranks)

    assert memory(4) < 0.35 * memory(1) + graph.output.abstract.nbytes / 4
    with pytest.raises(BudgetError) as refused:
        memory(4, max_memory="1MiB")
    assert memory(4, max_memory=refused.value.smallest) <= refused.value.smallest


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"devices": ["rank:2"]}, "there is no rank:2 in a job of 2 ranks"),
        ({"regions": [{"devices": ["cuda:0", "cuda:1"]}]}, "devices are rank:N, not cuda:0"),
    ],
)
def test_devices_that_the_job_lacks_are_refused(strategy, message):
    with pytest.raises(StrategyError, match=message):
        plan_rank(normed(), Ranks(2), {"version": 1, **strategy})


def test_ranks_need_the_original_model_and_a_strategy_with_ranks_needs_ranks():
    with pytest.raises(InputError, match="already split"):
        plan_rank(anfopt.optimize(normed(), strategy=KEPT).graph, Ranks(2))
    with pytest.raises(StrategyError, match="names rank:1, so it needs ranks"):
        anfopt.optimize(normed(), strategy={"version": 1, "regions": [{"devices": "rank:1"}]})
