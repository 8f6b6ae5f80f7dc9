"""`anfopt optimize`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .. import formats
from ..api import optimize
from ..check.running import NotComparedError
from ..check.saved import check_saved
from ..errors import BudgetError, InputError, MismatchError
from ..ir import FuncGraph
from ..jobs.settings import Settings
from ..ops import Collective, OnnxOp
from ..ops.gradients import communicating_nodes
from ..passbase import registry
from ..passes.regions.warp_rules import warped  # type: ignore[import-not-found]
from ..pipeline.arguments import default_device, with_shapes
from ..pipeline.plugins import source
from ..report.model import Check, Decision, Report
from ..report.writing import REPORT_SUFFIXES, save_report
from ..signature.model import shape_flags
from ..support.sizes import format_flops, format_size
from ..target.model import TITLES
from .inputs import given_sample
from .living import LiveStep
from .options import Plan
from .paths import require_writable, restored_on_failure
from .terminal import progress, say, table

_LISTED = 6
"""How many decisions of one kind are printed. Refusals and timings are all printed."""

_ADVICE = "--input checks on your own data, and --no-verify writes the result unchecked."

SUFFIXES = {"onnxruntime": ".onnx", "plain": ".pt2"}
"""The one format that each runs. The tuned runtime runs them all."""

_FIGURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "nodes": ("nodes", str),
    "flops": ("FLOPs", format_flops),
    "launches": ("kernel launches", str),
    "memory_tuned": ("predicted working memory, tuned runtime", format_size),
    "memory_plain": ("predicted working memory, the file's own runtime", format_size),
    "weights": ("weights", format_size),
}


def optimize_file(
    model: Path,
    output: Path,
    plan: Plan,
    passes: Sequence[str] | None,
    report_path: Path | None,
    *,
    plugins: Sequence[Path] = (),
    inputs: Sequence[str] = (),
    settings: Settings,
    live: Mapping[str, str] | None = None,
    verify: bool,
    trust: bool,
) -> None:
    keywords = plan.keywords()
    require_writable(output, (".pt2", ".onnx", ".anf"))
    runtime = _runtime_for(output, plan.runtime)
    formats.require_packages(output)
    if report_path:
        require_writable(report_path, REPORT_SUFFIXES)
        if os.path.realpath(report_path) in map(os.path.realpath, (model, output)):
            raise InputError(f"cannot write {report_path}: it leads to the model's own file")
    with progress() as step, contextlib.ExitStack() as stack:

        def write(report: Report | None) -> str:
            """Write the report if one is wanted, and return a sentence that says so."""
            if not (report_path and report):
                return ""
            step(f"Writing {report_path}")
            report.model = model.name
            save_report(report, report_path)
            return f"Only the report {report_path} was written."

        step(f"Reading {model}")
        graph, shape = formats.load(model, trust=trust), keywords.pop("shape")
        stream = LiveStep(graph, live, shape) if live else None
        graph = graph if stream else with_shapes(graph, shape)
        given = stack.enter_context(given_sample(graph, inputs, settings))
        graph = stream.graph if stream else graph
        graph = _convertible(graph) if output.suffix == ".pt2" else graph
        step(plan.activity)
        try:
            result = optimize(graph, passes=passes, plugins=plugins, runtime=runtime, **keywords)
        except BudgetError as error:
            if written := write(error.report):
                error.args = (f"{error}. {written}",)
            raise
        report, device = result.report, default_device(plan.device)

        report.notes += stream.notes if stream else []
        if not verify:
            report.notes.append("The result was not compared with the source (--no-verify).")

        def finish(saved: Path) -> None:
            """All that can still fail, before the saved model takes its name."""
            if verify and stream:
                stream.check(model, saved, report, given, trust, step)
            elif verify:
                _require_one_process(result.graph)
                check_saved(
                    result.source,
                    model,
                    saved,
                    report,
                    given=given,
                    max_shape=result.max_shape,
                    device=device,
                    trust=trust,
                    progress=step,
                    pictures=report_path is not None,
                )
            if report_path:
                stack.enter_context(restored_on_failure(report_path))
                write(report)

        step(f"Writing {output}")
        try:
            formats.save_checked(result.graph, output, finish)
        except MismatchError as error:
            written = write(report) or "Nothing was written."
            advice = f" {_ADVICE}" if any(map(_is_undecided, report.checks)) else ""
            raise MismatchError(
                f"{error}.{_suspects(report, plugins)} {written}{advice}"
            ) from error
        except NotComparedError as error:
            reason = str(error).strip().rstrip(".")
            raise NotComparedError(
                f"the result could not be compared with the source: {reason}. "
                f"Nothing was written. {_ADVICE}"
            ) from error
    print_report(report)
    say(f"Wrote {output} and {report_path}" if report_path else f"Wrote {output}")


def _convertible(graph: FuncGraph) -> FuncGraph:
    """With primitives for the ONNX operators that torch lacks only because their amounts follow
    from dynamic sizes. That comes before the planning, so that the budget is proved for them."""
    if not (formats.has_onnx_operators(graph) and shape_flags(graph)):
        return graph
    left = {n.name for n in formats.for_torch(graph).cnodes() if isinstance(n.callee, OnnxOp)}
    return warped(graph, lambda node: node.name in left)[0] if left else graph


def _runtime_for(output: Path, asked: str | None) -> str:
    suffix = output.suffix.lower()
    runtime = asked or ("onnxruntime" if suffix == ".onnx" else "torch")
    if SUFFIXES.get(runtime, suffix) != suffix:
        raise InputError(
            f"--runtime {runtime}: {TITLES[runtime]} cannot run {output}; "
            f"write a {SUFFIXES[runtime]} file"
        )
    return runtime


def _require_one_process(graph: FuncGraph) -> None:
    if any(isinstance(node.callee, Collective) for node in communicating_nodes(graph)):
        raise NotComparedError("it needs ranks to run")


def _is_undecided(check: Check) -> bool:
    return any(output.rule == "undecided" for output in check.outputs)


def _suspects(report: Report, plugins: Sequence[Path]) -> str:
    """A sentence that names the plugins whose passes ran, if any did."""
    installed = (source(registry[name]) for name in report.passes if name in registry)
    names = dict.fromkeys([*map(str, plugins), *filter(None, installed)])
    return f" Plugins that ran: {', '.join(names)}." if names else ""


def print_report(report: Report) -> None:
    rows = []
    for field, (label, show) in _FIGURES.items():
        values = (getattr(summary, field) for summary in (report.before, report.after))
        rows.append([label, *("-" if value is None else show(value) for value in values)])
    assert report.before is not None and report.after is not None
    tuned = report.runtime == "torch"
    before, after = report.before.peaks, report.after.peaks
    if len(devices := sorted({*before, *after})) > 1 or (report.budget and tuned):
        rows += (
            [f"predicted peak on {d}", format_size(before.get(d)), format_size(after.get(d))]
            for d in devices
        )
    if report.budget:
        rows.append(["budget", "", format_size(report.budget)])
    if (extra := report.recomputed_flops) is not None and report.before.flops:
        rows.append(["recomputed work", "", f"{extra / report.before.flops:.1%}"])
    table(["", "before", "after"], rows)
    _print_peaks(report, f"{'on' if tuned else 'under'} {TITLES[report.runtime]}")
    say()
    _print_decisions([d for d in report.decisions if d.outcome != "refused"])
    if not report.decisions:
        say("Nothing was split or folded.")
    print_refusals(report)
    for subject in dict.fromkeys(check.subject for check in report.checks):
        first, *others = (check for check in report.checks if check.subject == subject)
        print_check(first)
        for check in others:
            say(f"  also on {check.input}, error {check.error:.1e}")
    for note in report.notes:
        say(note, "yellow")


def _print_peaks(report: Report, runtime: str) -> None:
    for who, summary in (("source", report.before), ("result", report.after)):
        if peak := report.peak_of(summary):
            region = "" if peak.region is None else f" in region {peak.region + 1}"
            place = f"{peak.layer or peak.node}{region}"
            say(f"The {who} peaks at {format_size(peak.memory)} {runtime}, at {place}")


def print_check(check: Check) -> None:
    """A check that passed, with each rule once and the outputs that it decided."""
    say(f"Same answer: {check.subject} against {check.reference}, error {check.error:.1e}")
    verdicts: dict[str, list[str]] = {}
    for output in check.outputs:
        verdicts.setdefault(output.verdict, []).append(output.name)
    for verdict, names in verdicts.items():
        say(f"  {', '.join(names)}, on {check.input}: {verdict}")


def _print_decisions(decisions: Sequence[Decision]) -> None:
    groups: dict[tuple[str, str], list[Decision]] = {}
    for decision in decisions:
        groups.setdefault((decision.pass_name, decision.outcome), []).append(decision)
    for (name, outcome), group in groups.items():
        say(f"{name}: {outcome} ({len(group)})", "bold")
        shown = group if len(group) <= _LISTED or name == "tune" else group[: _LISTED - 1]
        for decision in shown:
            say(f"  {decision.node}: {decision.detail}")
        if len(shown) < len(group):
            say(f"  and {len(group) - len(shown)} more; --report lists them all")


def print_refusals(report: Report, write: Callable[[str], None] = say) -> None:
    """Each reason once, with every node that it applies to."""
    groups: dict[str, dict[str, list[str]]] = {}
    for refusal in report.refusals:
        groups.setdefault(refusal.pass_name, {}).setdefault(refusal.detail, []).append(refusal.node)
    for name, reasons in groups.items():
        write(f"{name}: refused ({sum(map(len, reasons.values()))})")
        for reason, nodes in reasons.items():
            write(f"  {', '.join(nodes)}: {reason}")
