import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from anfopt.runtime import arena


def test_a_mapping_is_reused_only_after_its_last_view_dies():
    x = torch.randn(1, 8, 16, 64).contiguous(memory_format=torch.channels_last)
    with arena.looping(0):
        first = arena.lasting_copy(x)
        address, view = first.data_ptr(), first[:, :, 1:]
        del first
        second = arena.lasting_copy(x + 1)
        assert torch.equal(view, x[:, :, 1:]) and second.stride() == x.stride()
        del view
        assert arena.lasting_copy(x).data_ptr() == address


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), st.integers(1, 5000))))
def test_strips_that_are_alive_together_lie_apart(strips):
    lives = {i: (first, first + length, size) for i, (first, length, size) in enumerate(strips)}
    offsets, total = arena.lay_out(lives)
    assert all(at % 64 == 0 and at + lives[i][2] <= total for i, at in offsets.items())
    for i, j in itertools.permutations(lives, 2):
        if lives[i][0] <= lives[j][0] <= lives[i][1]:
            assert offsets[i] + lives[i][2] <= offsets[j] or offsets[j] + lives[j][2] <= offsets[i]


def test_a_chain_takes_the_room_of_two_strips():
    _, total = arena.lay_out({i: (i, i + 1, 1 << 20) for i in range(50)})
    assert total < 2.01 * (1 << 20)
