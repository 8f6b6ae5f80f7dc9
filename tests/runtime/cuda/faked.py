"""A GPU of fake tensors, with a model of torch's allocator, and networks to run on it."""

import collections
import contextlib
import functools
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.demo import demo_model
from anfopt.runtime.cuda import device as cuda
from anfopt.runtime.cuda import ground, housing, norms, reserving
from anfopt.runtime.device import Workspace

MIB = 1 << 20
aten = torch.ops.aten


class Allocator:
    """Torch's caching allocator: the best fit among the free blocks of a stream's pool, which are
    joined within a segment only. Segments are given back only by `empty_cache`."""

    def __init__(self):
        self.reserved = self.most_reserved = self.live = self.end = 0
        self.stream = "default"
        self.pools = collections.defaultdict(list)  # of segments: lists of [size, start, is_free]

    def take(self, size):
        size = -(-size // 512) * 512
        small = size <= MIB
        pool = self.pools[small, self.stream]
        fits = [(block, seg) for seg in pool for block in seg if block[2] and block[0] >= size]
        if not fits:
            whole = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
            pool.append([[whole, self.end + 2 * MIB, True]])
            self.reserved, self.end = self.reserved + whole, self.end + whole + 2 * MIB
            self.most_reserved = max(self.most_reserved, self.reserved)
            fits = [(pool[-1][0], pool[-1])]
        block, segment = min(fits, key=lambda pair: pair[0])
        if block[0] - size > (511 if small else MIB):
            segment.insert(segment.index(block) + 1, [block[0] - size, block[1] + size, True])
            block[0] = size
        block[2] = False
        self.live += block[0]
        return block, segment

    def give(self, block, segment):
        block[2] = True
        self.live -= block[0]
        for index in reversed(range(1, len(segment))):
            if segment[index - 1][2] and segment[index][2]:
                segment[index - 1][0] += segment.pop(index)[0]

    def empty_cache(self):
        for pool in self.pools.values():
            pool[:] = [segment for segment in pool if not all(block[2] for block in segment)]
        self.reserved = sum(block[0] for p in self.pools.values() for s in p for block in s)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def stats(self, device):
        now = {"reserved_bytes": self.reserved, "active_bytes": self.live}
        return {name: {"all": {"current": size}} for name, size in now.items()}


class Gpu(TorchDispatchMode):
    """Counts launches, and gives each new tensor to the allocator. A convolution takes this share
    of its operand and its result as workspace."""

    def __init__(self, workspace=0):
        super().__init__()
        self.workspace, self.allocator = workspace, Allocator()
        self.launches = self.cats = 0
        self.known, self.addresses = weakref.WeakSet(), weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        read, made = (
            [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]
            for nest in ((args, kwargs), result)
        )
        if not made:
            return result
        self.known.update(x.untyped_storage() for x in read)
        new = [x for x in made if x.untyped_storage() not in self.known]
        for x in new:
            self.known.add(storage := x.untyped_storage())
            if x.is_cuda and storage.nbytes():
                taken = self.allocator.take(storage.nbytes())
                self.addresses[storage] = taken[0][1]
                weakref.finalize(storage, self.allocator.give, *taken)
        self.launches += bool(new or func._schema.is_mutable) and "empty" not in name
        self.cats += name == "cat"
        if func is aten.convolution.default:
            self.launches += args[2] is not None  # cuDNN leaves the bias to a kernel of torch's
            if size := int(self.workspace * (args[0].nbytes + result.nbytes)):
                self.allocator.give(*self.allocator.take(size))
        return result

    def launch(self, *_):
        self.launches += 1


@contextlib.contextmanager
def fake_gpu(gpu):
    replaced = [
        (torch.cuda, "device_count", lambda: 1),
        (torch.cuda, "memory_stats_as_nested_dict", gpu.allocator.stats),
        (cuda.Cuda, "workspace", lambda self, needs: Workspace(self.place)),
        (torch.cuda, "get_allocator_backend", lambda: "native"),
        (torch.cuda, "empty_cache", gpu.allocator.empty_cache),
        (torch.cuda, "Stream", lambda place: mock.Mock()),
        (torch.cuda, "current_stream", lambda place: mock.Mock()),
        (torch.cuda, "stream", gpu.allocator.on),
        (torch.cuda, "device", contextlib.nullcontext),
        (torch.Tensor, "record_stream", lambda *_: None),
        (housing, "_idle", collections.defaultdict(list)),
        (ground, "address", lambda storage: gpu.addresses.get(storage, 0)),
        (reserving, "is_live", lambda: True),
        (reserving, "start_libraries", lambda *_: None),
        (reserving, "choose_plan", lambda *_: None),
        (F, "scaled_dot_product_attention", lambda q, *_, **__: q.clone()),  # as one kernel
        (norms, "can_launch", lambda place: True),
        (norms, "_counters", lambda place: None),
        (norms, "launch", gpu.launch),
    ]
    with contextlib.ExitStack() as stack:
        for each in replaced:
            stack.enter_context(mock.patch.object(*each))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def run(graph, workspace=0, calls=1):
    """The real program, on fake inputs that lie on the GPU."""
    with fake_gpu(gpu := Gpu(workspace)), torch.no_grad():
        program = anfopt.to_module(graph, "cuda:0").program
        likes = [p.tensor for p in graph.parameters]
        inputs = [torch.empty(x.sizes, dtype=x.dtype, device="cuda:0") for x in likes]
        with gpu:
            for _ in range(calls):
                [y.contiguous() for y in tree_leaves(program(*inputs))]
    return gpu


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def conv(before, after, **keywords):
    return nn.Conv2d(before, after, 3, **{"padding": 1} | keywords)


def upscaler():
    body = [layer for n in (3, *[64] * 5) for layer in (conv(n, 64), nn.PReLU(64))]
    return nn.Sequential(*body, conv(64, 3))


def decoder():
    def normed(n):
        return nn.GroupNorm(8, n), nn.SiLU(), conv(n, n)

    grow = nn.Upsample(scale_factor=2), conv(64, 32)
    return nn.Sequential(conv(4, 64), Residual(*normed(64)), *grow, *normed(32), conv(32, 3))


def classifier():
    stem = nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU6()
    blocks = [Residual(conv(32, 32, groups=32), nn.Hardswish(), nn.Conv2d(32, 32, 1)) for _ in "ab"]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, *blocks, nn.MaxPool2d(3, 2, 1), conv(32, 64, stride=2), *head)


def volume():
    middle = nn.Conv3d(16, 16, 3, padding=1, bias=False), nn.InstanceNorm3d(16), nn.LeakyReLU()
    return nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), nn.GELU(), *middle, nn.Conv3d(16, 1, 3))


def vocoder():
    block = Residual(nn.LeakyReLU(0.1), nn.Conv1d(32, 32, 5, padding=6, dilation=3))
    grow = nn.ConvTranspose1d(8, 32, 8, 4, 2)
    return nn.Sequential(grow, block, nn.ELU(), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())


MODELS = {  # with a large input in its usual type, and a small one
    demo_model: ((1, 3, 2048, 2048), torch.float32, (1, 3, 128, 16)),
    upscaler: ((1, 3, 2160, 3840), torch.float16, (2, 3, 96, 12)),
    decoder: ((1, 4, 1024, 1024), torch.bfloat16, (1, 4, 48, 10)),
    classifier: ((1, 3, 4096, 4096), torch.float16, (1, 3, 200, 24)),
    volume: ((1, 1, 256, 256, 256), torch.float32, (1, 1, 64, 6, 7)),
    vocoder: ((1, 8, 1 << 20), torch.float32, (2, 8, 300)),
}


@functools.cache
def case(make, shape, dtype):
    torch.manual_seed(0)
    module = make().eval().requires_grad_(False).to(dtype)
    return module, anfopt.from_torch(module, (torch.empty(shape, dtype=dtype),))
