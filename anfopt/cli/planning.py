"""`anfopt plan`."""

from __future__ import annotations

import json
from pathlib import Path

from .. import formats
from ..api import optimize
from ..ir import AbstractTensor
from ..pipeline.arguments import default_device, with_shapes
from ..pipeline.result import Result
from ..pipeline.sizes import require_bounded
from ..strategy.file import dump_strategy
from ..support.files import replacing
from ..support.sizes import format_size
from .optimizing import print_report
from .options import Plan
from .paths import require_writable
from .terminal import progress, say


def plan_file(model: Path, output: Path, plan: Plan, *, trust: bool) -> None:
    keywords = plan.keywords()
    require_writable(output, (".yaml", ".yml"))
    with progress() as step:
        step(f"Reading {model}")
        graph = formats.load(model, trust=trust)
        step(plan.activity)
        result = optimize(graph, runtime=plan.runtime, **keywords)
        require_bounded(result.source, result.max_shape, f"a plan for {model}")
    header = _header(model, result, plan)
    with replacing(output) as temporary:
        temporary.write_text(header + dump_strategy(result.strategy), encoding="utf-8")
    print_report(result.report)
    say(f"Wrote {output}")


def _header(model: Path, result: Result, plan: Plan) -> str:
    """Names are quoted and escaped, so that none can end its comment."""
    report, device = result.report, default_device(plan.device)
    assert report.after is not None
    memory = report.after.memory_tuned if report.runtime == "torch" else report.after.memory_plain
    budget = f"a budget of {format_size(report.budget)}" if report.budget else "no budget"
    sizes = "--max-shape" if result.max_shape else "--shape"
    flags = "--runtime, --device" if plan.runtime else "--device"
    lines = [
        f"The {'tuned ' * plan.tune}plan for {json.dumps(model.name)} on {device}, with {budget}.",
        *(
            f"Input {json.dumps(p.name)}: {'x'.join(map(str, p.abstract.sizes)) or 'scalar'}"
            for p in with_shapes(result.source, result.max_shape).parameters
            if isinstance(p.abstract, AbstractTensor)
        ),
        f"Predicted working memory: {format_size(memory)}, on {report.runtime}.",
        f"Apply it with --strategy, and the same {flags} and {sizes}.",
    ]
    return "".join(f"# {line}\n" for line in lines)
