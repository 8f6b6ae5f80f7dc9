"""Planting a fault in the source, to show that a test would catch it."""

import ast
import inspect
import textwrap
import types

import pytest
from hypothesis import Phase, settings

from anfopt.testing import assert_pass

UNSHRUNK = settings(max_examples=300, phases=[Phase.generate])


def assert_caught(fault, transform, graphs, **options):
    """`fault` is a function or a rule, a piece of its source, and what is put in its place."""
    function, old, new = fault
    function = getattr(function, "function", function)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, f"{function.__qualname__} has changed: plant another fault"
    (tree,) = ast.parse(source.replace(old, new, 1)).body
    module = compile(ast.Module([tree], []), "fault", "exec")
    codes = (each for each in module.co_consts if isinstance(each, types.CodeType))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "__code__", next(c for c in codes if c.co_name == tree.name))
        with pytest.raises(
            AssertionError, match=r"(?s)(not the same answer|IRError).*It was given:\nanf"
        ):
            assert_pass(transform, graphs, **options, settings=UNSHRUNK)
