import pytest

from anfopt.errors import ShapeError
from anfopt.ops.measures import Sizes
from anfopt.passes.regions.periods import period_of


@pytest.mark.parametrize(
    ("size", "period"),
    [
        ("e0 + 3", 1),
        ("(1024 - e0 % 1024) % 1024", 1024),
        ("e0 - 6*((e0 + 1)//2//3)", 6),
        ("(4*e0)//6", 3),
        ("Max(e0//4, 9) + (e0 % 2)*(e0 % 3)", 12),
    ],
)
def test_sizes_repeat(size, period):
    sizes = Sizes((size,), (0,))
    assert period_of(sizes) == period
    values = [sizes.values([extent])[0] for extent in range(100, 100 + 3 * period)]
    assert len({b - a for a, b in zip(values, values[period:], strict=False)}) == 1


def test_a_square_has_no_period():
    with pytest.raises(ShapeError, match="keeps no pace"):
        period_of(Sizes(("e0*e0",), (0,)))
