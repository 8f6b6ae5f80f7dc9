import pytest
import torch

from anfopt.runtime.cpu import arena, heap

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


def test_a_trim_below_the_prediction_leaves_the_bound_where_it_was():
    with heap.bounded(0, 160 << 20), arena.looping(0):
        bound, live = heap._state.ceiling, torch.ones(128 << 20, dtype=torch.uint8)
        kept = [arena.lasting_copy(live[: 4 << 20]) for _ in range(20)]
        del kept
        assert heap._resident() > bound
        heap.check()
        assert heap._resident() < bound == heap._state.ceiling
