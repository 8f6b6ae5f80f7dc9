import numpy as np
import psutil
import pytest
import torch
import zarr

from anfopt.data import create_sink, open_source
from anfopt.errors import InputError


def test_anything_that_slices_is_a_source_and_a_sink(tmp_path, noise, reads, save):
    values = noise((20, 30), "f4")
    for array in (
        np.zeros((20, 30), ">f4"),
        np.memmap(tmp_path / "a", "f4", "w+", shape=(20, 30), order="F"),
        torch.zeros(20, 30, requires_grad=True),
        zarr.create_array({}, shape=(20, 30), dtype="f4", chunks=(8, 8), shards=(16, 16)),
    ):
        reads(save(array, values), values)
    assert open_source(array).chunks == (8, 8)
    assert create_sink(array, (20, 30), "f4").chunks == (16, 16)


def test_bfloat16_is_float32(reads):
    reads(torch.arange(6.0).bfloat16(), np.arange(6, dtype="f4"))


def test_a_private_mapping_keeps_its_changes(tmp_path, reads):
    np.zeros(5000, "u1").tofile(tmp_path / "a")
    array = np.memmap(tmp_path / "a", mode="c")
    array[:] = 7
    reads(array, np.full(5000, 7, "u1"))


def test_a_mapping_does_not_stay_resident(tmp_path):
    array = np.memmap(tmp_path / "a", "u1", "w+", shape=(64, 1 << 20))
    row, before = np.ones((1, 1 << 20), "u1"), psutil.Process().memory_info().rss
    with create_sink(array, array.shape, "u1") as sink, open_source(array) as source:
        for at in range(64):
            sink.write((slice(at, at + 1),), row)
            assert source.read((slice(at, at + 1),)).all()
        assert psutil.Process().memory_info().rss - before < 16 << 20


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        ([1, 2], "have a shape, a dtype and slicing"),
        (np.zeros(3), r"has the shape \(2,\)"),
        (np.zeros(2, "u1"), "float32, which the given ndarray of uint8 cannot hold"),
        (np.broadcast_to(np.float32(0), 2), "read-only"),
    ],
)
def test_a_sink_that_does_not_fit_is_refused(array, cause):
    with pytest.raises(InputError, match=cause):
        create_sink(array, (2,), "f4")
