"""Predicted scratch against what torch's allocator records."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from anfopt import ops
from anfopt.analysis.memory import own_bytes
from anfopt.analysis.scratch import scratch_bytes
from anfopt.ir import AbstractTensor, CNode, Parameter
from anfopt.ops.lanes import RMSNorm
from anfopt.runtime.devices import HOST

IMAGE, RGB, TOKENS = (1, 16, 64, 64), (1, 3, 128, 128), (1, 4096, 64)
HEADS, SCORES = (1, 2, 1024, 16), (1024, 1024)
WHOLE, WINDOW = ops.Sampling(64, 150), ops.Sampling(64, 150, window=(0, 150, 0))
SMALL = 1 << 17


def of(dtype, shape):
    return AbstractTensor(dtype, shape)


def allocated(function, operands):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        function(*operands)
    live = peak = 0
    for event in sorted(recorded.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def layouts(x):
    """Dense, channels-last, and rows of a larger tensor."""
    if x.dim() < 3:
        return [x] * 3
    strip = torch.cat([x, x], -2).narrow(-2, 0, x.shape[-2])
    return [x, x.movedim(1, -1).contiguous().movedim(-1, 1), strip]


@pytest.fixture
def one_thread():
    """Kernels also take a small buffer for each thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ops.Resize((WHOLE, WHOLE)), [IMAGE]),
        (ops.Resize((WINDOW, WHOLE)), [IMAGE]),
        (ops.Resize((WINDOW, WINDOW)), [IMAGE]),
        (ops.Resize((WINDOW, WINDOW)), [of(torch.bfloat16, IMAGE)]),
        (ops.Resize((WINDOW, WINDOW), "cubic"), [IMAGE]),
        (ops.Resize((WINDOW, WINDOW), "nearest"), [IMAGE]),
        (ops.Resize((ops.Sampling(128, 256),) * 2), [RGB]),
        (ops.Linear(), [TOKENS, (8, 64)]),
        (ops.LayerNorm(), [TOKENS, (64,), (64,)]),
        (RMSNorm(), [TOKENS, (64,)]),
        (RMSNorm(), [TOKENS]),
        (RMSNorm(), [of(torch.float16, TOKENS), of(torch.float16, (64,))]),
        (ops.Softmax(1), [IMAGE]),
        (ops.Softmax(3), [IMAGE]),
        (ops.MatMul(), [(4, 2, 512, 16), (1, 2, 16, 512)]),
        (ops.Attention(), [HEADS, HEADS, (1, 2, 1024, 8)]),
        (ops.Attention(), [HEADS, HEADS, HEADS, of(torch.bool, SCORES)]),
        (ops.Attention(causal=5), [HEADS] * 3),
        (ops.Attention(), [(1, *HEADS)] * 3),
        (ops.AvgPool((2, 2), (2, 2), ((0, 0),) * 2), [IMAGE]),
        (ops.AvgPool((2, 2), (2, 2), ((0, 2),) * 2), [IMAGE]),
        (ops.Pad(((1, 1),) * 2, mode="reflect"), [IMAGE]),
        (ops.Pad(((1, 1),) * 2, mode="circular"), [IMAGE]),
        (ops.PixelShuffle(2), [IMAGE]),
        (ops.PixelUnshuffle(2), [IMAGE]),
        (ops.Reduce((2, 3), "mean"), [of(torch.float16, IMAGE)]),
    ],
)
@pytest.mark.usefixtures("one_thread")
def test_a_call_takes_what_is_predicted_in_its_worst_layout(op, shapes):
    kinds = [s if isinstance(s, AbstractTensor) else of(torch.float32, s) for s in shapes]
    node = CNode(op, [Parameter(f"x{i}", kind) for i, kind in enumerate(kinds)])
    function = HOST.kernel(node, None)
    operands = [layouts(torch.ones(kind.sizes, dtype=kind.dtype)) for kind in kinds]
    used = max(allocated(function, each) for each in zip(*operands, strict=True))
    predicted = own_bytes(node) + scratch_bytes(node)
    assert predicted == pytest.approx(used, rel=0.2, abs=SMALL)


@pytest.mark.parametrize(("op", "count"), [(ops.MatMul(), 2), (ops.Attention(), 3)])
def test_an_unfixed_shape_counts_as_nothing(op, count):
    x = Parameter("x", of(torch.float32, ("batch", 8, 8)))
    assert scratch_bytes(CNode(op, [x] * count)) == 0
