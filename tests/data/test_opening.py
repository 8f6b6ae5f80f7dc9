"""What holds for every format."""

import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anfopt.data import Meta, create_sink, join_sink, open_source
from anfopt.errors import InputError

FILES = ["a.npy", "a.tif", "a.nii", "a.nii.gz", "a.png", "a.jpg", "a.wav", "a.rf64", "a.flac"]
META = Meta(sample_rate=8000)


@pytest.fixture
def example(noise):
    def make(name):
        if name.endswith(("wav", "rf64", "flac")):
            return noise((20_000, 2), "i2"), "TC", META
        return noise((200, 300)), "YX", META

    return make


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_named(tmp_path, example, save, name, capfd):
    path = save(tmp_path / name, *example(name))
    whole = path.read_bytes()
    for content in (
        b"",
        whole[:10],
        whole[:200],
        whole[: len(whole) // 2],
        whole[:-30],
        b"text" * 200,
    ):
        path.write_bytes(content)
        with (
            pytest.raises(InputError, match=f"cannot read .*{name}: ."),
            open_source(path) as source,
        ):
            source.read()
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["a.tif", "a.nii.gz", "a.png", "a.flac"])
def test_damage_is_found_where_there_is_a_checksum(tmp_path, example, save, name):
    path = save(tmp_path / name, *example(name))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x55
    path.write_bytes(content)
    with pytest.raises(InputError, match=name), open_source(path) as source:
        source.read()


@pytest.mark.parametrize("name", [*FILES, "a.zarr"])
def test_threads_read_side_by_side(tmp_path, example, save, name):
    path = save(tmp_path / name, *example(name))
    with open_source(path) as source, ThreadPoolExecutor(4) as pool:
        step = source.shape[0] // 20
        parts = list(pool.map(source.read, [(slice(n * step, (n + 1) * step),) for n in range(20)]))
        np.testing.assert_array_equal(np.concatenate(parts), source.read())


@pytest.mark.parametrize("name", [*FILES, "a.zarr"])
@pytest.mark.parametrize("room", [0, 0.5, 0.999])
def test_a_full_disk_leaves_the_earlier_output(tmp_path, example, save, name, room):
    path = save(tmp_path / name, *example(name))

    def files():
        return {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}

    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = max(len(content or "") for content in before.values())
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * largest), limits[1]))
        with pytest.raises(InputError, match=f"cannot write .*{name}: ."):
            save(path, *example(name))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files() == before


def test_the_next_run_clears_what_a_killed_one_left(tmp_path, example, save):
    names = ["a.tif", "a.zarr"]
    code = f"""import os, numpy, anfopt.data
sinks = [anfopt.data.create_sink(name, (8, 8), "u1", "YX") for name in {names}]
for sink in sinks:
    sink.write((), numpy.ones((8, 8), "u1"))
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert [each.name[:8] for each in tmp_path.iterdir()] == [".anfopt-"] * 2
    assert [save(tmp_path / name, *example(name)) for name in names] == sorted(tmp_path.iterdir())


def test_two_runs_do_not_write_one_output(tmp_path):
    with create_sink(tmp_path / "a.npy", (2,), "u1") as sink:
        with pytest.raises(InputError, match="another run is writing it"):
            create_sink(tmp_path / "a.npy", (2,), "u1")
        sink.write((), np.uint8([1, 2]))
    assert np.load(tmp_path / "a.npy").tolist() == [1, 2]


def test_a_link_is_written_through_and_permissions_stay(tmp_path, save):
    save(tmp_path / "real.npy", np.zeros(2)).chmod(0o640)
    (tmp_path / "link.npy").symlink_to("real.npy")
    assert save(tmp_path / "link.npy", np.ones(2)).is_symlink()
    assert np.load(tmp_path / "real.npy").all()
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "axes", "cause"),
    [
        ("a.bmp", (4, 4), "u1", "YX", "ends in none of .npy"),
        ("a.png", (4, 4), "f4", "YX", "PNG holds uint8, uint16, not float32"),
        ("a.jpg", (4, 4, 4), "u1", "YXC", "JPEG holds 1, 3 channels, not 4"),
        ("a.jpg", (70000, 4), "u1", "YX", "up to 65500"),
        ("a.png", (4, 4, 4), "u1", "ZYX", "cannot hold ZYX"),
        ("a.tif", (4, 4), "u1", None, "unknown"),
        ("a.ome.zarr", (4, 4), "u1", "TC", "cannot hold TC"),
        ("missing/a.npy", (4,), "u1", None, "No such file"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, shape, dtype, axes, cause):
    with pytest.raises(InputError, match=cause):
        create_sink(tmp_path / name, shape, dtype, axes)
    assert not list(tmp_path.iterdir())


def test_ranks_cannot_join_a_tiff(tmp_path):
    with pytest.raises(InputError, match=r"use \.zarr"):
        join_sink(tmp_path / "a.tif", (4, 4), "u1", "YX")


def test_a_missing_library_gives_the_install_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.delitem(sys.modules, "anfopt.data.audio", raising=False)
    (tmp_path / "a.wav").touch()
    with pytest.raises(InputError, match=r"WAV needs soundfile: pip install 'anfopt\[data\]'"):
        open_source(tmp_path / "a.wav")
