import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anfopt
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    ValueNode,
)
from anfopt.ops import Conv, Loop, Pointwise, Stage, Window
from anfopt.runtime import TunedModule
from anfopt.runtime.cpu import arena
from anfopt.runtime.cpu.tape import Tape
from anfopt.runtime.device import Needs
from anfopt.testing import assert_equivalent


def test_a_mapping_is_reused_only_after_its_last_view_dies():
    x = torch.randn(1, 8, 16, 64).contiguous(memory_format=torch.channels_last)

    def step(args, given):
        first = arena.lasting_copy(x)
        address, view = first.data_ptr(), first[:, :, 1:]
        del first
        second = arena.lasting_copy(x + 1)
        assert torch.equal(view, x[:, :, 1:]) and second.stride() == x.stride()
        del view
        assert arena.lasting_copy(x).data_ptr() == address

    arena.ArenaWorkspace(Needs(0, None)).run(step, [], {})


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 5), st.integers(1, 5000), st.integers(0, 3000))
    )
)
def test_strips_that_are_alive_together_lie_apart(strips):
    lives = {
        i: arena.Life(first, first + length, *rest)
        for i, (first, length, *rest) in enumerate(strips)
    }
    offsets, total = arena.lay_out(lives)
    assert all(at % 64 == 0 and at + lives[i][2] <= total for i, at in offsets.items())
    for i, j in itertools.permutations(lives, 2):
        if lives[i][0] <= lives[j][0] <= lives[i][1]:
            assert offsets[i] + lives[i][2] <= offsets[j] or offsets[j] + lives[j][2] <= offsets[i]


def test_a_chain_takes_the_room_of_two_strips():
    _, total = arena.lay_out({i: arena.Life(i, i + 1, 1 << 20) for i in range(50)})
    assert total < 2.01 * (1 << 20)


def test_strips_start_at_whole_rows_if_that_costs_little():
    pitch = 1 << 16
    lives = {0: arena.Life(0, 9, 70_000), 1: arena.Life(1, 9, 20 * pitch, pitch)}
    assert arena.lay_out(lives)[0][1] == pytest.approx(2 * pitch, abs=64)
    assert arena.lay_out(lives | {1: arena.Life(1, 9, pitch, pitch)})[0][1] < 71_000


def test_a_loop_that_a_step_calls_leaves_the_steps_strips_alone():
    like = AbstractTensor(torch.float32, (1, 16, 64))

    def conv(x):
        weight = Parameter.weight("w", torch.randn(16, 16, 1))
        return CNode(Conv((1,), ((0, 0),), (1,)), [x, weight])

    def looped(name, step):
        x, window = Parameter("x", like), Parameter("window", like)
        body = FuncGraph(f"{name}_step", [window], CNode(MakeTuple(), [step(window)]))
        loop = Loop((Stage(0, 1, (Window(0),), (0,)),), (like,), (2,))
        return FuncGraph(name, [x], CNode(TupleGetItem(0), [CNode(loop, [ValueNode(body), x])]))

    inner = looped("inner", lambda x: conv(conv(x)))
    outer = looped("outer", lambda x: conv(CNode(Pointwise("mul"), [conv(x), CNode(inner, [x])])))
    assert_equivalent(outer, TunedModule(outer))


@pytest.mark.parametrize(
    ("last", "goes_through"), [("Softplus", arena._lasting), ("ReLU", Tape.play)]
)
def test_an_interrupt_is_never_swallowed_by_a_finalizer(last, goes_through):
    net = torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))).eval()
    net, x = net.append(getattr(torch.nn, last)()), torch.randn(1, 16, 64, 256)
    module = anfopt.to_module(anfopt.optimize(anfopt.from_torch(net, x), max_memory="2MiB").graph)

    def call(watch):
        sys.setprofile(lambda frame, event, _: event == "call" and watch(frame.f_code))
        try:
            module(x)
        finally:
            sys.setprofile(None)

    def interrupt(code):
        if code is target:
            raised.append(code)
            raise KeyboardInterrupt

    entered, raised, caught = set(), [], []
    module(x), call(entered.add)
    assert goes_through.__code__ in entered
    for target in entered:
        if not target.co_flags & inspect.CO_GENERATOR and "torch" not in target.co_filename:
            module(x)  # so that it has its spare pages again
            if isinstance(
                ThreadPoolExecutor(1).submit(call, interrupt).exception(), KeyboardInterrupt
            ):
                caught.append(target)
    assert caught == raised and goes_through.__code__ in caught
