import pytest

from anfopt.errors import InputError
from anfopt.support.sizes import budget_for, format_flops, format_size, parse_size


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
        ("2 MiBytes", 2 << 20),
        ("7kbs", 7000),
        ("1EiB", 1 << 60),
        ("1.5 bytes", 1),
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
        ".5GiB",
        "5.GiB",
        "1.2.3MB",
        "1e9",
        "2 mega",
        "2 petabytes",
        "0.5",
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


def test_figures_are_rounded_to_one_decimal():
    sizes = (0, 1023, 3 << 19, 9.25 * 2**20, None)
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1.5 MiB", "9.2 MiB", "-"]
    assert (format_flops(384e9), format_flops(12, "FLOP")) == ("384.0 G", "12 FLOP")


@pytest.mark.parametrize(
    ("count", "text"), [(1, "1KiB"), (1025, "2KiB"), (1 << 20, "1MiB"), ((2 << 20) + 1, "3MiB")]
)
def test_a_budget_to_ask_for_is_rounded_up_and_reads_back(count, text):
    assert budget_for(count) == text
    assert parse_size(text) >= count
