"""Writing a report: as JSON, or as one page that holds that JSON and needs no other file."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import itertools
import math
import os
from pathlib import Path
from typing import Any

import attrs
import jinja2
from torch.utils import _pytree as pytree

from ..errors import InputError
from ..support.files import replacing
from ..support.sizes import budget_for, format_flops, format_size, parse_size
from .differences import checked, failure_of
from .model import Node, Report, as_data

REPORT_SUFFIXES = (".json", ".html")

_SCRIPTS = ("common.js", "memory.js", "errors.js", "rows.js", "graph.js")


def save_report(
    report: Report, path: str | os.PathLike[str], *, got: Any = None, want: Any = None
) -> None:
    """Write `report` as a page or as JSON, by the suffix of `path`.

    `got` and `want` are what the optimized model and its source return for one input. With them,
    the file also has their comparison; `report` is not changed, and a mismatch raises nothing.
    """
    if not isinstance(report, Report):
        raise InputError(f"expected a report (a result's .report), not a {type(report).__name__}")
    suffix = Path(path).suffix.lower()
    if suffix not in REPORT_SUFFIXES:
        raise InputError(
            f"cannot write {path}: the name must end in {' or '.join(REPORT_SUFFIXES)}"
        )
    if (got is None) != (want is None):
        raise InputError("give both got and want, or neither")
    if want is not None:
        report = _with_check(report, pytree.tree_leaves(got), pytree.tree_leaves(want))
    text = _page(report) if suffix == ".html" else report.to_json()
    with replacing(path) as temporary:  # a name may hold a lone surrogate
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def _with_check(report: Report, got: list[Any], want: list[Any]) -> Report:
    names = [output.name for output in report.outputs] if len(want) == len(report.outputs) else None
    check = checked(got, want, names, "the result", "the source", pictures=True)
    failure = report.failure or failure_of(check)
    return attrs.evolve(report, checks=[*report.checks, check], failure=failure)


def _page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(error=_error, flops=format_flops, size=format_size)
    script = "".join(map(_asset, _SCRIPTS))
    return environment.from_string(_asset("page.html")).render(
        report=report,
        data=as_data(report),
        figures=_figures(report),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def _figures(report: Report) -> dict[str, Any]:
    """The text of each figure that the scripts show, so that they round nothing themselves."""
    smallest = report.failure and report.failure.smallest and budget_for(report.failure.smallest)
    sizes = {report.budget or 0, *(node.bytes for node in report.nodes)}
    for summary in filter(None, (report.before, report.after)):
        for step in summary.timeline_tuned + summary.timeline_plain:
            sizes |= {step.memory, step.held}
    outputs = [output for check in report.checks for output in check.outputs]
    errors = {error for output in outputs for error in (output.error, output.tolerance)}
    return {
        "sizes": {size: format_size(size) for size in sizes},
        "errors": [[None if error == math.inf else error, _error(error)] for error in errors],
        "work": _work(report.nodes),
        "smallest": smallest and {"text": smallest, "size": parse_size(smallest)},
    }


def _work(nodes: list[Node]) -> dict[str, str]:
    """The FLOPs of each row of the graph, by "first-last": a node, or neighbours in one module."""
    paths = [(*node.module, place) for place, node in enumerate(nodes)]
    work = {}
    for depth in range(1, max(map(len, paths), default=0) + 1):
        scopes = [path[:depth] for path in paths]
        for _, run in itertools.groupby(range(len(nodes)), scopes.__getitem__):
            places = list(run)
            if count := sum(nodes[place].flops for place in places):
                work[f"{places[0]}-{places[-1]}"] = format_flops(count, "FLOP")
    return work


def _error(error: float) -> str:
    return "infinite" if error == math.inf else f"{error:.1e}" if error else "0"
