"""A plugin for pytest that records each test as it goes, so that a crash or a hang names it."""

import os
import re

import pytest

from .running import found

os.environ.setdefault("OMP_NUM_THREADS", "2")  # several files run side by side

_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(?!anfopt|benchmarks)(\w+)")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector):
    """A file that needs a package which this machine lacks is skipped."""
    report = yield
    if report.failed and (package := _ABSENT.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", ("", 0, f"needs {package[1]}")
    if not report.passed:
        _record(report)
    return report


def pytest_runtest_logstart(nodeid: str) -> None:
    found(tests={nodeid: "unfinished"})


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record(report)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


def _record(report: pytest.TestReport | pytest.CollectReport) -> None:
    found(tests={report.nodeid: report.outcome})
    if isinstance(report.longrepr, tuple):
        found(reasons={report.nodeid: report.longrepr[2].removeprefix("Skipped: ")})
    elif report.longrepr:
        found(reasons={report.nodeid: report.longreprtext[-3000:]})
