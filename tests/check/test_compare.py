from math import inf, nan

import pytest
import torch

from anfopt.check.compare import compare_outputs, relative_error, tolerance


def test_tolerances():
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.cfloat, torch.int8]
    assert list(map(tolerance, dtypes)) == [1e-4, 1e-10, 2e-2, 2e-2, 1e-4, 0]


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, -4.0], [2.0, -4.0], 0.25),
        ([nan, inf, 3.0], [nan, inf, 2.0], 0.5),
        ([nan, 1.0], [1.0, nan], inf),
        ([-inf], [inf], inf),
        ([0.0], [0.0], 0),
        ([1e-30], [0.0], inf),
        ([], [], 0),
        ([2**60 + 1], [2**60], 2.0**-60),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(torch.tensor(got), torch.tensor(want)) == error


def test_the_last_element_of_a_large_strided_output_counts():
    want = torch.ones(1, 1501, 1001).mT
    got = want.clone()
    got[0, -1, -1] = 1.5
    assert relative_error(got, want) == 0.5


def test_outputs_that_are_not_tensors():
    results = compare_outputs([None, 3, 1.0, "a", 1], [None, 4, 1.0, "a", True], list("abcde"))
    assert [result.name for result in results if not result.ok] == ["b", "e"]
