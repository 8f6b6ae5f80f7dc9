"""The threads on which the devices of a program work side by side.

They are kept from call to call, as libraries keep their plans and handles for each thread. A run
has its threads to itself, so runs that overlap or nest never wait for each other's.
"""

from __future__ import annotations

import collections
import functools
import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch

from .device import Device

_Marks = dict[str, tuple[int, Any]]
"""For each device's name, a `Device.mark` and the number of tasks that it had issued by then."""


class Promise(Future[tuple[Any, _Marks]]):
    """The value of a task, and the marks after which all that it refers to is made."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device, self.is_shared = device, False


class _Task(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    promise: Promise


class _Lane:
    """An idle one holds nothing, and does not keep the process from ending."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=f"anfopt-{name}", daemon=True).start()

    @classmethod
    def start(cls, name: str, job: Callable[[], None]) -> Future[None]:
        """Run `job`, which raises nothing, on the lane of this name that was busy last."""
        try:
            lane = _idle[name].pop()
        except IndexError:
            lane = cls(name)
        done: Future[None] = Future()
        lane._jobs.put((job, done))
        return done

    def _serve(self) -> None:
        while True:
            job, done = self._jobs.get()
            job()
            del job
            _idle[self._name].append(self)
            done.set_result(None)


_idle: collections.defaultdict[str, list[_Lane]] = collections.defaultdict(list)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


class _Seen(threading.local):
    """The latest marks that came with the values that this lane has been given."""

    marks: Mapping[str, tuple[int, Any]] = {}


_seen = _Seen()


def mark_of(name: str) -> Any:
    """A mark of another device, by which it has made all that this thread can read there.

    None outside a lane. To wait for it is not to wait for what that device has begun since.
    """
    return _seen.marks.get(name, (0, None))[1]


class Schedule:
    """One run. Each device takes its tasks in order, as their operands arrive."""

    def __init__(self) -> None:
        self._tasks: dict[Device, collections.deque[_Task]] = {}
        self._errors: list[BaseException] = []

    def add(self, device: Device, function: Callable[..., Any], args: list[Any]) -> Promise:
        """`args` are values, or the promises of earlier tasks."""
        for arg in args:
            if isinstance(arg, Promise) and arg.device != device:
                arg.is_shared = True
        task = _Task(function, args, Promise(device))
        self._tasks.setdefault(device, collections.deque()).append(task)
        return task.promise

    def run(self, output: Any) -> Any:
        """The value of `output`, or the first error. By then no thread is at work on the run."""
        settings = _Settings(
            [device.hand_over() for device in self._tasks],
            {device.name: (0, device.mark()) for device in self._tasks},
            torch.is_inference_mode_enabled(),
            torch.get_num_threads(),
        )
        started: list[Future[None]] = []
        try:
            for device in self._tasks:
                job = functools.partial(self._work, device, settings)
                started.append(_Lane.start(device.name, job))
            wait(started)
        except BaseException as error:  # an interrupt, or no thread to be had
            self._errors.append(error)
            for device in list(self._tasks)[len(started) :]:
                self._give_up(device)
            wait(started)
        for device in self._tasks:
            device.rejoin(self._tasks)
        if self._errors:
            try:
                raise self._errors[0]
            finally:
                self._errors.clear()  # their tracebacks hold tensors, and this object
        return output.result()[0] if isinstance(output, Promise) else output

    def _work(self, device: Device, settings: _Settings) -> None:
        tasks, issued = self._tasks[device], 0
        _seen.marks = marks = {n: mark for n, mark in settings.marks.items() if n != device.name}
        try:
            settings.adopt()
            with torch.inference_mode(settings.inference), torch.no_grad():
                while tasks and not self._errors:
                    issued += 1
                    _perform(tasks[0], device, issued, marks)
                    tasks.popleft()
        except BaseException as error:
            self._errors.append(error)
        self._give_up(device)
        _seen.marks = {}

    def _give_up(self, device: Device) -> None:
        tasks = self._tasks[device]
        while tasks:
            tasks.popleft().promise.cancel()


class _Settings(NamedTuple):
    """What torch keeps for each thread, as the caller has it."""

    handed: list[Callable[[], None]]
    marks: _Marks
    inference: bool
    threads: int

    def adopt(self) -> None:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        for take_over in self.handed:
            take_over()


def _perform(task: _Task, device: Device, issued: int, marks: _Marks) -> None:
    values = []
    for arg in task.args:
        value, given = arg.result() if isinstance(arg, Promise) else (arg, {})
        values.append(value)
        for name, mark in given.items():
            if name != device.name and mark[0] > marks[name][0]:
                marks[name] = mark
    made = task.function(*values)
    passed = marks | {device.name: (issued, device.mark())} if task.promise.is_shared else {}
    task.promise.set_result((made, passed))
