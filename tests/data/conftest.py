import numpy as np
import pytest

from anfopt.data import create_sink, open_source
from anfopt.data.base import pieces


@pytest.fixture
def noise():
    def make(shape, dtype="uint8"):
        rng, dtype = np.random.default_rng(0), np.dtype(dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return (
            rng.random(shape) < 0.5 if dtype.kind == "b" else rng.normal(size=shape).astype(dtype)
        )

    return make


@pytest.fixture
def reads():
    """Assert that a source gives `values`, whole and in random boxes, and return it closed."""

    def check(what, values, axes=...):
        rng = np.random.default_rng(0)
        with open_source(what) as source:
            assert (source.shape, source.dtype) == (values.shape, values.dtype)
            assert axes in (..., source.axes)
            for _ in range(6):
                box = tuple(slice(*sorted(rng.choice(n + 1, 2, False))) for n in values.shape)
                np.testing.assert_array_equal(source.read(box), values[box])
            np.testing.assert_array_equal(source.read(), values)
        return source

    return check


@pytest.fixture
def save():
    """Write `values` in pieces of whole chunks, in a shuffled order."""

    def write(path, values, axes=None, meta=None, chunks=None):
        with create_sink(path, values.shape, values.dtype, axes, meta, chunks) as sink:
            sizes = zip(values.shape, sink.chunks, strict=True)
            steps = tuple(chunk * max(1, size // chunk // 2) for size, chunk in sizes)
            boxes = [box for _, _, box in pieces(tuple(slice(0, n) for n in values.shape), steps)]
            for index in np.random.default_rng(0).permutation(len(boxes)):
                sink.write(boxes[index], values[boxes[index]])
        return path

    return write
