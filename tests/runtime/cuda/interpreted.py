"""Generated kernels under Triton's interpreter, which must be chosen before Triton is imported.

test_triton.py runs this file in a process of its own.
"""

import pytest
import torch
from hypothesis import given

import anfopt
from anfopt.check.compare import compare_outputs
from anfopt.ops.formulas import FLOATS
from anfopt.runtime.cuda import codegen
from anfopt.runtime.cuda import fused as launch
from anfopt.testing import assert_equivalent
from anfopt.testing.assertions import run_flat

from ..random_composites import fusible_graphs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def launched(interpreter, monkeypatch):
    """The sources of the kernels that have run."""
    sources, jit = [], launch.jit_function
    monkeypatch.setattr(launch, "jit_function", lambda text: sources.append(text) or jit(text))
    return sources


@pytest.mark.parametrize("atomic", [False, True])
def test_random_composites(fused, launched, atomic):
    @given(fusible_graphs())
    def check(case):
        graph, inputs = case
        want, module = run_flat(graph, inputs), anfopt.to_module(fused(graph, atomic))
        assert not [str(c) for c in compare_outputs(module.run_flat(inputs), want) if not c.ok]

    check()
    assert len(launched) > 20
    assert any("tl.atomic_add" in text for text in launched) == atomic


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_formula(fused, launched, every_formula, dtype):
    graph, inputs = every_formula(dtype)
    module = anfopt.to_module(fused(graph))
    for each in inputs:
        assert_equivalent(graph, module, each)
    assert launched


class Sum(torch.nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        return (x * x + 1).sum(self.axis)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_in_parts_and_runs(fused, monkeypatch, atomic, axis):
    for name, value in {"_TILE": 32, "_PROGRAMS": 12, "_RUN": 3}.items():
        monkeypatch.setattr(codegen, name, value)
    x = torch.randn(3, 1001).movedim(1, axis).contiguous()
    graph = anfopt.from_torch(Sum(axis), (x,))
    assert_equivalent(graph, anfopt.to_module(fused(graph, atomic)), [x])


def test_half_types_are_summed_in_float32(fused):
    x = torch.zeros(1, 40_001, dtype=torch.bfloat16)  # its own sums stop growing at 256
    module = anfopt.to_module(fused(anfopt.from_torch(Sum(1), (x,)), atomic=True))
    assert module(x) == torch.tensor(40_001, dtype=x.dtype)


def test_determinism_is_read_at_each_call_and_no_buffer_is_stale(fused, launched):
    x = torch.randn(2, 20_001)
    graph = anfopt.from_torch(Sum(1), (x,))
    module = anfopt.to_module(fused(graph, atomic=True))
    try:
        for deterministic in (False, True, False):
            torch.use_deterministic_algorithms(deterministic)
            assert_equivalent(graph, module, [x])
            assert ("tl.atomic_add" in launched[-1]) != deterministic
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("deterministic", [False, True])
def test_cin_parts(launched, deterministic):
    x = torch.randn(1, 64, 9, 11)
    graph = anfopt.from_torch(torch.nn.Conv2d(64, 8, 1).eval(), (x,))
    strategy = {"version": 1, "ops": {"Conv2D": {"axis": "CIN", "parts": 8}}}
    split = anfopt.optimize(
        graph, strategy=strategy, passes=["parallel", "atomic_add_clean:cin=true"]
    )
    try:
        torch.use_deterministic_algorithms(deterministic)
        assert_equivalent(graph, anfopt.to_module(split.graph), [x])
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["tl.atomic_add" in text for text in launched] == [not deterministic] * 8


def test_norm_statistics_far_from_zero(launched):
    x, blur = torch.randn(2, 4, 38, 62) + 100, torch.nn.AvgPool2d(2, 1)
    graph = anfopt.from_torch(torch.nn.Sequential(blur, torch.nn.GroupNorm(2, 4)).eval(), (x,))
    strategy = {"version": 1, "regions": [{"tile": {"H": 19}}]}
    passes = ["split_regions", "fuse_kernels:norms=true", "atomic_add_clean:target=gpu"]
    module = anfopt.to_module(anfopt.optimize(graph, strategy=strategy, passes=passes).graph)
    assert_equivalent(graph, module, [x])
    assert any(text.count("tl.atomic_add") == 2 for text in launched)
