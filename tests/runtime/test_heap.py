import pytest
import torch

from anfopt.runtime import heap

pytestmark = pytest.mark.skipif(heap._GLIBC is None, reason="needs glibc")


def test_a_mapping_is_reused_only_after_its_last_view_dies():
    x = torch.randn(1, 8, 4, 64).contiguous(memory_format=torch.channels_last)
    with heap.bounded(0, 0):
        first = heap.copy_off_heap(x)
        address, view = first.data_ptr(), first[:, :, 1:]
        del first
        second = heap.copy_off_heap(x + 1)
        assert torch.equal(view, x[:, :, 1:]) and second.stride() == x.stride()
        del view
        assert heap.copy_off_heap(x).data_ptr() == address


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
