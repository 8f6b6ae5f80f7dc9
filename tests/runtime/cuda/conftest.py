"""Two stand-in GPUs, whose streams put work off and whose allocator uses memory again.

Their tensors are the CPU's, but say that they are on `cuda:N`. Work on them is queued, and runs
only when something waits for it, or, on a stream that is `eager`, as soon as it can. As in torch, a
freed block goes to the next tensor of its size on its stream, once the streams that were recorded
for it have got that far. So without a wait or a `record_stream`, the numbers come out wrong.
"""

import collections
import contextlib
import functools
import re
import sys
import threading
import weakref
from typing import NamedTuple

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from anfopt.runtime import lanes
from anfopt.runtime.cuda import device as cuda
from anfopt.runtime.cuda import graphs, norms, reserving, staging
from anfopt.runtime.device import Workspace

CPU, GPUS = torch.device("cpu"), (torch.device("cuda:0"), torch.device("cuda:1"))
aten = torch.ops.aten


def omissible(method):
    """It does nothing when it is called from the line that a test has left out."""

    @functools.wraps(method)
    def call(self, *args):
        caller = sys._getframe(1)
        if (caller.f_code.co_filename, caller.f_lineno) != self.machine.omitted:
            with self.machine.lock:
                method(self, *args)

    return call


class Event(NamedTuple):
    machine: object
    stream: object
    position: int

    def is_done(self):
        return self.stream.done >= self.position

    @omissible
    def synchronize(self):
        self.machine.waits += 1
        self.stream.finish(self.position)


class Stream:
    def __init__(self, machine, device=None, priority=0):
        self.machine, self.device = machine, machine.named(device)
        self.queue, self.done, self.captured = collections.deque(), 0, None
        machine.streams.append(self)

    def add(self, work):
        """A function to call, or an event to wait for."""
        (self.queue if self.captured is None else self.captured).append(work)
        self.machine.hurry()

    def record_event(self):
        with self.machine.lock:
            return Event(self.machine, self, self.done + len(self.queue))

    @omissible
    def wait_event(self, event):
        self.add(event)

    @omissible
    def wait_stream(self, other):
        self.add(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def finish(self, position):
        while self.done < position:
            if isinstance(work := self.queue[0], Event):
                work.stream.finish(work.position)
                self.machine.hurry()
            if self.queue and self.queue[0] is work:
                self.advance()
            self.machine.hurry()

    def can_advance(self):
        return self.queue and (not isinstance(self.queue[0], Event) or self.queue[0].is_done())

    def advance(self):
        work = self.queue.popleft()
        self.done += 1
        if not isinstance(work, Event):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                work()


class Block:
    """Device memory, or pinned memory. `pool` is that of a stream, of a graph, or of the host."""

    def __init__(self, device, pool, size):
        self.device, self.pool, self.data = device, pool, bytearray(b"\xff") * size
        self.users, self.events = set(), []


class Graph:
    """It replays the same work on the same memory, and runs no Python."""

    def __init__(self, machine):
        self.machine, self.work, self.replays = machine, [], 0
        machine.graphs.append(self)

    def replay(self):
        with self.machine.lock:
            self.replays += 1
            for work in self.work:
                self.machine.current_stream(self.device).add(work)


class Current(threading.local):
    def __init__(self):
        self.streams, self.making = {}, None


class Machine:
    """`eager` picks the streams that do not put work off. `waits` counts those of the host, and
    `calls` holds each operator that was queued, with its stream and its operands' strides."""

    def __init__(self):
        self.lock, self.current = threading.RLock(), Current()
        self.streams, self.graphs, self.calls, self.faults = [], [], [], []
        self.blocks, self.leases, self.free = {}, {}, collections.defaultdict(list)
        self.eager, self.omitted, self.waits = lambda stream: False, None, 0
        self.defaults = {device: Stream(self, device) for device in GPUS}

    def named(self, device):
        return GPUS[(device if isinstance(device, int) else torch.device(device or 0).index) or 0]

    def current_stream(self, device=GPUS[0]):
        device = self.named(device)
        return self.current.streams.get(device, self.defaults[device])

    def set_stream(self, stream):
        self.current.streams[stream.device] = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)

    @contextlib.contextmanager
    def capturing(self, graph, stream, capture_error_mode):
        self.synchronize(stream.device)
        graph.device, stream.captured = stream.device, graph.work
        try:
            with self.stream(stream):
                yield
        finally:
            stream.captured = None

    def synchronize(self, device):
        with self.lock:
            for stream in self.streams:
                if stream.device == self.named(device):
                    stream.finish(stream.record_event().position)

    def hurry(self):
        while ready := [s for s in self.streams if s.can_advance() and self.eager(s)]:
            ready[0].advance()

    def reserved(self):
        return sum(len(block.data) for block in self.blocks.values())

    def allocate(self, like, device):
        """`device` is the CPU for pinned memory."""
        size = max(like.untyped_storage().nbytes(), like.itemsize)
        stream = None if device == CPU else self.current_stream(device)
        pool = id(stream.captured) if stream and stream.captured is not None else stream
        free = self.free[pool, size]
        block = next((b for b in free[::-1] if all(map(Event.is_done, b.events))), None)
        if block:
            free.remove(block)
        else:
            block = Block(device, pool, size)
        lease, block.written = memoryview(block.data), threading.Event()
        tensor = torch.frombuffer(lease, dtype=like.dtype)
        self.leases[block] = weakref.ref(lease, lambda _: self.release(block))
        self.blocks[tensor.data_ptr()] = block
        return tensor.as_strided(like.shape, like.stride())

    def release(self, block):
        with self.lock:
            block.events, block.users = [user.record_event() for user in block.users], set()
            self.free[block.pool, len(block.data)].append(block)

    def block(self, tensor):
        return self.blocks.get(tensor.untyped_storage().data_ptr())

    def device(self, tensor):
        return block.device if (block := self.block(tensor)) else CPU

    def address(self, tensor):
        """The same memory. Like a kernel's pointer, it does not keep it from being freed."""
        if not (block := self.block(tensor)):
            return tensor.clone()
        with torch.inference_mode(False):
            whole = torch.frombuffer(block.data, dtype=tensor.dtype)
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def queue(self, stream, function, args, kwargs, made=()):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.calls.append((function, stream, [x.stride() for x in tensors]))
        flags = [block.written for block in filter(None, map(self.block, tensors))]
        written = [self.block(x).written for x in made] or flags
        read = flags if made and not re.search("new_|_like", function.name()) else []
        args, kwargs, made = tree_map_only(torch.Tensor, self.address, (args, kwargs, made))

        def work():
            if not all(flag.is_set() for flag in read):
                self.faults.append(f"{function} read memory that nothing had written")
            results = tree_leaves(function(*args, **kwargs))
            for target, result in zip(made, results, strict=False):
                target.copy_(result)
            for flag in written:
                flag.set()

        stream.add(work)

    def copy(self, target, source, non_blocking=False):
        """As torch does: on the source's GPU, and with a barrier on each side between two."""
        ends = [self.current_stream(d) for d in map(self.device, (source, target)) if d != CPU]
        stream, other = ends[0], ends[-1]
        host = next((x for x in (source, target) if self.device(x) == CPU), None)
        if host is not None and not (non_blocking and self.block(host)):
            stream.synchronize()
            target.copy_(source)
            if block := self.block(target):
                block.written.set()
            return target
        if host is not None:
            assert source.stride() == target.stride(), "torch would not overlap this copy"
            self.block(host).users.add(stream)
        stream.add(other.record_event())
        self.queue(stream, aten.copy_.default, (target, source), {})
        other.add(stream.record_event())
        return target

    def dispatch(self, function, args, kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {self.device(x) for x in tensors if x.dim() or self.block(x)}
        making, self.current.making = self.current.making, None
        if function.is_view or function is aten._unsafe_view.default:
            return function(*args, **kwargs)
        if making is None and devices <= {CPU}:
            return function(*args, **kwargs)
        if function is aten.copy_.default:
            return self.copy(*args, **kwargs)
        assert making or len(devices) == 1, f"{function} has operands on {devices}"
        device = making or devices.pop()
        if "empty" in function.name():
            return self.allocate(function(*args, **kwargs), device)
        stream = self.current_stream(device)
        if function._schema.is_mutable:
            self.queue(stream, function, args, kwargs)
            return kwargs.get("out", args[0])
        made = function(*args, **kwargs)
        if not isinstance(made, torch.Tensor | tuple | list):
            stream.synchronize()
            return function(*args, **kwargs)
        made = tree_map_only(torch.Tensor, lambda like: self.allocate(like, device), made)
        self.queue(stream, function, args, kwargs, tree_leaves(made))
        return made

    @contextlib.contextmanager
    def entered(self):
        with Placing(self), Queueing(self):
            yield


class Queueing(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with self.machine.lock, torch._C.DisableTorchFunction():
            return self.machine.dispatch(function, args, kwargs or {})


class Placing(TorchFunctionMode):
    """Keeps torch itself from hearing of a GPU."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs = self.machine, dict(kwargs or {})
        if function == torch.Tensor.device.__get__:
            return machine.device(args[0]) if args[0].device == CPU else args[0].device
        if function is torch.Tensor.cpu:
            return self.moved(args[0], CPU)
        if function is torch.Tensor.to and args[1:] and isinstance(args[1], str | torch.device):
            return self.moved(args[0], torch.device(args[1]), **kwargs)
        if kwargs.pop("pin_memory", False):
            machine.current.making = CPU
        elif str(kwargs.get("device")).startswith("cuda") and function is not torch.device:
            machine.current.making, kwargs["device"] = machine.named(kwargs["device"]), CPU
        return function(*args, **kwargs)

    def moved(self, x, device, non_blocking=False):
        device = device if device == CPU else self.machine.named(device)
        if self.machine.device(x) == device:
            return x
        if device == CPU:
            with torch._C._DisableTorchDispatch():
                target = torch.empty_like(x)
        else:
            self.machine.current.making = device
            target = torch.empty_like(x)
        return target.copy_(x, non_blocking)


@pytest.fixture
def gpus(monkeypatch):
    """A Machine. Code sees it inside `with gpus.entered()`, and on the threads of devices."""
    return installed(monkeypatch)


def installed(monkeypatch):
    machine, work = Machine(), lanes.Schedule._work
    patches = {
        "device_count": lambda: len(GPUS),
        "is_initialized": lambda: False,  # so that no real one is asked for anything
        "device": contextlib.nullcontext,
        "Stream": functools.partial(Stream, machine),
        "CUDAGraph": functools.partial(Graph, machine),
        "graph": machine.capturing,
        **{name: getattr(machine, name) for name in ("current_stream", "set_stream", "stream")},
    }
    for name, value in patches.items():
        monkeypatch.setattr(torch.cuda, name, value)

    @omissible
    def record_stream(tensor, stream):
        machine.block(tensor).users.add(stream)

    monkeypatch.setattr(torch.Tensor, "machine", machine, raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    monkeypatch.setattr(norms, "can_launch", lambda place: False)
    # The runtime must not take the stand-in for a tracer.
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    monkeypatch.setattr(torch._C, "_dispatch_isTensorSubclassLike", lambda tensor: False)
    monkeypatch.setattr(lanes.Schedule, "_work", lambda *args: machine.entered()(work)(*args))
    for module, name in ((staging, "_stream"), (graphs, "_side_stream")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    return machine


@pytest.fixture
def on_cpu(monkeypatch):
    """A GPU's kernel table, on real numbers in host memory."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(cuda.Cuda, "place", torch.device("cpu"))
    monkeypatch.setattr(cuda.Cuda, "workspace", lambda self, needs: Workspace(self.place))
    monkeypatch.setattr(reserving, "is_live", lambda: False)
    monkeypatch.setattr(norms, "can_launch", lambda place: False)
    # oneDNN's GELU, which a GPU does not run, takes its result to lie as its operand does.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
