"""Settings for the whole suite. `HYPOTHESIS_PROFILE=long` searches widely, from a fresh seed."""

import importlib.util
import os
import pickle
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("hypothesis"):  # `make gpu` runs with what a machine has
    from hypothesis import HealthCheck, settings

    _COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=40, derandomize=True, **_COMMON)
    settings.register_profile(
        "long", max_examples=1000, derandomize=False, print_blob=True, **_COMMON
    )
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture
def measure_in_process(monkeypatch):
    """Spares the modules given a fresh process, and its import of torch, for each measurement."""
    from anfopt.check.measure import _measure_here

    def patch(*modules):
        for module in modules:
            monkeypatch.setattr(
                module, "measure", lambda j: _measure_here(pickle.loads(pickle.dumps(j)))
            )

    return patch


def pytest_addoption(parser):
    add = parser.getgroup("long run", "the random graphs of test_long_run.py").addoption
    add("--graphs", type=int, default=25, help="how many distinct graphs to check")
    add("--graphs-seed", type=int, default=0, help="the seed that they are drawn from")
    add("--graphs-folder", type=Path, help="holds the failures, and the graphs seen by all runs")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
