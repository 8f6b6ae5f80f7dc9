"""What the kernels for norms compile to for sm_90, and how often."""

import sys

import pytest
import torch
from torch import nn

import anfopt
from anfopt.analysis.norms import norm_kernels
from anfopt.analysis.storage import Storage
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter, graph_of
from anfopt.ops import GroupNorm, Pointwise
from anfopt.runtime.cuda import norms
from anfopt.runtime.cuda.fused import jit_function

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux")


@pytest.fixture
def launches(monkeypatch, tmp_path):
    found = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(norms, "launch", lambda source, _, *args: found.append((source, args)))
    return found


def rehearse(graph, channels_last=True):
    for kernel in norm_kernels(Storage(graph)):
        types = [each.tensor for each in (*kernel.node.args, *kernel.weights)]
        x, *rest = (torch.empty(t.sizes, dtype=t.dtype, device="meta") for t in types)
        if channels_last and x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        norms._runner(kernel, False)(x, *rest)


def norm(*shape, dtype=torch.bfloat16):
    shapes = {"x": shape, "weight": shape[1:2], "bias": shape[1:2]}
    args = [Parameter(name, AbstractTensor(dtype, sizes)) for name, sizes in shapes.items()]
    return FuncGraph("norm", args, CNode(Pointwise("silu"), [CNode(GroupNorm(32), args)]))


def specialized(source, args):
    """The types, constants and alignments that Triton would compile this launch for."""
    from triton.runtime.jit import mangle_type

    types, constants, aligned = {}, {}, []
    for i, (parameter, arg) in enumerate(zip(jit_function(source.text).params, args, strict=True)):
        types[parameter.name] = mangle_type(arg)
        if isinstance(arg, int) and arg == 1 and not parameter.do_not_specialize:
            types[parameter.name], constants[parameter.name] = "constexpr", 1
        elif isinstance(arg, torch.Tensor) or not (arg % 16 or parameter.do_not_specialize):
            aligned.append((i,))
    return types, constants, {place: [["tt.divisibility", 16]] for place in aligned}


def ptx(source, args):
    import triton
    from triton.backends.compiler import GPUTarget

    given = triton.compiler.ASTSource(jit_function(source.text), *specialized(source, args))
    assembly = triton.compile(given, target=GPUTarget("cuda", 90, 32)).asm
    assert assembly["cubin"]
    return assembly["ptx"]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_huge_norm_fills_the_gpu_with_wide_loads_and_long_offsets(launches, channels_last):
    rehearse(norm(1, 128, 4112, 4112), channels_last)
    assert len(launches) == 2
    for source, args in launches:
        assert source.programs >= 4 * 132 and "tl.int64" in source.text
        assert "ld.global.v4.b32" in ptx(source, args)


def test_streamed_norms_compile(launches):
    dtype = torch.float64
    model = nn.Sequential(nn.MaxPool2d(2, 1), nn.GroupNorm(2, 4), nn.PReLU(4)).eval().to(dtype)
    graph = anfopt.from_torch(model, (torch.zeros(2, 4, 17, 17, dtype=dtype),))
    graph = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 8}}]}).graph
    bodies = {graph_of(arg) for node in graph.cnodes() for arg in node.args} - {None}
    for each in (graph, *bodies):
        rehearse(each)
    kinds = {source.text: (source, args) for source, args in launches}
    assert len(kinds) == 4 and all(ptx(*each) for each in kinds.values())


@pytest.mark.parametrize(("channels_last", "width"), [(True, 1001), (False, 2048)])
def test_strips_of_any_height_share_their_kernels(launches, channels_last, width):
    for height in (3, 16, 17, 100, 1024):
        rehearse(norm(1, 128, height, width), channels_last)
    assert len({(source.text, str(specialized(source, args))) for source, args in launches}) == 2
