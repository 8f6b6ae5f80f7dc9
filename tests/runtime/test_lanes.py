"""The threads of a program that has several devices."""

import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from anfopt.runtime import lanes
from anfopt.runtime.device import Device
from anfopt.runtime.program import Instruction, Program

FIRST, SECOND = Device("first"), Device("second")


def pair(first, second=None):
    """Gives what each device's function does."""
    instructions = [
        Instruction(first, (), 1, (), FIRST),
        Instruction(second or first, (), 2, (), SECOND),
        Instruction(lambda *both: both, (1, 2), 3, (1, 2), FIRST),
    ]
    return Program([None] * 4, instructions, 3)


def test_every_call_and_every_program_finds_the_same_threads():
    threads = {pair(threading.current_thread)() for _ in range(5)}
    assert len(threads) == 1 and len(set(*threads)) == 2


def test_calls_that_overlap_have_threads_of_their_own():
    program = pair(threading.Barrier(6, timeout=600).wait)
    with ThreadPoolExecutor(3) as pool:
        arrivals = [call.result() for call in [pool.submit(program) for _ in range(3)]]
    assert sorted(sum(arrivals, ())) == list(range(6))


def test_a_program_may_run_another_on_the_same_devices():
    assert pair(pair(lambda: 1, lambda: 2))() == ((1, 2), (1, 2))


def test_a_failure_ends_the_call_once_all_have_stopped_and_spoils_no_thread():
    threads, began, ran = pair(threading.current_thread)(), threading.Event(), []

    def fail():
        began.wait(600)
        raise KeyError("first")

    def slow():
        began.set()
        ran.append(torch.ones(300, 300).matrix_power(8).shape)

    with pytest.raises(KeyError, match="first"):
        pair(fail, slow)()
    assert ran and pair(threading.current_thread)() == threads


def test_an_interrupt_drops_the_work_that_is_left(monkeypatch):
    ran, began, noticed, wait = [], threading.Event(), threading.Event(), lanes.wait

    def interrupted(started):
        monkeypatch.setattr(lanes, "wait", lambda started: (noticed.set(), wait(started)))
        began.wait(600)
        raise KeyboardInterrupt

    instructions = [
        Instruction(lambda: ran.append(began.set() or noticed.wait(600)), (), 1, (), FIRST),
        Instruction(lambda: ran.append("left"), (), 2, (), FIRST),
        Instruction(ran.append, (2,), 3, (), SECOND),
    ]
    monkeypatch.setattr(lanes, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Program([None] * 4, instructions, 3)()
    assert ran == [True]


def test_an_idle_thread_holds_no_tensor():
    made = [weakref.ref(x) for x in pair(lambda: torch.ones(2))()]
    assert [each() for each in made] == [None, None]


def test_threads_follow_the_settings_of_each_caller():
    usual = torch.get_num_threads()
    program = pair(torch.is_inference_mode_enabled, torch.get_num_threads)
    try:
        for inference, count in ((True, 2), (False, 1)):
            torch.set_num_threads(count)
            with torch.inference_mode(inference):
                assert program() == (inference, count)
    finally:
        torch.set_num_threads(usual)
    assert pair(torch.is_grad_enabled)() == (False, False)


LIFE = """
import atexit, os, runpy, sys
program = runpy.run_path(sys.argv[1])["pair"](lambda: 1)
program()
if child := os.fork():
    os.waitpid(child, 0)
    atexit.register(lambda: print("at exit", program()))
else:
    print("forked", program(), flush=True)
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_program_runs_after_a_fork_and_at_exit_and_lets_the_process_end():
    command = [sys.executable, "-c", LIFE, __file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    assert done.stdout == "forked (1, 1)\nat exit (1, 1)\n"
