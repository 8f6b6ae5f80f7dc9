import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.errors import AnfoptError, InputError
from anfopt.runtime.cpu.native import launch, library


def model():
    module = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    return module.requires_grad_(False), torch.randn(1, 16, 32, 32)


def tuned(module, x):
    graph = anfopt.from_torch(module, (x,))
    return anfopt.to_module(
        anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 8}}]}).graph
    )


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'unclosed"])
def test_without_a_compiler_the_answer_is_the_same(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    module, x = model()
    with pytest.warns(UserWarning, match="cannot build its CPU kernels") as seen:
        fast = tuned(module, x)
    assert len([w for w in seen if "CPU kernels" in str(w.message)]) == 1
    assert relative_error(fast(x), module(x)) < 1e-5


def test_the_library_is_built_once_and_survives_a_damaged_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    command = ["c++", *library._FLAGS.split(), "-O0"]
    lanes = library._built(command).lanes()
    (path,) = (tmp_path / "a cache" / "anfopt").iterdir()
    made = path.stat().st_mtime_ns
    library._built(command)
    assert path.stat().st_mtime_ns == made

    whole = path.read_bytes()
    half = len(whole) // 2
    for index, damaged in enumerate([whole[:half], whole[:half].ljust(len(whole), b"\0"), b""]):
        copy = tmp_path / str(index) / "anfopt" / path.name
        copy.parent.mkdir(parents=True)
        copy.write_bytes(damaged)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(index)))
        assert library._built(command).lanes() == lanes
        assert copy.stat().st_size == len(whole) and copy.read_bytes() != damaged


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("i64 word, offset,", "i64 offset, word,", "Slot::word"),
        ("float low, high;", "float low, high; i64 more;", "the size of Layer"),
        ("  i64 activation;", "  double activation;", "Layer::activation"),
        ("NONE, CLAMP, LEAKY", "NONE, LEAKY, CLAMP", "CLAMP"),
        ("i64 taps;", "i64 count;", "Sampling::taps"),
    ],
)
def test_structures_that_differ_from_pythons_do_not_load(old, new, named, tmp_path, monkeypatch):
    header = (library._SOURCES / "layer.h").read_text()
    assert header.count(old) == 1
    (tmp_path / "kernels.cpp").write_text(header.replace(old, new))
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    monkeypatch.setattr(library, "_loaded", library._loaded.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(AnfoptError, match=f"abi.py and layer.h disagree on {named}$"):
        library.library()


@pytest.mark.parametrize("threads", [1, 2])
def test_too_little_scratch_is_an_error(threads, monkeypatch):
    module, x = model()
    right, tasks_for = tuned(module, x), launch.tasks_for
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(launch, "tasks_for", lambda *args: tasks_for(*args)._replace(scratch=64))
    with pytest.raises(AnfoptError, match="needs more scratch than was counted"):
        tuned(module, x)(x)
    assert relative_error(right(x), module(x)) < 1e-5


def test_few_channels_build_no_library(monkeypatch):
    monkeypatch.setattr(library, "_loaded", lambda _: pytest.fail("the library was asked for"))
    module = nn.Sequential(nn.MaxPool2d(2), nn.GroupNorm(1, 3), nn.Upsample(scale_factor=2))
    x = torch.randn(1, 3, 32, 32)
    assert relative_error(tuned(module, x)(x), module(x).detach()) < 1e-5


def test_an_unknown_choice_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", "fastest")
    with pytest.raises(InputError, match="ANFOPT_KERNELS must be one of"):
        tuned(*model())


def test_a_kernel_never_reads_past_a_wrong_input():
    module, x = model()
    fast = anfopt.to_module(anfopt.from_torch(module, (x,)))
    for wrong in (x[:, :, :9], x.half()):
        with pytest.raises(InputError, match="expected float32 of shape"):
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
