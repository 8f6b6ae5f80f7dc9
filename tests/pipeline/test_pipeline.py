from typing import Literal

import attrs
import pytest

from anfopt.errors import PassError
from anfopt.passbase import Pass, registry
from anfopt.pipeline.running import make_pass


@attrs.frozen
class Knobs(Pass):
    name = "knobs"
    eager: bool = False
    rows: "int | None" = attrs.field(default=1, validator=lambda _, __, n: n != 0 or int("zero"))
    gain: float = 1.0
    axis: Literal["H", "W"] = "H"
    sizes: tuple[int, ...] = ()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry, "knobs", Knobs)


def test_options_take_the_types_of_their_fields():
    assert make_pass("knobs") == Knobs()
    assert make_pass("knobs: eager=TRUE, rows = 8,gain=.5,axis=w") == Knobs(True, 8, 0.5, "W")
    assert make_pass("knobs:eager=false,rows=None") == Knobs(rows=None)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("knob", "did you mean 'knobs'"),
        ("zzz", "the choices are: .*fold_conv"),
        ("knobs:row=1", "did you mean 'rows'"),
        ("knobs:rows", "write rows=VALUE"),
        ("knobs:rows=1,rows=2", "twice"),
        ("knobs:rows=1.5", "'rows' must be of type int"),
        ("knobs:rows=0", "pass 'knobs': .*zero"),
        ("knobs:eager=maybe", "'eager' must be one of true"),
        ("knobs:axis=D", "one of h, w"),
        ("knobs:sizes=1", "only be set from Python"),
        (Knobs, "expected a pass or its name"),
    ],
)
def test_a_bad_spec_names_its_fault(spec, words):
    with pytest.raises(PassError, match=words):
        make_pass(spec)
