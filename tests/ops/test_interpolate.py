"""Resize against torch's kernels, and against ONNX's definitions of coordinates."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from anfopt.ir import AbstractTensor
from anfopt.ops import Resize, Sampling, Take

MODES = {
    ("nearest", None): ("nearest", "asymmetric"),
    ("nearest-exact", None): ("nearest", "half_pixel", "round_prefer_ceil"),
    ("bilinear", False): ("linear",),
    ("bilinear", True): ("linear", "align_corners"),
    ("bicubic", False): ("cubic",),
    ("bicubic", True): ("cubic", "align_corners"),
}


def piece(op, x, axis, lo, hi, *others):
    inputs = [AbstractTensor.of(t) for t in (x, *others)]
    return op.region(axis, lo, hi, inputs, op.infer(inputs))


def strips(op, x, rows):
    size = op.axes[0].resized
    for lo in range(0, size, rows):
        part = piece(op, x, 2, lo, min(lo + rows, size))
        yield part.op.lower(x[:, :, part.needs[0].lo : part.needs[0].hi])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_strips_round_as_torch_does_thousands_of_rows_down(mode, dtype):
    x = torch.randn(1, 4, 6006, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    for scale, by_size in itertools.product([2, 3, 0.5, 1.5, 0.7, 2.3], [False, True]):
        size = int(6006 * scale), 6
        given = (size, None) if by_size else (None, (scale, 2))
        want = F.interpolate(x, *given, *mode)
        axes = Sampling(6006, size[0], None if by_size else scale), Sampling(3, 6)
        op = Resize(axes, *MODES[mode])
        for laid_out in (x, x.contiguous(memory_format=torch.channels_last)):
            got = torch.cat(list(strips(op, laid_out, 1501)), 2)
            limit = 2e-5 if dtype == torch.float32 else 1e-10
            torch.testing.assert_close(got, want, rtol=0, atol=limit)


@pytest.mark.parametrize("resized", [128, 256, 32, 16])
@pytest.mark.parametrize("mode", [mode for mode in MODES if not mode[1]], ids=str)
def test_a_periodic_ratio_gives_equal_pieces_that_torch_computes(mode, resized, monkeypatch):
    monkeypatch.delattr(Resize, "_gathered")
    op, x = Resize((Sampling(64, resized), Sampling(3, 6)), *MODES[mode]), torch.randn(1, 2, 64, 3)
    first, second = (
        piece(op, x, 2, lo, lo + 4) for lo in (8 - 4 * (resized < 64), 8 + 4 * (resized > 64))
    )
    assert first.op == second.op
    assert second.needs[0].lo - first.needs[0].lo == 4 * first.pace
    if mode[0] != "nearest-exact" or resized > 64:
        got = second.op.lower(x[:, :, second.needs[0].lo : second.needs[0].hi])
        torch.testing.assert_close(got, op.lower(x)[:, :, second.lo : second.hi])


def test_pieces_of_an_aperiodic_ratio_are_never_equal():
    x, rows = torch.zeros(1, 1, 100), torch.arange(300) * 99 // 299
    resize = Resize((Sampling(100, 101),), "nearest", "asymmetric")
    assert len({piece(resize, x, 2, lo, lo + 2).op for lo in range(0, 90, 3)}) == 30
    take = Take(2, tuple(rows.tolist()))
    assert len({piece(take, x, 2, lo, lo + 3, rows).op for lo in range(0, 90, 3)}) == 30


def test_gathered_rows_stay_channels_last():
    op = Resize((Sampling(9, 20), Sampling(7, 11)), "cubic", "asymmetric")
    y = op.lower(torch.randn(1, 8, 9, 7).contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("sampling", "settings", "want"),
    [
        (Sampling(3, 6), ("linear", "asymmetric"), [0, 0.5, 1, 1.5, 2, 2]),
        (Sampling(4, 1), ("linear", "half_pixel"), [1.5]),
        (Sampling(4, 1), ("linear", "pytorch_half_pixel"), [0]),
        (Sampling(5, 2, 0.5), ("linear", "half_pixel"), [0.5, 2.5]),
        (Sampling(5, 2, 0.5), ("linear", "half_pixel_symmetric"), [1, 3]),
        (Sampling(2, 8), ("nearest", "asymmetric", "floor"), [0, 0, 0, 0, 1, 1, 1, 1]),
        (Sampling(2, 8), ("nearest", "asymmetric", "ceil"), [0, 1, 1, 1, 1, 1, 1, 1]),
        (Sampling(2, 8), ("nearest", "asymmetric", "round_prefer_floor"), [0, 0, 0, 1, 1, 1, 1, 1]),
        (Sampling(2, 8), ("nearest", "asymmetric", "round_prefer_ceil"), [0, 0, 1, 1, 1, 1, 1, 1]),
        (Sampling(2, 4), ("cubic", "asymmetric", "floor", -0.5), [0, 0.5, 1, 1.0625]),
    ],
)
def test_other_coordinates_on_a_ramp(sampling, settings, want):
    x = torch.arange(sampling.size, dtype=torch.float32).reshape(1, 1, -1)
    assert Resize((sampling,), *settings).lower(x).flatten().tolist() == want
