"""Readers and writers serve boxes of any shape, whatever room they have."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from anfopt.data import create_sink, open_source, scratch
from anfopt.data.reading import Reader, Walk
from anfopt.data.scratch import Scratch
from anfopt.data.writing import Writer
from anfopt.errors import InputError

SHAPE = (70, 150, 130)


@pytest.mark.parametrize("room", [1 << 15, 1 << 22])
@pytest.mark.parametrize(("name", "axes"), [("x.nii", "XYZ"), ("x.tif", "ZYX"), ("x.npy", None)])
def test_strips_of_bands_go_to_a_file_and_come_back(tmp_path, name, axes, room):
    x = np.random.default_rng(0).integers(0, 1 << 15, SHAPE, np.int16)
    bands = [(slice(a, b), slice(0, 130)) for a, b in itertools.pairwise((0, 37, 100, 150))]
    with create_sink(tmp_path / name, SHAPE, x.dtype, axes) as sink:
        writer = Writer(sink, room, Scratch())
        for band, row in itertools.product(bands, range(0, 70, 10)):
            writer.write(box := (slice(row, row + 10), *band), x[box])
        writer.finish()
        writer.close()
    with open_source(tmp_path / name) as source:
        assert np.array_equal(source.read(), x)
        reader = Reader(source, [Walk((slice(0, 70), *b), 0) for b in bands[:2]], room, Scratch())
        for band, row in itertools.product(bands, range(0, 60, 9)):  # the last was not foreseen
            box = (slice(row, row + 11), *band)
            assert np.array_equal(reader.read(box, 0), x[box])
        reader.close()


def test_scratch_is_not_in_memory_unless_it_is_asked_to_be(tmp_path, monkeypatch):
    monkeypatch.delenv("ANFOPT_SCRATCH", raising=False)
    mounts = {"/": "tmpfs", str(tmp_path.resolve()): "ext4"}

    def listed(all):
        return [
            type("Mount", (), {"mountpoint": at, "fstype": kind}) for at, kind in mounts.items()
        ]

    monkeypatch.setattr(scratch.psutil, "disk_partitions", listed)
    assert Scratch([tmp_path / "out.tif"]).folder == tmp_path
    assert Scratch().free_bytes() == 0
    with pytest.raises(InputError, match="no folder on a disk"):
        Scratch().file(listed)
    monkeypatch.setenv("ANFOPT_SCRATCH", str(tmp_path.parent))
    assert Scratch().folder == Path(tmp_path.parent)
    monkeypatch.setenv("ANFOPT_SCRATCH", str(tmp_path / "missing"))
    with pytest.raises(InputError, match="ANFOPT_SCRATCH is"):
        Scratch()
