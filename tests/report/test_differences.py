import base64

import numpy as np
import pytest
import torch

from anfopt.report.differences import MAX_PICTURED, checked, spatial_axes


def compared(got, want):
    return checked(got, want, None, "a", "b", pictures=True).outputs


def levels(view):
    return np.frombuffer(base64.b64decode(view.levels), np.uint8).reshape(view.size)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 3, 64, 48), [2, 3]),
        ((8, 2048, 7, 7), [2, 3]),
        ((1, 64, 48, 3), [1, 2]),
        ((64, 48, 3), [0, 1]),
        ((1, 64, 48), [1, 2]),
        ((1, 2, 16000), [2]),
        ((1, 8, 1, 500), [3]),
        ((1, 2, 16, 32, 32), [2, 3, 4]),
        ((1, 1000), [1]),
        ((1, 1000, 1, 1), [1]),
        ((2, 2), [1]),
    ],
)
def test_the_axes_that_are_drawn(shape, axes):
    assert spatial_axes(shape) == axes


@pytest.mark.parametrize(
    ("shape", "index"),
    [((1, 2, 1_200_001), (0, 1, 900_000)), ((1, 1, 1501, 1001), (0, 0, 1203, 7))],
)
def test_one_wrong_element_of_a_large_output_shows_in_its_cell(shape, index):
    want = torch.full(shape, 4.0)
    got = want.clone()
    got[index] += 2
    (output,) = compared([got], [want])
    (view,) = output.views
    cell = [index[axis] // size for axis, size in zip(view.axes, view.cell, strict=True)]
    assert (output.ok, output.error, output.worst) == (False, 0.5, index)
    assert np.argwhere(levels(view)).tolist() == [cell]
    assert levels(view).max() == 197  # 10 ** -0.3 is just over 0.5
    assert max(view.size) <= 1024


def test_a_wrong_plane_of_a_volume_is_a_line_from_two_sides():
    want = torch.ones(1, 2, 10, 12, 14)
    got = want.clone()
    got[0, 1, 6] = torch.nan
    views = {view.axes: levels(view) for view in compared([got], [want])[0].views}
    assert (views.pop((3, 4)) == 255).all()
    assert [seen.min(1).tolist() for seen in views.values()] == [[0] * 6 + [255] + [0] * 3] * 2


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_an_error_against_zeros_is_infinite_in_any_dtype(dtype):
    want = torch.zeros(6, dtype=dtype)
    got = want.clone()
    got[2] = 1
    assert levels(compared([got], [want])[0].views[0]).tolist() == [0, 0, 255, 0, 0, 0]


def test_equal_nans_are_no_error():
    want = torch.tensor([1, torch.nan, torch.inf])
    (output,) = compared([want], [want])
    assert (output.ok, output.worst, levels(output.views[0]).any()) == (True, None, False)


def test_wrong_outputs_are_pictured_first_and_others_only_if_they_can_be():
    want = [torch.ones(9)] * MAX_PICTURED + [torch.ones(3), torch.ones(3), torch.ones(()), None]
    got = [*want[:-4], torch.zeros(3), torch.ones(4), *want[-2:]]
    pictured = [bool(output.views) for output in compared(got, want)]
    assert (sum(pictured), pictured[-4:]) == (MAX_PICTURED, [True, False, False, False])
    assert compared(got[1:], want)[0].problem == f"there are {len(want) - 1}, not {len(want)}"
