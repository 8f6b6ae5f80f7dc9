"""`anfopt run`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import formats
from ..api import optimize
from ..errors import InputError
from ..ir import FuncGraph
from ..jobs.entry import run_with
from ..jobs.events import on_stderr
from ..jobs.planning import Planner
from ..jobs.runner import Runner, Written, input_choices
from ..jobs.safety import is_folder
from ..jobs.settings import Settings
from ..jobs.targets import distinct
from ..pipeline.arguments import default_device, with_shapes
from ..pipeline.orders import has_orders
from ..pipeline.sized import BudgetWarning
from ..report.model import Report
from ..signature.model import Signature
from ..support.progress import doing
from ..target.machine import require_present
from .inputs import by_name
from .optimizing import print_refusals
from .options import Plan
from .terminal import complain, say


def run_file(
    model: Path,
    files: Sequence[str],
    outputs: Sequence[str],
    plan: Plan,
    settings: Settings,
    *,
    trust: bool,
) -> None:
    keywords, device = plan.keywords(), default_device(plan.device)
    require_present(device)
    with on_stderr() as listener, warnings.catch_warnings():
        warnings.simplefilter("always", BudgetWarning)
        warnings.showwarning = lambda message, *_: listener.note(f"warning: {message}")
        with doing(f"Reading {model}"):
            graph = with_shapes(formats.load(model, trust=trust), keywords.pop("shape"))
        sources, sinks = named_files(graph, files, outputs)
        if plan.max_shape:
            graph, plan = _bounded(graph, plan, keywords), Plan()
        planner = Planner(graph, device, plan.max_memory, plan.strategy, plan.tune)
        ran = run_with(Runner(graph, settings, planner), sources, sinks, [model], listener)
    print_refusals(Report(decisions=planner.refusals), complain)
    if any(map(is_folder, sources.values())):
        say(f"Wrote {len(ran.outputs)} files to {' and '.join(sinks.values())}")
        return
    print_arrays({each.name: each for each in ran.outputs})
    say(f"Wrote {' and '.join(sinks.values())}")


def named_files(
    graph: FuncGraph, files: Sequence[str], outputs: Sequence[str]
) -> tuple[dict[str, str], dict[str, str]]:
    names = distinct(Signature.of(graph).output_names)
    sources = by_name("--input", files, input_choices(graph)[0])
    return sources, by_name("-o", outputs, names, is_new=True)


def _bounded(graph: FuncGraph, plan: Plan, keywords: Mapping[str, Any]) -> FuncGraph:
    """The graph with its budget and its strategy recorded, up to --max-shape."""
    if has_orders(graph) and not (plan.strategy or plan.max_memory or plan.tune):
        raise InputError(
            "the model records its own maximum shape: pass --max-memory with a new one"
        )
    return optimize(graph, mapped_outputs=True, runtime="torch", **keywords).graph


def print_arrays(arrays: Mapping[str, Written]) -> None:
    for name, array in arrays.items():
        say(f"{name}: {array.dtype} {'x'.join(map(str, array.shape)) or 'scalar'}")
