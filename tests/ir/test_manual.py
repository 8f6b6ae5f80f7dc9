"""The examples in docs/ir.md work."""

import re
from pathlib import Path

from anfopt import passbase
from anfopt.ir import parse

MANUAL = (Path(__file__).parents[2] / "docs" / "ir.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


def test_the_text_form_example():
    (text,) = (code for language, code in BLOCKS if not language)
    assert parse(text).cnodes()[1].origins == ("stem.act",)


def test_the_pass_example(monkeypatch):
    monkeypatch.setattr(passbase, "registry", {})
    scope = {"__name__": __name__}
    exec("\n".join(code for language, code in BLOCKS if language == "python"), scope)
    scope["test_one_relu_is_left"]()
    scope["test_the_answer_is_kept"]()
