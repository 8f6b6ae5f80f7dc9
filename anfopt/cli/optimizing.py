"""`anfopt optimize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from .. import formats
from ..api import optimize
from ..arguments import default_device
from ..checking import check_saved
from ..errors import BudgetError, MismatchError
from ..ops import Collective
from ..ops.gradients import communicating_nodes
from ..passbase import registry
from ..plugins import source
from ..report import Decision, Report
from ..reporting.writing import REPORT_SUFFIXES, save_report
from .options import Plan
from .paths import require_writable
from .terminal import flops, progress, say, size, table

_LISTED = 6
"""How many decisions of one kind are printed. Refusals and timings are all printed."""

_RUNTIMES = {".onnx": "onnxruntime"}

_FIGURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "nodes": ("nodes", str),
    "flops": ("FLOPs", flops),
    "memory_tuned": ("predicted working memory, tuned runtime", size),
    "memory_plain": ("predicted working memory, the file's own runtime", size),
    "weights": ("weights", size),
}


def optimize_file(
    model: Path,
    output: Path,
    plan: Plan,
    passes: Sequence[str] | None,
    report_path: Path | None,
    *,
    plugins: Sequence[Path] = (),
    verify: bool,
    trust: bool,
) -> None:
    keywords = plan.keywords()
    require_writable(output, (".pt2", ".onnx", ".anf"))
    formats.require_packages(output)
    if report_path:
        require_writable(report_path, REPORT_SUFFIXES)
    with progress() as step:

        def write(report: Report | None) -> str:
            """Write the report if one is wanted, and return a sentence that says so."""
            if not (report_path and report):
                return ""
            step(f"Writing {report_path}")
            report.model = model.name
            save_report(report, report_path)
            return f"Only the report {report_path} was written."

        step(f"Reading {model}")
        graph = formats.load(model, trust=trust)
        step(plan.activity)
        runtime = _RUNTIMES.get(output.suffix.lower(), "torch")
        try:
            result = optimize(graph, passes=passes, plugins=plugins, runtime=runtime, **keywords)
        except BudgetError as error:
            if written := write(error.report):
                error.args = (f"{error}. {written}",)
            raise
        report, device = result.report, default_device(plan.device)

        def check(saved: Path) -> None:
            check_saved(
                result.source,
                model,
                saved,
                report,
                device=device,
                trust=trust,
                progress=step,
                pictures=report_path is not None,
            )

        step(f"Writing {output}")
        if verify and any(
            isinstance(n.callee, Collective) for n in communicating_nodes(result.graph)
        ):
            formats.save(result.graph, output)
            report.notes.append("The result was not compared with the source: it needs ranks.")
        elif verify:
            try:
                formats.save_checked(result.graph, output, check)
            except MismatchError as error:
                written = write(report) or "Nothing was written."
                raise MismatchError(f"{error}.{_suspects(report, plugins)} {written}") from error
        else:
            formats.save(result.graph, output)
            report.notes.append("The result was not compared with the source (--no-verify).")
        write(report)
    print_report(report)
    say(f"Wrote {output} and {report_path}" if report_path else f"Wrote {output}")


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
    before, after = report.before.peaks, report.after.peaks
    if len(devices := sorted({*before, *after})) > 1 or report.budget:
        rows += (
            [f"predicted peak on {d}", size(before.get(d)), size(after.get(d))] for d in devices
        )
    if report.budget:
        rows.append(["budget", "", size(report.budget)])
    if (extra := report.recomputed_flops) is not None and report.before.flops:
        rows.append(["recomputed work", "", f"{extra / report.before.flops:.1%}"])
    table(["", "before", "after"], rows)
    say()
    _print_decisions([d for d in report.decisions if d.outcome != "refused"])
    if not report.decisions:
        say("Nothing was split or folded.")
    print_refusals(report)
    for check in report.checks:
        say(f"Same answer: {check.subject} against {check.reference}, error {check.error:.1e}")
    for note in report.notes:
        say(note, "yellow")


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
