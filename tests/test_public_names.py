"""What the docs show keeps working: names, arguments, defaults, passes and flags.

`public_names.json` holds the promises. Run this file at a release to record that release's own.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import typer

from anfopt.cli.commands import app
from anfopt.passbase import registry

PROMISES = Path(__file__).with_name("public_names.json")
ROOT = PROMISES.parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
CODE = " ".join(
    code for page in PAGES for code in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
)
WORDS = set(re.findall(r"\w+", CODE))
MODULES = ["anfopt", "anfopt.demo", "anfopt.distributed", "anfopt.editor", "anfopt.errors"]
MODULES += [f"anfopt.{name}" for name in ("ir", "ops", "passbase", "passes", "pattern", "testing")]
UNMARKED = {
    "anfopt.demo": ["demo_model"],
    "anfopt.passbase": ["Pass", "PassContext", "register_pass"],
}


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


def is_documented(name):
    """A member counts once, on the first class that has it and that the docs name."""
    module = max((m for m in MODULES if name.startswith(f"{m}.")), key=len, default=None)
    if module is None:  # a pass, a command or a flag
        return True
    words = name.removeprefix(f"{module}.").split(".")
    if len(words) == 2 and module != "anfopt.errors":
        bases = getattr(importlib.import_module(module), words[0]).__mro__[1:]
        if any(base.__name__ in WORDS and hasattr(base, words[1]) for base in bases):
            return False
    return WORDS.issuperset(words) or (module == "anfopt.errors" and WORDS.issuperset(words[1:]))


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


def test_only_what_the_docs_show_is_promised():
    assert not [name for name in json.loads(PROMISES.read_text()) if not is_documented(name)]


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
    shown = sorted((name, args) for name, args in surface().items() if is_documented(name))
    lines = (f"{json.dumps(name)}: {json.dumps(args)}" for name, args in shown)
    PROMISES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
