import hashlib
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from safetensors.torch import save_file

from anfopt.errors import InputError, ModelError
from anfopt.formats import anf
from anfopt.ir import CNode, FuncGraph, MakeTuple, Parameter, to_text
from anfopt.ops import evaluate
from anfopt.testing import assert_equivalent, graphs

SAMPLE = Path(__file__).parent / "samples" / "version1.anf"


def holding(*tensors, name="w"):
    return FuncGraph("g", [], CNode(MakeTuple(), [Parameter.weight(name, t) for t in tensors]))


def contents(path):
    return [tensor.tolist() for tensor in evaluate(anf.read(path), [])]


def test_the_stored_sample_of_version_1_opens():
    (y,) = evaluate(anf.read(SAMPLE), [torch.arange(8.0).view(1, 1, 8)])
    assert y.flatten().tolist() == [8.5, 14.5, 20.5, 26.5, 30.0, 30.0]


@given(graphs())
def test_random_graphs_round_trip(tmp_path, graph):
    anf.write(graph, tmp_path / "m.anf")
    back = anf.read(tmp_path / "m.anf")
    assert to_text(back) == to_text(graph)
    assert_equivalent(graph, back)


@pytest.mark.parametrize(
    "dtype", ["half", "bfloat16", "double", "bool", "int64", "uint16", "cdouble", "float8_e4m3fn"]
)
def test_tied_strided_scalar_and_empty_weights_of_any_dtype(tmp_path, dtype):
    base = torch.arange(12).view(3, 4).to(getattr(torch, dtype))
    tensors = [base, base, base.T, base[1], base[1, 1], base[:0], base[:1].expand(5, 4)]
    anf.write(holding(*tensors), tmp_path / "m.anf")
    for got, want in zip(evaluate(anf.read(tmp_path / "m.anf"), []), tensors, strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


@pytest.mark.parametrize("name", ["", "__metadata__", "%41", "\ud800", "é\n"], ids=ascii)
def test_any_name_can_be_a_key(tmp_path, name):
    anf.write(holding(torch.ones(1), torch.zeros(1), name=name), tmp_path / "m.anf")
    assert contents(tmp_path / "m.anf") == [[1], [0]]


def test_a_weight_read_twice_is_stored_once(tmp_path):
    first = Parameter.weight("a", torch.ones(1000))
    both = CNode(MakeTuple(), [first, Parameter.weight("b", first.default)])
    anf.write(FuncGraph("g", [], both), tmp_path / "m.anf")
    assert (tmp_path / "m.anf.safetensors").stat().st_size < 5000
    assert len(anf.read(tmp_path / "m.anf").weights()) == 1


def test_a_graph_outlives_its_files_and_can_be_saved_over_them(tmp_path):
    path = tmp_path / "m.anf"
    anf.write(holding(torch.ones(2)), path)
    first = anf.read(path)
    anf.write(anf.read(path), path)
    assert contents(path) == [[1, 1]]
    anf.write(holding(), path)
    assert sorted(os.listdir(tmp_path)) == ["m.anf", "m.anf.safetensors"]
    (tmp_path / "m.anf.safetensors").unlink()
    assert evaluate(first, [])[0].tolist() == [1, 1]


def test_a_copy_of_the_text_keeps_its_weights_when_the_original_is_written_again(tmp_path):
    for value in range(3):
        anf.write(holding(torch.tensor([value])), tmp_path / "m.anf")
        shutil.copy(tmp_path / "m.anf", tmp_path / f"{value}.anf")
    anf.write(holding(), tmp_path / "m.anf")
    assert [contents(tmp_path / f"{value}.anf") for value in range(3)] == [[[0]], [[1]], [[2]]]


def test_writing_over_a_text_that_names_no_weights_leaves_them(tmp_path):
    old = Path(f"{SAMPLE}.safetensors").read_bytes()
    shutil.copy(SAMPLE, tmp_path / "m.anf")
    (tmp_path / "m.anf.safetensors").write_bytes(old)
    anf.write(holding(torch.ones(1)), tmp_path / "m.anf")
    assert contents(tmp_path / "m.anf") == [[1]]
    assert (tmp_path / "m.anf.safetensors").read_bytes() == old


def test_a_pair_can_be_renamed_and_its_weights_edited(tmp_path):
    anf.write(holding(torch.ones(1)), tmp_path / "m.anf")
    for suffix in ("anf", "anf.safetensors"):
        (tmp_path / f"m.{suffix}").rename(tmp_path / f"n.{suffix}")
    anf.write(holding(torch.zeros(1)), tmp_path / "m.anf")
    assert contents(tmp_path / "n.anf") == [[1]]
    for name in ("m.anf", "n.anf"):
        save_file({"w": torch.tensor([5.0])}, tmp_path / f"{name}.safetensors")
        assert name == "n.anf" or contents(tmp_path / name) == [[5]]
    with pytest.raises(ModelError, match="two weights files"):
        anf.read(tmp_path / "n.anf")


def test_the_weights_of_another_save_are_never_taken(tmp_path):
    for value in range(2):
        anf.write(holding(torch.tensor([value])), tmp_path / "m.anf")
    (newer,) = tmp_path.glob("m.anf.*.safetensors")
    newer.unlink()
    with pytest.raises(ModelError, match=f"{newer.name} is missing"):
        anf.read(tmp_path / "m.anf")
    shutil.copy(tmp_path / "m.anf.safetensors", newer)
    with pytest.raises(ModelError, match="holds other weights"):
        anf.read(tmp_path / "m.anf")


def test_weights_that_a_killed_save_of_the_first_release_staged_are_read(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "m.anf")
    digest = hashlib.sha256(SAMPLE.read_bytes()).hexdigest()[:16]
    shutil.copy(f"{SAMPLE}.safetensors", tmp_path / f"m.anf.{digest}.staged")
    assert to_text(anf.read(tmp_path / "m.anf")) == to_text(anf.read(SAMPLE))


@pytest.mark.parametrize("new", [[2.0], [2.0, 3.0]], ids=["same text", "other text"])
@pytest.mark.parametrize("renames", range(2))
def test_a_kill_between_any_two_renames_leaves_a_whole_pair(tmp_path, monkeypatch, renames, new):
    folder, frozen, rename, done = tmp_path / "live", tmp_path / "frozen", Path.replace, []
    folder.mkdir()
    anf.write(holding(torch.ones(1)), folder / "m.anf")

    def watched(source, target):
        if len(done) == renames:
            shutil.copytree(folder, frozen)
        done.append(rename(source, target))

    monkeypatch.setattr(Path, "replace", watched)
    anf.write(holding(torch.tensor(new)), folder / "m.anf")
    assert contents(frozen / "m.anf") in ([[1.0]], [new])
    anf.write(holding(torch.zeros(3)), frozen / "m.anf")
    assert contents(frozen / "m.anf") == [[0, 0, 0]]


def test_a_full_disk_leaves_the_old_pair(tmp_path):
    resource = pytest.importorskip("resource")
    anf.write(holding(torch.ones(1)), tmp_path / "m.anf")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write"):
            anf.write(holding(torch.ones(1 << 20)), tmp_path / "m.anf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(os.listdir(tmp_path)) == ["m.anf", "m.anf.safetensors"]
    assert contents(tmp_path / "m.anf") == [[1]]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.anf", None, "cannot read .*No such file"),
        ("m.anf", lambda data: data[:-9], r"m.anf, line \d+, column \d+"),
        ("m.anf", lambda data: b"", "expected 'graph' or 'weight'"),
        ("m.anf", lambda data: b"PK\x03\x04\xff", "not UTF-8"),
        ("m.anf", lambda data: data.replace(b'"m.anf', b'"../m.anf'), "not the name of a file"),
        ("m.anf", lambda data: data.replace(b"f32[4]", b"f32[5]"), "but stored as"),
        ("m.anf.safetensors", None, "m.anf.safetensors is missing"),
        ("m.anf.safetensors", lambda data: data[:-1], "cannot read the weights"),
    ],
)
def test_damaged_files_get_a_clear_error(tmp_path, name, damage, message):
    anf.write(holding(torch.ones(4)), tmp_path / "m.anf")
    file = tmp_path / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(ModelError, match=message):
        anf.read(tmp_path / "m.anf")
