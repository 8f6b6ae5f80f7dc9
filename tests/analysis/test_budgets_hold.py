"""What a call allocates, against the prediction, on graphs with operators that are not modelled.

The allocations are those that torch's profiler counts, so no result depends on timing.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile

import anfopt
from anfopt.errors import BudgetError
from anfopt.runtime.cpu import arena
from anfopt.target import cost

SMALL = 48 << 10
"""For scalars, tables of indices and the like, which the prediction leaves out."""
TILES = 384 << 10
"""For the buffer of fixed size that oneDNN takes for products of half types."""


def filters(x, *sizes):
    return torch.full(sizes, 0.02, dtype=x.dtype)


def wide(function):
    """For operators that have no kernel for half types."""
    return lambda x: function(x.float() if x.itemsize < 4 else x).to(x.dtype)


def rows(x):
    return x[0, :2].flatten(0, 1)


def branches(x):
    def costly(y):
        return y.repeat(3, 1, 1, 1).sort(0).values[:1].contiguous()

    return torch.cond(x.abs().sum() >= 0, costly, lambda y: y.contiguous() + 1, (x,))


LAYERS = {
    "conv": lambda x: F.conv2d(x, filters(x, 8, 8, 3, 3), padding=1).relu(),
    "computed filter": lambda x: F.conv2d(x, x[0, :, None, :3, :3], padding=1, groups=8),
    "dilated": lambda x: F.conv_transpose2d(x, filters(x, 8, 8, 3, 3), padding=2, dilation=2),
    "max pool": lambda x: F.max_pool2d(x, 9, 1, 4) - F.max_pool2d(x, 3, 1, 1),
    "norm": lambda x: F.group_norm(x, 2),
    "linear": lambda x: F.linear(x, filters(x, x.shape[3], x.shape[3])),
    "softmax": lambda x: x.softmax(3),
    "product": lambda x: x @ x.mT[..., :9] @ x[:, :, :9],
    "variance": lambda x: x - x.var(1, keepdim=True),
    "transpose": lambda x: x.transpose(2, 3),
    "subtracted from": lambda x: x - x.sin(),
    "mask": lambda x: x * (x > 0),
    "wider": lambda x: (x + x.double()).to(x.dtype),
    "finite": lambda x: torch.where(x.isfinite(), F.logsigmoid(x), 0),
    "count": lambda x: x + (x > 0).sum(),
    "count by pixel": lambda x: x + (x > 0).sum(1, keepdim=True),
    "topk": lambda x: x - x.flatten().topk(9).values[-1],
    "sort": lambda x: x.sort(2).values,
    "cumsum": lambda x: (x > 0).cumsum(3).to(x.dtype),
    "median": lambda x: x - x.median(),
    "quantile": wide(lambda x: x - x.quantile(0.3)),
    "logsumexp": lambda x: x - x.logsumexp(1, keepdim=True),
    "fft": wide(lambda x: torch.fft.irfft2(torch.fft.rfft2(x), x.shape[2:])),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
    "einsum": lambda x: x + torch.einsum("ij,kj,kl->l", x[0].flatten(0, 1), rows(x), rows(x)),
    "cdist": wide(lambda x: x + torch.cdist(x[0].flatten(0, 1), rows(x)).mean()),
    "cosine": lambda x: x + F.cosine_similarity(x[0, :, :, None, 0], x[0, :, None, :, 0], 0).sum(),
    "index": lambda x: x[:, :, torch.arange(x.shape[2]) * 7 % x.shape[2]],
    "scatter": lambda x: x.scatter_reduce(1, x.argsort(1), x, "mean"),
    "resize": wide(lambda x: x + F.interpolate(x, (2, 400), None, "bicubic", antialias=True).sum()),
    "unfold": lambda x: F.fold(F.unfold(x, 3), x.shape[2:], 3),
    "matrix_exp": wide(lambda x: x + torch.linalg.matrix_exp(x[..., :48, :48].sin() / 9).sum()),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], x[0, :, :, :1]),
    "nonzero": lambda x: x + (x != 7).nonzero().sum(),
    "selection": lambda x: x + x[x != 7].square().mean(),
    "unique": lambda x: x + x.unique(return_inverse=True)[1].max(),
    "cond": branches,
}  # fmt: skip
"""Each keeps the type and the channels. The selections take all of their operand."""


class Chain(nn.Module):
    """Each step is a layer, and whether the chain's input is added to its result."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        y = x
        for name, skip in self.steps:
            y = LAYERS[name](y)
            y = y + x if skip and y.shape == x.shape else y
        return y


@pytest.fixture(autouse=True, scope="module")
def as_if_large():
    """Small buffers are counted twice, for gaps in the heap. That would hide a fault here."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # kernels also take a small buffer for each thread
    limit = cost.CPU.heap_limit
    object.__setattr__(cost.CPU, "heap_limit", 0)  # in place: the runtime's target holds it too
    yield
    object.__setattr__(cost.CPU, "heap_limit", limit)
    torch.set_num_threads(threads)


def allocated(graph, x):
    """The most that torch's allocator holds in a call, with the memory of loops taken from it."""
    module = anfopt.to_module(graph)
    with (
        mock.patch.object(arena, "_lasting", lambda count, dtype: torch.empty(count, dtype=dtype)),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded,
    ):
        module(x)
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def noise(dtype=torch.float32, sizes=(96, 96)):
    return torch.randn(1, 8, *sizes, generator=torch.Generator().manual_seed(0)).to(dtype)


def planned(graph, budget):
    """The plan for this budget, or for the one that the refusal names."""
    try:
        return anfopt.optimize(graph, max_memory=budget)
    except BudgetError as refusal:
        return anfopt.optimize(graph, max_memory=refusal.smallest)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_no_more_than_is_predicted_and_not_far_less(name):
    x = noise()
    result = anfopt.optimize(anfopt.from_torch(Chain([(name, False)]), (x,)), passes=[])
    layouts = x, x.contiguous(memory_format=torch.channels_last)
    used = max(allocated(result.graph, each) for each in layouts)
    assert used - SMALL <= result.report.after.memory_tuned <= 8 * max(used, x.nbytes)


@settings(phases=[Phase.generate])  # shrinking would export each attempt anew
@given(
    steps=st.lists(st.tuples(st.sampled_from(list(LAYERS)), st.booleans()), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    sizes=st.sampled_from([(96, 96), (160, 64), (67, 131)]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    tensors=st.sampled_from([1, 4, 12, 100]),
)
def test_a_budget_that_is_accepted_holds(steps, dtype, sizes, layout, tensors):
    x = noise(dtype, sizes)
    result = planned(anfopt.from_torch(Chain(steps), (x,)), tensors * x.nbytes)
    used = allocated(result.graph, x.contiguous(memory_format=layout))
    note(f"{used / x.nbytes:.2f} tensors for {result.report.after.memory_tuned / x.nbytes:.2f}")
    fixed = SMALL + TILES * (dtype.itemsize == 2)
    assert used - fixed <= result.report.after.memory_tuned <= result.report.budget


@pytest.mark.parametrize(
    ("head", "tensors"),
    [
        (lambda y: (y > 0).sum(), 0.25),
        (lambda y: (y > 0).sum(1), 0.5),
        (lambda y: y.flatten().topk(100).values, 8),
    ],
)
def test_the_smallest_budget_that_is_named_holds(head, tensors, monkeypatch):
    """Counts are streamed. A selection holds its operand whole, with an index for each element."""
    monkeypatch.setitem(LAYERS, "head", head)
    x, model = noise(sizes=(256, 64)), Chain([("conv", False), ("head", False)])
    result = planned(anfopt.from_torch(model, (x,)), 1)
    assert allocated(result.graph, x) - SMALL <= result.report.budget <= tensors * x.nbytes
    torch.testing.assert_close(anfopt.to_module(result.graph)(x), model(x))


def test_a_selection_has_room_for_a_value_and_an_index_of_each_element():
    """Torch keeps those outside its allocator, where the profiler does not see them."""
    x = noise()
    result = anfopt.optimize(anfopt.from_torch(Chain([("topk", False)]), (x,)))
    assert result.report.after.memory_tuned >= 16 * x.numel()


def test_onnx_runtime_has_room_for_the_columns_of_a_transposed_convolution():
    x = noise()
    graph = anfopt.from_torch(nn.ConvTranspose2d(8, 8, 8), (x,))
    assert anfopt.optimize(graph, runtime="onnxruntime").report.before.memory_plain > 64 * x.nbytes


def test_thin_strips_of_a_grouped_convolution_are_not_unfolded():
    """Torch unfolds small inputs, here into 343 copies, but not where there are groups."""
    layer, x = nn.ConvTranspose3d(8, 8, 7, 2, 3, groups=8).eval(), noise(sizes=(48, 16, 16))
    budget = 8 << 20  # the result takes 3 MiB
    graph = anfopt.optimize(anfopt.from_torch(layer, (x,)), max_memory=budget).graph
    assert allocated(graph, x) <= budget
