import warnings
import weakref

import pytest
import torch

import anfopt
from anfopt.capture import plans
from anfopt.pipeline.reporting import reported


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """A graph that is left to plain torch would pass every comparison, so that is an error."""
    torch.compiler.reset()
    monkeypatch.setattr(plans, "_plans", weakref.WeakValueDictionary())
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "anfopt leaves")
        yield


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def planned(monkeypatch):
    """The result of each plan that is made."""
    results, plan = [], plans.plan

    def recorded(source, *args):
        graph, context = made = plan(source, *args)
        results.append(reported(source, graph, source, graph, context))
        return made

    monkeypatch.setattr(plans, "plan", recorded)
    return results


@pytest.fixture(params=["compile", "backend"])
def compiled(request):
    """Each way in."""
    if request.param == "compile":
        return anfopt.compile
    return lambda module, **options: torch.compile(module, backend="anfopt", options=options)
