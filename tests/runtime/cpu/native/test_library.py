import functools
import shutil

import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.errors import AnfoptError, InputError
from anfopt.runtime.cpu.native import building, launch, library


def model():
    module = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    return module.requires_grad_(False), torch.randn(1, 16, 32, 32)


def tuned(module, x):
    graph = anfopt.from_torch(module, (x,))
    return anfopt.to_module(
        anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 8}}]}).graph
    )


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the sources and their libraries, from which nothing has been loaded yet."""
    folder = shutil.copytree(building.SOURCES, tmp_path / "a copy")
    monkeypatch.setattr(building, "SOURCES", folder)
    monkeypatch.setattr(library, "_fastest", functools.cache(library._fastest.__wrapped__))
    return folder


def assert_falls_back(why):
    module, x = model()
    with pytest.warns(UserWarning, match=f"uses torch's CPU kernels.*{why}") as seen:
        fast = tuned(module, x)
    assert len([w for w in seen if "CPU kernels" in str(w.message)]) == 1
    assert library.library() is None
    assert relative_error(fast(x), module(x)) < 1e-5


def test_the_fastest_library_is_installed_and_needs_no_compiler(sources, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    assert library.library().machine.lanes == lanes


@pytest.mark.parametrize(
    ("processor", "capability", "names"),
    [
        ("x86_64", "AVX512", ["avx512", "avx2"]),
        ("AMD64", "AVX2", ["avx2"]),
        ("x86_64", "DEFAULT", []),
        ("arm64", "DEFAULT", ["neon"]),
        ("aarch64", "SVE256", ["neon"]),
        ("ppc64le", "VSX", []),
    ],
)
def test_a_processor_gets_only_what_it_can_run(processor, capability, names, monkeypatch):
    monkeypatch.setattr(library.platform, "machine", lambda: processor)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert [variant.name for variant in library.runnable()] == names


def test_without_a_library_the_answer_is_the_same(sources):
    (sources / library.runnable()[0].file_name).unlink()
    assert_falls_back("were not built.*building.py")


def test_on_an_older_processor_the_answer_is_the_same(sources, monkeypatch):
    monkeypatch.setattr(library, "runnable", list)
    assert_falls_back("need a processor with AVX2")


@pytest.mark.parametrize("edited", ["product.h", "kernels.cpp", "abi.py", "new.h"])
def test_a_library_that_is_older_than_its_sources_is_not_used(edited, sources):
    with (sources / edited).open("a") as file:
        file.write("\n")
    assert_falls_back("built from other sources")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'unclosed"])
def test_a_compiler_that_does_not_work_is_named(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(building.BuildError, match=f"{compiler}|CXX is not a command"):
        building.rebuild([])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("i64 word, offset,", "i64 offset, word,", "Slot::word"),
        ("float low, high;", "float low, high; i64 more;", "the size of Layer"),
        ("  i64 activation,", "  double activation; i64", "Layer::activation"),
        ("BFLOAT16, FLOAT16", "FLOAT16, BFLOAT16", "BFLOAT16"),
    ],
)
def test_structures_that_differ_from_pythons_do_not_build(old, new, named, sources):
    header = (sources / "layer.h").read_text()
    assert header.count(old) == 1
    (sources / "kernels.cpp").write_text(f"#define EXPORT\n{header.replace(old, new)}")
    with pytest.raises(building.BuildError, match=f"abi.py and layer.h disagree on {named}"):
        building.rebuild([library.runnable()[0].name])


@pytest.mark.parametrize("threads", [1, 2])
def test_too_little_scratch_is_an_error(threads, monkeypatch):
    module, x = model()
    right, tasks_for = tuned(module, x), launch.tasks_for
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(launch, "tasks_for", lambda *args: tasks_for(*args)._replace(scratch=64))
    with pytest.raises(AnfoptError, match="needs more scratch than was counted"):
        tuned(module, x)(x)
    assert relative_error(right(x), module(x)) < 1e-5


def test_an_unknown_choice_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", "fastest")
    with pytest.raises(InputError, match="ANFOPT_KERNELS must be one of"):
        tuned(*model())


def test_a_kernel_never_reads_past_a_wrong_input():
    module, x = model()
    fast = anfopt.to_module(anfopt.from_torch(module, (x,)))
    for wrong in (x[:, :, :9], x.half()):
        with pytest.raises(InputError, match="expected f32 of shape"):
            fast.run_flat([wrong])


def test_broadcast_and_lazily_negated_inputs():
    module, x = model()
    fast = tuned(module, x)
    for given in (x[:, :1, :1].expand(x.shape), torch.complex(x, x).conj().imag):
        assert relative_error(fast(given), module(given.resolve_neg())) < 1e-5


@pytest.mark.filterwarnings("ignore")
def test_a_trace_of_a_tuned_module_follows_its_input():
    module, x = model()
    fast = anfopt.to_module(anfopt.from_torch(module, (x,)))
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: fast.run_flat([x]))(x)
    assert relative_error(traced(x + 1)[0], module(x + 1)) < 1e-5
