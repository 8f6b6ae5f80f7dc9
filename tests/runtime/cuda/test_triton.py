"""Generated kernels: interpreted, compiled for sm_90, and run where there is a GPU."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.check.compare import compare_outputs
from anfopt.errors import DeviceError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter, ValueNode
from anfopt.ops import Pointwise, Reduce, evaluate
from anfopt.ops.composite import Fusion
from anfopt.ops.formulas import FLOATS
from anfopt.runtime.cuda.fused import TritonRunner, jit_function
from anfopt.runtime.devices import device_named
from anfopt.signature.model import example_inputs
from anfopt.target import Target

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux")
_TYPES = {torch.bool: "i1", torch.uint8: "u8"}
_TYPES |= dict(zip(FLOATS, ("fp16", "bf16", "fp32", "fp64"), strict=True))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def for_random_composites(one_in, check):
    """A host of `make gpu` may lack hypothesis, and the other tests must still run there."""
    hypothesis = pytest.importorskip("hypothesis")
    from ..random_composites import fusible_graphs

    fewer = hypothesis.settings(max_examples=hypothesis.settings().max_examples // one_in)
    fewer(hypothesis.given(fusible_graphs())(check))()


def assert_equivalent(graph, module, inputs=None, place=torch.clone):
    """That of `anfopt.testing` comes with hypothesis."""
    inputs = example_inputs(graph, 0) if inputs is None else inputs
    got, want = module.run_flat(list(map(place, inputs))), tree_leaves(evaluate(graph, inputs))
    assert not [str(each) for each in compare_outputs(got, want) if not each.ok]


def long_sum(shape, dtype=torch.float32, name="x"):
    x = Parameter(name, AbstractTensor(dtype, shape))
    square = CNode(Pointwise("mul"), [x, x], origins=(name,))
    raised = CNode(Pointwise("add"), [square, ValueNode(1)], origins=(name,))
    return FuncGraph(name, [x], CNode(Reduce((1,)), [raised], origins=(name,)))


def sources(graph, inputs=()):
    """For each kernel of the graph, its source and the types of its pointers."""
    known = dict(zip(graph.parameters, inputs, strict=False))
    for node in graph.cnodes():
        if fusion := Fusion.of(node.callee):
            args = [known.get(a, torch.empty(a.tensor.sizes, device="meta")) for a in node.args]
            source = TritonRunner(fusion, torch.device("cuda")).variant(args).source
            yield source, [each.tensor.dtype for each in (*node.args, *fusion.outputs)]


def compiled(graph, inputs=()):
    """The PTX of the graph's kernels, once it has been assembled for sm_90."""
    import triton
    from triton.backends.compiler import GPUTarget

    found = []
    for source, dtypes in sources(graph, inputs):
        signature = {f"p{i}": f"*{_TYPES[dtype]}" for i, dtype in enumerate(dtypes)}
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(dtypes))}
        given = triton.compiler.ASTSource(jit_function(source.text), signature, attrs=aligned)
        assembly = triton.compile(given, target=GPUTarget("cuda", 90, 32)).asm
        assert assembly["cubin"] and "sm_90" in assembly["ptx"]
        found.append(assembly["ptx"])
    return found


@needs_triton
def test_kernels_under_the_interpreter():
    files = [Path(__file__).with_name(name) for name in ("interpreted.py", "test_norms.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not cuda", *files]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_triton
@pytest.mark.parametrize("atomic", [False, True])
def test_random_composites_compile(fused, atomic):
    made = []

    def check(case):
        graph, inputs = case
        made.extend(compiled(fused(graph, atomic), inputs))

    for_random_composites(5, check)
    assert made and any("atom.global" in ptx for ptx in made) == atomic


@needs_triton
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_formula_compiles(fused, every_formula, dtype):
    assert compiled(fused(every_formula(dtype)[0]))


@needs_triton
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_long_sum_fills_the_gpu_with_wide_loads_and_wide_atomics(fused, dtype):
    graph = fused(long_sum((4, 1 << 25), dtype), atomic=True)
    (ptx,), ((source, _),) = compiled(graph), sources(graph)
    atomics = [line for line in ptx.splitlines() if "atom." in line]
    assert atomics and all(f"add.f{max(32, 8 * dtype.itemsize)}" in line for line in atomics)
    assert "ld.global.v4.b32" in ptx or "ld.global.v2.b64" in ptx
    assert source.programs >= 1024


@needs_triton
def test_a_tensor_of_over_two_billion_elements_has_long_offsets(fused):
    graph = fused(long_sum((3, (1 << 31) + 1)), atomic=True)
    assert compiled(graph) and "tl.int64" in next(sources(graph))[0].text


def test_names_never_reach_the_source(fused):
    plain, odd = (long_sum((4, 99), name=name) for name in ("x", 'größe "1"\n{0}'))
    assert list(sources(fused(plain, True))) == list(sources(fused(odd, True))) != []


def test_triton_is_optional(fused, monkeypatch):
    graph = fused(long_sum((4, 99)))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert importlib.util.find_spec("triton") is None
    assert_equivalent(long_sum((4, 99)), anfopt.to_module(graph))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(DeviceError, match="needs Triton to run on cuda:0"):
        device_named("cuda:0").fused(Fusion.of(graph.output.callee))


def on_gpu(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0").copy_(x)


@pytest.mark.cuda
@pytest.mark.parametrize("atomic", [False, True])
def test_random_composites_on_a_gpu(fused, atomic):
    def check(case):
        graph, inputs = case
        assert_equivalent(graph, anfopt.to_module(fused(graph, atomic), "cuda:0"), inputs, on_gpu)

    for_random_composites(4, check)  # each compiles its own kernels


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_formula_on_a_gpu(fused, every_formula, dtype):
    graph, inputs = every_formula(dtype)
    module = anfopt.to_module(fused(graph), "cuda:0")
    for each in inputs:
        assert_equivalent(graph, module, each)


@pytest.mark.cuda
def test_threads_memory_and_determinism_on_a_gpu(fused):
    source = long_sum((4, 1 << 22))
    graph = fused(source, atomic=True)
    module = anfopt.to_module(graph, "cuda:0")
    inputs = [torch.randn(4, 1 << 22, device="cuda:0") * scale for scale in range(1, 9)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda x: assert_equivalent(source, module, [x]), inputs))
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    module(inputs[0])
    used = torch.cuda.max_memory_allocated() - held
    assert used <= peak_memory(graph, Target("cuda:0")) + 4096  # the allocator rounds up
    try:
        torch.use_deterministic_algorithms(True)
        assert all(torch.equal(module(inputs[0]), module(inputs[0])) for _ in range(5))
        assert_equivalent(source, module, inputs[:1])
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
def test_cin_parts_and_norm_statistics_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x = torch.randn(1, 64, 96, 80)
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 8, 1), torch.nn.GroupNorm(4, 8)).eval()
    graph = anfopt.from_torch(model, (x,))
    for planner, entries in {
        "parallel": {"ops": {"Conv2D": {"axis": "CIN", "parts": 8}}},
        "split_regions": {"regions": [{"tile": {"H": 16}}]},
    }.items():
        passes = [planner, "fuse_kernels:norms=true", "atomic_add_clean:cin=true"]
        strategy = {"version": 1, **entries}
        result = anfopt.optimize(graph, strategy=strategy, passes=passes, device="cuda:0")
        assert "atomic" in [decision.outcome for decision in result.report.decisions]
        assert_equivalent(graph, anfopt.to_module(result.graph, "cuda:0"), [x])
