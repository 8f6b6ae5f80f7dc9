import pytest

from anfopt.errors import InputError
from anfopt.support.sizes import parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("300MiB", 300 << 20),
        (" 512 mb ", 512_000_000),
        ("1.5GiB", 3 << 29),
        ("512 MB", 512_000_000),
        ("512Mi", 512 << 20),
        ("2 gibibytes", 2 << 30),
        ("3 Megabytes", 3_000_000),
        ("2g", 2_000_000_000),
        ("512B", 512),
        ("268435456", 1 << 28),
        (512, 512),
        (3e8, 300_000_000),
    ],
)
def test_sizes(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize(
    "size",
    [
        "",
        "MiB",
        "-1GiB",
        "0",
        "0MiB",
        "1,5GiB",
        "50%",
        "5 minutes",
        "8 Mbit",
        "9" * 5000,
        0,
        True,
        float("nan"),
    ],
    ids=lambda size: repr(size)[:12],
)
def test_what_is_no_size_is_refused(size):
    with pytest.raises(InputError, match="positive size such as 300MiB"):
        parse_size(size)


@pytest.mark.parametrize("size", ["512", "1.5"])
def test_a_small_bare_number_is_ambiguous(size):
    with pytest.raises(InputError, match=f"needs a unit: {size}MiB"):
        parse_size(size)
