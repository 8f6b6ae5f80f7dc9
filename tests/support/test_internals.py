"""anfopt on a torch that has lost one of its private names."""

import sys

import pytest
import torch
from torch import nn

import anfopt
from anfopt import cli
from anfopt.check.compare import relative_error
from anfopt.support import internals
from anfopt.target.cost import has_convolution_kernels

LACKS = "anfopt needs something here that torch .* lacks .*{}.*install torch"


@pytest.fixture(scope="module")
def case():
    module = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1)).requires_grad_(False)
    x = torch.randn(1, 4, 12, 12)
    return module, x, anfopt.from_torch(module, (x,))


@pytest.fixture
def hide(monkeypatch):
    """From `private` alone, as torch's own code may need the name. Returns whether it was asked."""
    resolve, caches = internals.pkgutil.resolve_name, (internals.private, has_convolution_kernels)

    def hidden(name):
        asked = []

        def lacking(wanted):
            if wanted.endswith(name):
                asked.append(wanted)
                wanted += "_gone"
            return resolve(wanted)

        monkeypatch.setattr(internals.pkgutil, "resolve_name", lacking)
        for cache in caches:
            cache.cache_clear()
        return asked

    yield hidden
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    "name", ["_DisableAutocast", "_convolution_pointwise", "_reorder_convolution_weight"]
)
def test_a_public_function_stands_in(name, case, hide, monkeypatch):
    (module, x, graph), asked = case, hide(name)
    monkeypatch.setenv("ANFOPT_KERNELS", "library")
    with torch.autocast("cpu"), torch.profiler.profile() as profile:
        got = anfopt.to_module(graph)(x)
    assert asked and relative_error(got, module(x)) < 1e-5 and got.dtype is torch.float32
    assert not [event for event in profile.events() if event.name == f"mkldnn::{name}"]


def test_a_half_type_is_planned_without_kernels_if_torch_does_not_tell(hide):
    asked = hide("_is_mkldnn_bf16_supported")
    assert not has_convolution_kernels(torch.bfloat16) and asked


def test_a_call_names_what_it_lacks(case, monkeypatch):
    _, x, graph = case
    module = anfopt.to_module(graph)
    monkeypatch.delattr(torch._C, "_dispatch_isTensorSubclassLike")
    with pytest.raises(anfopt.AnfoptError, match=LACKS.format("_dispatch_isTensorSubclassLike")):
        module(x)


def test_the_command_names_what_it_lacks(case, monkeypatch, tmp_path, capsys):
    anfopt.save(case[2], tmp_path / "in.anf")
    monkeypatch.delattr(torch._C, "_get_max_operator_version")
    assert cli.main(["optimize", str(tmp_path / "in.anf"), "-o", str(tmp_path / "out.pt2")]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "lacks (module 'torch._C' has no attribute '_get_max_operator_version')" in said


@pytest.mark.parametrize("lost", ["name", "module"])
def test_without_a_part_of_dynamo_only_compile_is_lost(lost, case, monkeypatch):
    module, x, graph = case
    assert anfopt.compile
    for name in ("anfopt.capture", "anfopt.capture.backend", "anfopt.capture.plans"):
        monkeypatch.delitem(sys.modules, name)
    if lost == "name":
        monkeypatch.delattr(torch._dynamo.convert_frame, "compile_lock")
    else:
        monkeypatch.setitem(sys.modules, "torch._dynamo.convert_frame", None)
    with pytest.raises(anfopt.AnfoptError, match=LACKS.format("torch._dynamo.convert_frame")):
        anfopt.compile(module)
    assert relative_error(anfopt.to_module(graph)(x), module(x)) < 1e-5


def test_a_model_that_asks_torch_for_too_much_keeps_its_own_error():
    class Asks(nn.Module):
        def forward(self, x):
            return torch._no_such_function(x)

    with pytest.raises(anfopt.errors.ModelError, match=r"torch cannot export.*_no_such_function"):
        anfopt.from_torch(Asks(), (torch.zeros(1),))


def test_a_hook_that_dynamo_has_renamed_costs_a_capture_and_not_the_answer(monkeypatch):
    class Counts(nn.Module):
        def forward(self, x):
            return x + len({x, x.contiguous()})

    monkeypatch.setattr("anfopt.capture.unsized._HASH_METHODS", ("renamed",))
    fast = anfopt.compile(Counts())
    for x in (torch.zeros(2, 3).mT, torch.zeros(3, 2)):
        assert torch.equal(fast(x), Counts()(x))
