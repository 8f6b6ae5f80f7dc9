from unittest import mock

import pytest
import torch

from anfopt.runtime.cpu import arena, heap, pages
from anfopt.runtime.device import Needs

pytestmark = pytest.mark.skipif(heap._GLIBC is None, reason="needs glibc")


def test_freed_holes_are_given_back_once_they_pass_the_prediction():
    heap.warm()

    def step(args, given):
        start = heap._resident()
        blocks = [torch.ones(1 << 20, dtype=torch.uint8) for _ in range(128)]
        pins = blocks[15::16]
        del blocks
        assert heap._resident() - start > 100 << 20
        arena.check()
        assert heap._resident() - start < (len(pins) + 8) << 20

    arena.ArenaWorkspace(Needs(0, 0)).run(step, [], {})


def test_loops_trim_only_a_heap_that_has_grown():
    heap.warm()
    with (
        arena.calling(pages.Pool()),
        mock.patch.object(heap, "_trimmed", wraps=heap._trimmed) as trimmed,
    ):
        result = arena.empty([8 << 20], torch.float32).fill_(1)
        arena.ArenaWorkspace(Needs(0, 0)).close()
        assert not trimmed.called
        start, blocks = heap._resident(), [torch.ones(1 << 18) for _ in range(64)]
        pins = blocks[15::16]
        del blocks
        arena.ArenaWorkspace(Needs(0, 0))
        assert heap._resident() - start < (len(pins) + 8) << 20 and result.all()


def test_a_trim_below_the_prediction_leaves_the_bound_where_it_was():
    def step(args, given):
        bound, live = arena._running.arena.bound.ceiling, torch.ones(128 << 20, dtype=torch.uint8)
        kept = [arena.lasting_copy(live[: 4 << 20]) for _ in range(20)]
        del kept
        assert heap._resident() > bound
        arena.check()
        assert heap._resident() < bound == arena._running.arena.bound.ceiling

    arena.ArenaWorkspace(Needs(0, 160 << 20)).run(step, [], {})
