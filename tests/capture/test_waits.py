"""To know that its weights are unchanged, a call waits once, however many there are."""

import warnings

import pytest
import torch
from torch import nn

import anfopt


def compiled(device):
    """Its weights are of both kinds: those that a stamp copies, and those that it sums."""
    layers = [nn.Conv2d(64, 64, size, padding="same") for size in (1, 3) * 3]
    fast = anfopt.compile(nn.Sequential(*layers).to(device).eval().requires_grad_(False))
    fast(x := torch.randn(1, 64, 8, 8, device=device))
    return fast, x


def test_a_call_reads_one_value_from_the_device():
    fast, x = compiled("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    reads = ("aten::equal", "aten::_local_scalar_dense", "aten::nonzero")
    assert sum(event.name in reads for event in profile.events()) == 1


@pytest.mark.cuda
def test_a_call_waits_for_the_gpu_once():
    fast, x = compiled("cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fast(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1
