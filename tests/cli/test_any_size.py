"""`--max-shape`, and dynamic models in every command."""

import json
from pathlib import Path

import pytest


def test_a_budget_on_a_dynamic_model_names_both_flags(anfopt, dynamic_model):
    error = anfopt("optimize", dynamic_model, "-o", "o.pt2", "--max-memory", "1MiB").error
    assert "--max-shape image=1x3x?x20" in error and "--shape image=1x3x?x20" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["1x3x2000000x20"], "at most 1048576"),
        (["1x3x3x20"], "at least 4"),
        (["1x3x64x21"], "must have shape"),
        (["image=1x3xHx20"], "positive whole numbers"),
        (["imag=1x3x64x20"], "did you mean 'image'"),
        (["=1x3x64x20"], "NAME=VALUE"),
        (["1x3x64x20", "--max-shape", "1x3x65x20"], "twice"),
        (["1x3x64x20", "--shape", "image=1x3x64x20"], "fixed"),
        (["1x3x64x20", "--tune"], "--tune times one size"),
    ],
)
def test_a_bad_maximum_is_refused(anfopt, dynamic_model, flags, message):
    assert message in anfopt("optimize", dynamic_model, "-o", "o.pt2", "--max-shape", *flags).error


def test_the_report_is_for_the_maximum_and_the_check_for_small_sizes_too(anfopt, dynamic_model):
    for flag, name in (("--max-shape", "most.json"), ("--shape", "one.json")):
        flags = [flag, "image=1x3x200x20", "--report", name]
        assert anfopt("optimize", dynamic_model, "-o", "o.pt2", *flags).status == 0
    most, one = (json.loads(Path(name).read_text()) for name in ("most.json", "one.json"))
    assert most["before"] == one["before"] and most["after"]["flops"] == one["after"]["flops"]
    assert {check["input"] for check in most["checks"]} == {
        "noise",
        *(f"noise at image=1x3x{rows}x20" for rows in (4, 19, 83)),
    }
