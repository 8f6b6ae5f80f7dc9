import pytest
import torch

from anfopt.runtime import heap

pytestmark = pytest.mark.skipif(heap._GLIBC is None, reason="needs glibc")


def test_freed_holes_are_given_back_once_they_pass_the_prediction():
    heap.warm()
    with heap.bounded(0, 0):
        start = heap._resident()
        blocks = [torch.ones(1 << 20, dtype=torch.uint8) for _ in range(128)]
        pins = blocks[15::16]
        del blocks
        assert heap._resident() - start > 100 << 20
        heap.check()
        assert heap._resident() - start < (len(pins) + 8) << 20
