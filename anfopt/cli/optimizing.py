"""`anfopt optimize`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import formats
from ..api import default_device, optimize
from ..checking import check_saved
from ..errors import MismatchError
from ..files import replacing
from ..ir import FuncGraph
from ..report import Decision, Report
from .options import Plan
from .paths import require_writable
from .terminal import flops, progress, say, size, table

_LISTED = 6
"""How many decisions of one kind are printed. Refusals are all printed."""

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
    verify: bool,
    trust: bool,
) -> None:
    keywords = plan.keywords()
    require_writable(output, (".pt2", ".onnx", ".anf"))
    if report_path:
        require_writable(report_path, (".json",))
    with progress() as step:
        step(f"Reading {model}")
        graph = formats.load(model, trust=trust)
        step("Planning")
        runtime = _RUNTIMES.get(output.suffix.lower(), "torch")
        result = optimize(graph, passes=passes, runtime=runtime, **keywords)
        report, device = result.report, default_device(plan.device)

        def check(saved: Path) -> None:
            check_saved(
                result.source, model, saved, report, device=device, trust=trust, progress=step
            )

        step(f"Writing {output}")
        if verify:
            _save_checked(result.graph, output, check)
        else:
            formats.save(result.graph, output)
            report.notes.append("The result was not compared with the source (--no-verify).")
    if report_path:
        with replacing(report_path) as temporary:
            temporary.write_text(report.to_json(), encoding="utf-8")
    print_report(report)
    say(f"Wrote {output}")


def _save_checked(graph: FuncGraph, output: Path, check: Callable[[Path], None]) -> None:
    try:
        if output.suffix.lower() == ".anf":  # two files, which only the writer can swap safely
            with tempfile.TemporaryDirectory(prefix=".anfopt-", dir=output.parent) as folder:
                formats.save(graph, Path(folder, output.name))
                check(Path(folder, output.name))
            formats.save(graph, output)
        else:
            with replacing(output) as temporary:
                formats.save(graph, temporary)
                check(temporary)
    except MismatchError as error:
        raise MismatchError(f"{error}. Nothing was written.") from error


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
        shown = group if len(group) <= _LISTED else group[: _LISTED - 1]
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
