import numpy as np
import pytest

from anfopt.data import create_sink, join_sink, open_source, raw
from anfopt.errors import InputError


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">i2", "bool", "<c8", "<f2"])
@pytest.mark.parametrize("buffer", [64, raw.BUFFER])
def test_any_box_is_read(tmp_path, monkeypatch, order, dtype, buffer):
    monkeypatch.setattr(raw, "BUFFER", buffer)
    monkeypatch.setattr(raw, "_CALL", buffer // 4)
    rng = np.random.default_rng(0)
    values = np.asarray(rng.integers(0, 99, (5, 40, 7)).astype(dtype), order=order)
    with (tmp_path / "A.NPY").open("wb") as file:
        np.save(file, values)
    with open_source(tmp_path / "A.NPY") as source:
        assert source.dtype.isnative and source.shape == values.shape
        np.testing.assert_array_equal(source.read(), values)
        for _ in range(20):
            box = tuple(slice(*sorted(rng.integers(0, size + 1, 2))) for size in values.shape)
            np.testing.assert_array_equal(source.read(box), values[box])


@pytest.mark.parametrize("shape", [(), (0, 3), (4,)])
def test_odd_shapes_go_both_ways(tmp_path, shape):
    values = np.full(shape, 3.0)
    with create_sink(tmp_path / "a.npy", shape, values.dtype) as sink:
        sink.write((), values)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), values, strict=True)
    with open_source(tmp_path / "a.npy") as source:
        np.testing.assert_array_equal(source.read(), values, strict=True)


def test_two_writers_fill_one_file(tmp_path):
    values, path = np.arange(120).reshape(2, 6, 10), tmp_path / "a.npy"
    with create_sink(path, values.shape, values.dtype) as sink:
        with join_sink(path, values.shape, values.dtype) as other:
            other.write(np.s_[:, :, 3:], values[:, :, 3:])
        sink.write(np.s_[:, :, :3], values[:, :, :3])
        assert not path.exists()
    np.testing.assert_array_equal(np.load(path), values)
    assert list(tmp_path.iterdir()) == [path]


def test_objects_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(InputError, match=r"a\.npy: it is not a whole \.npy file of numbers"):
        open_source(tmp_path / "a.npy")
