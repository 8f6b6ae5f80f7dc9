"""Collectives on real ranks, against the same arithmetic in one process."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

import anfopt
from anfopt import ops
from anfopt.errors import RankError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter, parse, to_text
from anfopt.ops import Effects, Group, evaluate
from anfopt.ops.collectives import REDUCIBLE

FOLDS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "prod": torch.mul}


def here():
    return torch.device(os.environ["RANK_DEVICE"])


def value(rank, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank * 1000 + sum(shape))
    return torch.randint(1, 5, shape, generator=generator).to(dtype)


def expected(op, members, shape, dtype):
    values = [value(rank, shape, dtype) for rank in members]
    if isinstance(op, ops.Broadcast):
        return values[members.index(op.root_id)]
    if isinstance(op, ops.AllGather):
        return torch.cat(values, op.axis)
    total = functools.reduce(FOLDS[op.op], values)
    if isinstance(op, ops.ReduceScatter):
        return total.tensor_split(len(members), op.axis)[members.index(dist.get_rank())]
    return total


def check(op, shapes, dtype=torch.float32):
    rank, members = dist.get_rank(), op.group.ranks or tuple(range(dist.get_world_size()))
    if rank not in members:
        return
    inputs = [value(rank, shape, dtype).to(here()) for shape in shapes]
    if rank % 2:  # the ranks need not agree on a layout
        inputs = [x.mT.contiguous().mT if x.dim() > 1 else x for x in inputs]
    parameters = [Parameter(f"x{i}", AbstractTensor.of(x)) for i, x in enumerate(inputs)]
    graph = parse(to_text(FuncGraph("g", parameters, Effects().add(op, parameters))))
    for result in (anfopt.to_module(graph, here())(*inputs), evaluate(graph, inputs)):
        results = result if len(shapes) > 1 else [result]
        for got, x, shape in zip(results, inputs, shapes, strict=True):
            assert got.device == here() and torch.equal(x.cpu(), value(rank, shape, dtype))
            if not isinstance(op, ops.CollectiveReduce) or rank == op.root_id:
                want = expected(op, members, shape, dtype)
                torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)


def every_collective():
    size = dist.get_world_size()
    groups = [Group("all", tuple(range(size))), Group("last", (size - 1, size - 2))]
    for group in groups[:size]:
        for shapes in ([(6, 12)], [(6, 6, 5), (12, 6), (6, 0), (6, 126)], [(0, 6)]):
            for settings in ({}, {"use_calc_stream": True, "ring_id": 1}):
                common = {"group": group, **settings}
                check(ops.Broadcast(root_id=size - 1, **common), shapes)
                for axis in (0, 1):
                    check(ops.AllGather(axis=axis, **common), shapes)
                for op in FOLDS:
                    check(ops.CollectiveReduce(op=op, root_id=size - 1, **common), shapes)
                    check(ops.AllReduce(op=op, **common), shapes)
                    check(ops.ReduceScatter(op=op, axis=(op == "max" and 1) or 0, **common), shapes)
    check(ops.CollectiveReduce(root_id=1 % size), [(10, 1000)])
    for dtype in REDUCIBLE:
        check(ops.AllReduce(), [(), (7,)], dtype)
    for dtype in (torch.bool, torch.int16, torch.complex64):
        check(ops.Broadcast(), [()], dtype)
        check(ops.AllGather(group=groups[0]), [(3,), (1, 1)], dtype)


def test_every_collective_alone_and_in_buckets(job):
    job.run(every_collective)


def test_every_collective_on_three_ranks(ranks):
    ranks(3).run(every_collective)


def ring(ring_id):
    """The sent buffer is overwritten next, which the message must not show."""
    rank, size = dist.get_rank(), dist.get_world_size()
    x, effects = Parameter("x", AbstractTensor(torch.float32, (300, 1000))), Effects()
    doubled = CNode(ops.Pointwise("add"), [x, x])
    effects.add(ops.Send(peer=(rank + 1) % size, ring_id=ring_id), [doubled])
    negated = CNode(ops.Pointwise("neg"), [doubled])
    got = effects.add(ops.Receive(peer=(rank - 1) % size, ring_id=ring_id, result=x.abstract))
    graph = FuncGraph("g", [x], CNode(MakeTuple(), [effects.after(negated), got]))
    own, received = anfopt.to_module(graph)(value(rank, (300, 1000)))
    assert torch.equal(own, -2 * value(rank, (300, 1000)))
    assert torch.equal(received, 2 * value((rank - 1) % size, (300, 1000)))


@pytest.mark.parametrize(("size", "ring_id"), [(3, 0), (2, 4)])
def test_send_and_receive(ranks, size, ring_id):
    ranks(size).run(ring, ring_id)


def there_and_back():
    """A message far larger than the transport's buffers, which waits for its receiver."""
    rank, x = dist.get_rank(), value(0, (2048, 2048)).to(here())
    send = ops.Send(peer=1 - rank)
    receive = ops.Receive(peer=1 - rank, result=AbstractTensor.of(x))
    if rank == 0:
        send.start([x], here(), False).wait()
    got = receive.start([], here(), False).take()
    if rank == 1:
        send.start([-got], here(), True).wait()
    assert got.device == here() and torch.equal(got, x if rank else -x)


def test_a_large_message(job):
    if job.size == 1:
        pytest.skip("needs a peer")
    job.run(there_and_back)


OVERLAPPED = """
graph $g(%x: f32[4]) {
  %s = InitialState()
  %a = Pointwise{fn="abs"}(%x)
  %r = AllReduce{use_calc_stream=FLAG}(%a, %s)
  %t = UpdateState(%s, %r)
  %b = Pointwise{fn="neg"}(%x)
  %y = Pointwise{fn="mul"}(%b, %r)
  %z = Depend(%y, %t)
  return %z
}"""


def events_of(flag):
    from torch.utils._python_dispatch import TorchDispatchMode

    from anfopt.ops.collectives import Pending

    events, buffers, wait = [], {}, Pending.wait

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if (name := function.__name__.split(".")[0].strip("_")) in ("abs", "neg", "mul"):
                events.append(name)
                buffers[name] = result.data_ptr(), args[-1].data_ptr()
            return result

    def watched(self):
        events.extend(["wait"] * self.is_running)
        wait(self)

    module = anfopt.to_module(parse(OVERLAPPED.replace("FLAG", flag)))
    with pytest.MonkeyPatch.context() as patch, Watching():
        patch.setattr(Pending, "wait", watched)
        assert module(torch.full([4], 3.0)).tolist() == [-18.0] * 4
    assert buffers["mul"][1] == buffers["abs"][0], "the reduction did not run in place"
    return events


def test_the_wait_comes_before_the_first_use(ranks):
    assert ranks(2).run(events_of, "false") == [["abs", "neg", "wait", "mul"]] * 2
    assert ranks(2).run(events_of, "true") == [["abs", "wait", "neg", "mul"]] * 2


def convolved_beside_a_reduction(joined):
    """The convolution is put off until its addition, or reads through the concatenation."""
    x = Parameter("x", AbstractTensor(torch.float32, (1, 16, 8)))
    effects, spent = Effects(), CNode(ops.Pointwise("abs"), [x])
    weight = Parameter.weight("w", torch.ones(16, 16 * (1 + joined), 1))
    conv = ops.Conv((1,), ((0, 0),), (1,))
    first = CNode(ops.Concat(1), [spent, x]) if joined else CNode(conv, [spent, weight])
    reduced = effects.add(ops.AllReduce(use_calc_stream=True), [spent])
    if joined:
        doubled = CNode(ops.Concat(1), [reduced, reduced])
        outputs = [CNode(conv, [CNode(ops.Concat(2), [first, doubled]), weight])]
    else:
        outputs = [CNode(ops.Pointwise("add"), [first, reduced])]
    graph = FuncGraph("g", [x], effects.after(CNode(MakeTuple(), outputs)))
    given = value(dist.get_rank(), x.tensor.sizes)
    assert torch.equal(anfopt.to_module(graph)(given)[0], evaluate(graph, [given])[0])


@pytest.mark.parametrize("joined", [False, True])
def test_a_kernel_reads_an_operand_before_it_is_reduced_in_place(ranks, joined):
    ranks(2).run(convolved_beside_a_reduction, joined)


def refusals():
    x = Parameter("x", AbstractTensor(torch.float32, (2,)))
    for op, message in [
        (ops.Broadcast(root_id=2), r"root_id 2 of a Broadcast is not among ranks \(0, 1\)"),
        (ops.AllReduce(group=Group("g", (0, 1, 5))), "has rank 5, but the job has 2 ranks"),
        (ops.AllReduce(group=Group("g", (1 - dist.get_rank(),))), "is not in group 'g'"),
        (ops.Send(peer=dist.get_rank()), "the peer of its own Send"),
    ]:
        with pytest.raises(RankError, match=message):
            anfopt.to_module(FuncGraph("g", [x], Effects().add(op, [x])))


def test_a_graph_that_does_not_suit_the_job_is_refused_before_it_runs(ranks):
    ranks(2).run(refusals)
