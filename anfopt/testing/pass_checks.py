"""All that a pass must do, checked on random graphs in one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import attrs
import hypothesis
from hypothesis import strategies as st

from .. import formats
from ..errors import InputError
from ..ir import FuncGraph, FuncGraphManager, to_text, verify
from ..passbase import Pass, PassContext, Precedents
from ..pipeline.plugins import Files
from ..pipeline.running import make_pass, passes_in
from ..report.model import Report
from ..strategy.file import dump_strategy
from . import random_graphs
from .assertions import assert_equivalent

Compare = Callable[[FuncGraph, FuncGraph], object]
Contexts = Callable[[FuncGraph], st.SearchStrategy[PassContext]]


def assert_pass(
    transform: Pass | str,
    graphs: st.SearchStrategy[FuncGraph] | None = None,
    *,
    plugins: Files = None,
    contexts: Contexts | None = None,
    compare: Compare = assert_equivalent,
    settings: hypothesis.settings | None = None,
) -> int:
    """Raise AssertionError, with a shrunk graph, unless the pass is right on all `graphs` and
    changes some. Returns how many it changed.

    It is right if the answer, the weights' values, the graph and the manager's users stay valid,
    if it says truly whether it changed anything, and if a second run changes nothing.
    `transform` is a pass or `NAME[:KEY=VALUE,...]`. By default the graphs hold the patterns of its
    rules. `contexts` draws the context for a graph. `compare` judges the graphs before and after.
    """
    __tracebackhide__ = True
    chosen = make_pass(transform, passes_in(plugins))
    plain = PassContext(evaluate_foreign=formats.evaluate_foreign)
    fired: list[bool] = []
    phases = set((settings or hypothesis.settings()).phases) - {hypothesis.Phase.explain}

    @hypothesis.settings(
        settings,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_own_graphs(chosen, plain) if graphs is None else graphs, st.data())
    def holds(graph: FuncGraph, data: st.DataObject) -> None:
        __tracebackhide__ = True
        context = data.draw(contexts(graph)) if contexts else plain
        result = graph.clone()
        try:
            fired.append(_checked(chosen, graph, result, context, compare))
        except Exception as error:
            raise AssertionError(_failure(chosen, error, graph, result, context)) from error

    try:
        holds()
    except AssertionError as failure:
        raise failure.with_traceback(None) from failure.__cause__  # not through Hypothesis
    if not any(fired):
        raise AssertionError(
            f"pass {chosen.name!r} changed none of {len(fired)} graphs, so nothing was tested: "
            "give it graphs(plant=...) with an example or a pattern that it rewrites"
        )
    return sum(fired)


def _own_graphs(chosen: Pass, context: PassContext) -> st.SearchStrategy[FuncGraph]:
    planted = []
    for rule in chosen.rules(context) if hasattr(chosen, "rules") else ():
        with contextlib.suppress(InputError):  # a rule for ONNX operators, say
            planted.append(random_graphs.graphs(plant=rule, max_layers=3))
    return st.one_of(planted) if planted else random_graphs.graphs()


def _checked(
    chosen: Pass, graph: FuncGraph, result: FuncGraph, context: PassContext, compare: Compare
) -> bool:
    """Runs the pass on `result`, a copy of `graph`, and says whether that changed it."""
    __tracebackhide__ = True
    values = {node: weight.load().clone() for weight, node in graph.weights().items()}
    said, changed = _run(chosen, result, context)
    for weight, node in graph.weights().items():
        if not weight.load().allclose(values[node], 0, 0, equal_nan=True):
            raise AssertionError(f"it wrote to the weight {node.name!r}, which other graphs share")
    compare(graph, result)
    if said != changed:
        raise AssertionError(f"it returned {said}, but changed {'it' if changed else 'nothing'}")
    if any(_run(chosen, result.clone(), context)):
        raise AssertionError("a second run changed the graph again, or said so")
    return changed


def _run(chosen: Pass, graph: FuncGraph, context: PassContext) -> tuple[bool, bool]:
    """What the pass says, and whether it has changed the graph."""
    __tracebackhide__ = True
    before, manager = (to_text(graph), graph.weights().keys()), FuncGraphManager(graph)
    fresh = attrs.evolve(context, report=Report(), plan=[], precedents=Precedents())
    said = chosen.run(manager, fresh)
    verify(graph)
    kept, true = manager.node_users, FuncGraphManager(graph).node_users
    for node in (*true, *kept):
        if kept.get(node) != true.get(node):
            raise AssertionError(f"the users of {node.name!r} are stale: edit through the manager")
    return bool(said), before != (to_text(graph), graph.weights().keys())


def _failure(
    chosen: Pass, error: Exception, graph: FuncGraph, result: FuncGraph, context: PassContext
) -> str:
    cause = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
    parts = [f"pass {chosen.name!r}: {cause}", f"It was given:\n{to_text(graph)}"]
    if context.strategy:
        parts.append(f"With the strategy:\n{dump_strategy(context.strategy)}")
    with contextlib.suppress(Exception):  # it may be too broken to print
        parts.append(f"It left:\n{to_text(result)}")
    return "\n\n".join(part.rstrip() for part in parts)
