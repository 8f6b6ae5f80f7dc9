"""What a release made public keeps working: names, arguments, defaults, passes and flags.

`public_names.json` holds the promises. Run this file at a release to add that release's own.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer

from anfopt.cli.commands import app
from anfopt.passbase import registry

PROMISES = Path(__file__).with_name("public_names.json")
MODULES = ["anfopt", "anfopt.distributed", "anfopt.errors", "anfopt.ir", "anfopt.ops"]
MODULES += [f"anfopt.{name}" for name in ("compare", "editor", "formats", "passbase", "passes")]
MODULES += [f"anfopt.{name}" for name in ("pattern", "report", "runtime", "signature", "strategy")]
MODULES += ["anfopt.strategy_file", "anfopt.testing"]
UNMARKED = {"anfopt.passbase": ["Pass", "PassContext", "register_pass"]}


def arguments(function):
    """Such as `graph`, `*`, `seed=0` and `**options`. A default that is an object reads `...`."""
    found = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(each.startswith("*") for each in found):
            found.append("*")
        plain = p.default is None or isinstance(p.default, int | float | str)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        found.append(
            {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "") + p.name + default
        )
    return found


def members(name, value):
    if inspect.isfunction(value):
        yield name, arguments(value)
    elif inspect.isclass(value):
        yield name, arguments(value.__init__) if inspect.isfunction(value.__init__) else []
        own = [base for base in value.__mro__ if base.__module__.startswith("anfopt")]
        for key in {key for base in own for key in vars(base) if not key.startswith("_")}:
            member = getattr(value, key)
            yield f"{name}.{key}", arguments(member) if inspect.isroutine(member) else []
    else:
        yield name, []


def surface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", None) or UNMARKED[module.__name__]:
            found.update(members(f"{module.__name__}.{name}", getattr(module, name)))
    for name, kind in registry.items():
        if kind.__module__.startswith("anfopt.passes"):
            found[f"--pass {name}"] = arguments(kind)
    for name, command in typer.main.get_command(app).commands.items():
        listed = [p for p in command.params if p.param_type_name == "argument"]
        found[f"anfopt {name}"] = [p.name + "=..." * (not p.required) for p in listed]
        for option in command.params:
            for flag in () if option in listed else (*option.opts, *option.secondary_opts):
                found[f"anfopt {name} {flag}"] = [] if option.is_flag else ["value"]
    return found


def accepts(now, then):
    """Whether every call that suited the arguments `then` means the same with those of `now`."""

    def positional(names):
        stop = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
        return [name.partition("=")[0] for name in names[:stop]]

    given = {name.partition("=")[0] for name in now}
    kept = all(name in now or name in given or name == "*" for name in then)
    optional = all(name in then or "=" in name or name.startswith("*") for name in now)
    return kept and optional and positional(now)[: len(positional(then))] == positional(then)


def test_what_was_released_still_works():
    promised, found = json.loads(PROMISES.read_text()), surface()
    assert not [name for name in promised if name not in found]
    assert not {
        name: found[name] for name, then in promised.items() if not accepts(found[name], then)
    }


@pytest.mark.parametrize(
    ("now", "works"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 * e=4 c=2", True),
        ("a b=1 c=2", True),
        ("a b=2 * c=2", False),
        ("a b * c=2", False),
        ("a * b=1 c=2", False),
        ("a d=0 b=1 * c=2", False),
        ("x b=1 * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_only_changes_that_break_no_call_are_accepted(now, works):
    assert accepts(now.split(), ["a", "b=1", "*", "c=2"]) == works


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(args)}" for name, args in sorted(surface().items()))
    PROMISES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
