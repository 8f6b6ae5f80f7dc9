import gc
import io
import sys
import threading

import pytest
import torch

import anfopt
from anfopt.support import progress
from anfopt.support.collector import uncollected
from anfopt.support.progress import doing, shown_by


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.drawn = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        count = super().write(text)
        if "anfopt:" in text:
            self.drawn.set()
        return count


def watched(monkeypatch, is_terminal=True, patience=0):
    monkeypatch.setattr(sys, "stderr", Screen(is_terminal))
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR", "RANK"):
        monkeypatch.delenv(name, raising=False)
    return sys.stderr


def test_long_work_is_named_on_a_terminal_and_leaves_no_thread(monkeypatch):
    screen = watched(monkeypatch)
    with pytest.raises(KeyError), doing("Planning [red]"):
        assert screen.drawn.wait(60) and sys.stderr is screen
        raise KeyError
    assert "anfopt: Planning [red]" in screen.getvalue()
    assert "\x1b[?25h" in screen.getvalue()  # the cursor is shown again
    assert not any(isinstance(each, threading.Timer) for each in threading.enumerate())


@pytest.mark.parametrize("case", ["short", "piped", "another rank"])
def test_nothing_is_written(case, monkeypatch):
    screen = watched(monkeypatch, case != "piped", 1000 if case == "short" else 0)
    monkeypatch.setenv("RANK", "1" if case == "another rank" else "0")
    with doing("Planning"):
        assert not screen.drawn.wait(0.3)
    assert screen.getvalue() == ""


def test_the_innermost_work_is_shown_and_then_the_step_again():
    seen = []
    with shown_by(seen.append) as step:
        step("a")
        with doing("b"), doing("c"):
            pass
    with doing("unseen"):
        assert seen == ["a", "b", "c", "b", "a"]


def test_planning_and_building_say_what_they_do():
    graph = anfopt.from_torch(torch.nn.Conv2d(3, 4, 3).eval(), (torch.ones(1, 3, 64, 64),))
    seen = []
    with shown_by(seen.append):
        anfopt.to_module(anfopt.optimize(graph).graph)
    assert seen[0] == "Planning" and seen[-1] == "Choosing kernels and packing weights"
    assert {"Running the pass cleanup", "Searching for a plan"} <= set(seen)


def test_the_collector_is_left_as_it_was_found():
    with pytest.raises(KeyError), uncollected():
        with uncollected():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
