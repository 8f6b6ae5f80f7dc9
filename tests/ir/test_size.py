"""Arithmetic on sizes gives what it gives on numbers, in one spelling."""

import operator
import random

import pytest
import torch

from anfopt.ir import AbstractTensor, Size
from anfopt.ir.size import UNNAMED, dims_equal, product
from anfopt.ir.symbolic import value_of

H, W = Size("h"), Size("w")


def test_a_shape_holds_sizes_and_keeps_their_text():
    shape = AbstractTensor(torch.float32, (1, "h", "(w - 1) // 2 + 1", None)).shape
    assert shape == (1, "h", "(w - 1) // 2 + 1", None)
    assert (shape[1] * 2, shape[2] + 1) == ("2*h", "(w + 1)//2 + 1")
    assert dims_equal(shape[2], (W + 1) // 2) and not dims_equal(shape[2], W // 2)
    assert not dims_equal(None, None)
    assert (product(shape[:2]), product(shape)) == ("h", None)


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        (H + 2 - 2, "h"),
        (H - H, 0),
        ((H - 1) // 2 + 1, "(h + 1)//2"),
        (((H - 1) // 2 + 1 - 1) // 2 + 1, "(h + 3)//4"),
        ((2 * H + 1) // 2, "h"),
        ((2 * H + 1) // 4, "h//2"),
        (H // 2 * 2, "2*(h//2)"),
        (-(H // 2), "-(h//2)"),
        (4 * H % 2, 0),
        ((H - 2) * (W - 2) * 3 // (W - 2), "3*h - 6"),
        (7 // (H + 1), "7//(h + 1)"),
        (Size("Max(1, h)") * W, "Max(1, h)*w"),
    ],
)
def test_results_have_one_form(size, wanted):
    assert size == wanted and type(size) is (int if isinstance(wanted, int) else Size)


def test_random_arithmetic_agrees_with_numbers():
    rng, checked = random.Random(0), 0
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.floordiv]
    for _ in range(300):
        known = {"h": rng.randrange(50), "w": rng.randrange(50)}
        pool = [(H, known["h"]), (W, known["w"]), *((n, n) for n in rng.sample(range(-4, 9), 3))]
        for _ in range(12):
            (a, m), (b, n) = rng.choice([pool[-1], rng.choice(pool)]), rng.choice(pool)
            operation = rng.choice(
                [*operations, operator.mod] if isinstance(a, Size) else operations
            )
            if n and UNNAMED not in str(size := operation(a, b)):
                assert value_of(str(size), known) == operation(m, n), (a, operation, b)
                assert size + 0 == size
                pool.append((size, operation(m, n)))
                checked += isinstance(size, Size)
    assert checked > 1500


@pytest.mark.parametrize(
    "text",
    [
        "batch size",
        "h/2",
        "9**9**9**9",
        "h//0",
        "__import__('os').abort()",
        "*".join(["(a+b+c+d+e+f+g)"] * 14),
        "-" * 230 + "h/2",
        "h+" * 9000 + "h",
    ],
)
def test_other_text_counts_as_one_symbol(text):
    assert Size(text) + 1 == f"{Size.unnamed(text)} + 1"
    assert Size(text) * 2 - Size(text) - Size(text) == 0


def test_results_stay_short():
    size = H + W
    for step in range(200):
        size = (size * size + step) // (3 + step % 2)
        assert len(size) <= 240
