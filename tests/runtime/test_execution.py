"""A loop that is stepped by hand, from a source and to a sink of the caller's."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.runtime.execution import Sink
from anfopt.runtime.loop import LoopRunner

SHAPE = (1, 16, 64, 64)


class Recording:
    """Has only the rows that have arrived, and hands out copies of them."""

    def __init__(self, x, arrived=SHAPE[2]):
        self.data, self.arrived, self.widest = x.numpy(), arrived, 0

    def __call__(self, rows):
        if rows.start + rows.size > self.arrived:
            raise EOFError
        self.widest = max(self.widest, rows.size)
        return torch.tensor(self.data.take(range(rows.start, rows.start + rows.size), rows.axis))


class Strips(Sink):
    def __init__(self):
        self.strips = []

    def write(self, rows, strip):
        self.axis = axis = rows.axis
        assert rows == (0, axis, sum(each.shape[axis] for each in self.strips), strip.shape[axis])
        self.strips.append(strip)

    def joined(self):
        return torch.cat(self.strips, self.axis)


@pytest.fixture(params=[{"H": 8}, {"H": 8, "W": 8}], ids=str)
def case(request):
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 5, padding=2)
    net = nn.Sequential(*layers).eval().requires_grad_(False)
    graph = anfopt.from_torch(net, (torch.empty(SHAPE),))
    graph = anfopt.optimize(graph, strategy={"regions": [{"tile": request.param}]}).graph
    kernels = (each.function for each in anfopt.to_module(graph).program.instructions)
    (loop,) = (each for each in kernels if isinstance(each, LoopRunner))
    return net, loop


def test_strips_leave_while_rows_still_arrive(case):
    net, loop = case
    x, sink, early = torch.randn(SHAPE), Strips(), None
    source = Recording(x, arrived=0)
    with contextlib.closing(loop.start(source, sink)) as execution:
        while not execution.done:
            wanted = max(rows.start + rows.size for rows in execution.windows())
            if wanted > source.arrived:
                with pytest.raises(EOFError):
                    execution.step()
                source.arrived, early = wanted, len(sink.strips)
            execution.step()
    assert early >= 6 and source.widest <= 16
    assert relative_error(sink.joined(), net(x)) < 1e-5


def test_executions_of_one_loop_take_turns_on_any_thread(case):
    net, loop = case
    inputs, sinks = torch.randn(2, *SHAPE), [Strips(), Strips()]
    first, second = (loop.start(Recording(x), sink) for x, sink in zip(inputs, sinks, strict=True))
    first.step()
    with ThreadPoolExecutor(1) as other:
        while not first.done:
            second.step()
            other.submit(first.step).result()
    first.close()
    second.step()
    second.close()
    for x, sink in zip(inputs, sinks, strict=True):
        assert relative_error(sink.joined(), net(x)) < 1e-5
