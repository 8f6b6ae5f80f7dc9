"""A tuned module inside torch's tracers, compilers and modes."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import anfopt
from anfopt.check.compare import relative_error
from anfopt.ops.tracers import is_traced, unwatched

pytestmark = pytest.mark.filterwarnings("ignore")


class Mixed(nn.Module):
    """Native kernels and torch's operators in turn."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.linear, self.norm = nn.Linear(16, 16), nn.GroupNorm(4, 16)

    def forward(self, x):
        y = self.linear(self.first(x).relu().movedim(1, -1)).movedim(-1, 1)
        return y + self.second(F.silu(self.norm(y)))


def tuned(split, size=24):
    model, (x, other) = Mixed().eval().requires_grad_(False), torch.randn(2, 1, 16, size, size)
    graph = anfopt.from_torch(model, (x,))
    if split:
        graph = anfopt.optimize(graph, strategy={"regions": [{"axis": "H", "parts": 3}]}).graph
    return model, anfopt.to_module(graph), x, other


WRAPPERS = {
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "compile": lambda module, x: torch.compile(module, backend="eager"),
    "autocast": lambda module, x: torch.autocast("cpu")(module),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
    WRAPPERS["trace"] = torch.jit.trace


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_module_gives_the_same_answer(name, split):
    model, module, x, other = tuned(split)
    assert relative_error(WRAPPERS[name](module, x)(other), model(other)) < 1e-5


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_makes_a_large_result_afresh_on_each_call():
    model, module, x, other = tuned(split=True, size=256)
    traced = torch.jit.trace(module, x, check_trace=False)
    for got, given in [(traced(each), each) for each in (x, other)]:
        assert relative_error(got, model(given)) < 1e-5


def test_tensors_without_memory_of_their_own_reach_no_native_kernel():
    model, module, x, other = tuned(split=False)
    assert relative_error(module(TwoTensor(x, other.clone())).b, model(other)) < 1e-5
    assert relative_error(torch.func.functionalize(module)(x), model(x)) < 1e-5
    assert relative_error(module(torch._efficientzerotensor(x.shape)), model(0 * x)) < 1e-4


def test_an_export_in_another_thread_is_not_taken_for_a_tracer_of_this_one():
    seen = []

    def look():
        with unwatched():
            seen.append(is_traced())
        seen.append(is_traced())

    class Looking(torch.nn.Module):
        def forward(self, x):
            seen.append(is_traced())
            other = threading.Thread(target=look)
            other.start()
            other.join()
            return x + 1

    exported = torch.export.export(Looking(), (torch.zeros(2),))
    assert seen == [True, False, False]
    assert exported.module()(torch.ones(2)).tolist() == [2, 2]
