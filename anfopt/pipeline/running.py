"""Finding passes by name, setting their options, and running them in order."""

from __future__ import annotations

import importlib
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from ..errors import AnfoptError, IRError, PassError, StrategyError
from ..ir import FuncGraph, FuncGraphManager, verify
from ..ops.gradients import is_trained
from ..passbase import Pass, PassContext, registry
from ..strategy.model import Strategy
from ..support.collector import uncollected
from ..support.progress import doing
from ..support.suggest import did_you_mean
from . import plugins

PLANNER = "split_regions"
DEFAULT_PASSES = ("cleanup", "parallel", "eliminate_concat_split", PLANNER)

_APPLIED_BY = {"regions": PLANNER, "nodes": "parallel", "ops": "parallel"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def available_passes(wanted: str | None = None) -> Mapping[str, type[Pass]]:
    """The built-in passes, the user's, and those of installed plugins unless `wanted` is known."""
    importlib.import_module(plugins.BUILT_IN)
    if wanted not in registry:
        plugins.load_installed(wanted)
    return registry


def passes_in(files: plugins.Files) -> dict[str, type[Pass]]:
    """The passes of these plugin files."""
    found: dict[str, type[Pass]] = {}
    for plugin in plugins.run_files(files):
        for name, cls in plugin.passes.items():
            if found.setdefault(name, cls) is not cls:
                other = plugins.title(found[name])
                raise PassError(f"plugin {plugin.path}: there is already a {other}")
    return found


def make_pipeline(specs: Iterable[str | Pass], files: plugins.Files = None) -> list[Pass]:
    """The passes that `specs` describe. A plugin file that has only passes must supply one."""
    extra = passes_in(files)
    pipeline = [make_pass(spec, extra) for spec in specs]
    for path, _, passes, has_operators in plugins.run_files(files):
        is_used = any(type(each) in passes.values() for each in pipeline)
        if passes and not (is_used or has_operators):
            raise PassError(f"no pass of plugin {path} would run: add --pass {next(iter(passes))}")
    return pipeline


def options_of(cls: type[Pass]) -> dict[str, attrs.Attribute[Any]]:
    """The options of a pass: its attrs fields, with their types resolved."""
    title = plugins.title(cls)
    if not attrs.has(cls):
        return {}
    try:
        fields = attrs.fields(attrs.resolve_types(cls))
    except NameError as error:
        raise PassError(f"{title}: the type of an option: {error}") from error
    return {field.alias: field for field in fields if field.init}


def make_pass(spec: str | Pass, extra: Mapping[str, type[Pass]] | None = None) -> Pass:
    """The pass that `NAME[:KEY=VALUE,...]` describes."""
    if isinstance(spec, Pass):
        return spec
    if not isinstance(spec, str):
        raise PassError(f"expected a pass or its name, not {spec!r}")
    name, _, listed = (part.strip() for part in spec.partition(":"))
    passes = extra if extra and name in extra else {**available_passes(name), **(extra or {})}
    if name not in passes:
        raise PassError(f"there is no pass {name!r}{_hint(name, passes)}")
    fields, title = options_of(passes[name]), plugins.title(passes[name])
    options: dict[str, Any] = {}
    for item in listed.split(",") if listed else ():
        key, equals, text = (part.strip() for part in item.partition("="))
        if key not in fields:
            raise PassError(f"{title} has no option {key!r}{_hint(key, fields)}")
        if key in options:
            raise PassError(f"{title}: option {key!r} is given twice")
        if not equals:
            raise PassError(f"{title}: write {key}=VALUE")
        try:
            options[key] = _converted(text, fields[key].type or str)
        except ValueError as error:
            raise PassError(f"{title}: option {key!r} {error}") from error
    try:
        return passes[name](**options)
    except Exception as error:
        raise PassError(f"{title}: {error.args[0] if error.args else error!r}") from error


def _hint(word: str, known: Iterable[str]) -> str:
    return did_you_mean(word, known) or f"; the choices are: {', '.join(known) or 'none'}"


def _converted(text: str, kind: Any) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if types.NoneType in members and text.lower() == "none":
            return None
        return _converted(text, next(m for m in members if m is not types.NoneType))
    if origin is typing.Literal or kind is bool:
        choices = _BOOLEANS if kind is bool else {str(m).lower(): m for m in members}
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
        return choices[text.lower()]
    if kind not in (int, float, str, Path):
        raise ValueError("can only be set from Python")
    try:
        return kind(text)
    except ValueError:
        raise ValueError(f"must be of type {kind.__name__}, not {text!r}") from None


def require_applied(strategy: Strategy, passes: Sequence[Pass]) -> None:
    """Refuse a strategy with entries that none of `passes` reads. A user's pass may read any."""
    if any(not type(p).__module__.startswith(f"{plugins.BUILT_IN}.") for p in passes):
        return
    for section, name in _APPLIED_BY.items():
        if getattr(strategy, section) and name not in (p.name for p in passes):
            raise StrategyError(
                f"the passes named would ignore the strategy's {section!r}: add the pass {name!r}"
            )


@doing("Running the passes")
@uncollected()
def run_passes(graph: FuncGraph, passes: Iterable[Pass], context: PassContext) -> FuncGraph:
    """A copy of `graph` after `passes`. The verifier runs before the first and after each."""
    verify(graph)
    manager = FuncGraphManager(graph.clone())
    for current in passes:
        cls = type(current)
        if current.reads_weights and is_trained(manager.root):
            current.note(context, graph.name, "refused", "the graph's weights are trained")
            continue
        try:
            with doing(f"Running the pass {current.name}"):
                current.run(manager, context)
        except (Exception, SystemExit) as error:
            is_meant = isinstance(error, AnfoptError) and not isinstance(error, IRError)
            if is_meant and not plugins.source(cls):
                raise
            cause = plugins.explained(error, cls.__module__ if plugins.source(cls) else "")
            raise PassError(f"{plugins.title(cls)} failed: {cause}") from error
        try:
            verify(manager.root)
        except Exception as error:
            raise PassError(f"{plugins.title(cls)} broke the graph: {error}") from error
        context.report.passes.append(current.name)
    return manager.root
