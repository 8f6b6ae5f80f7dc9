"""Run convolutional models on huge inputs: the same answer, in a fraction of the memory, faster.

The names here load on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AnfoptError",
    "Decision",
    "Excerpt",
    "Pass",
    "PassContext",
    "Report",
    "Result",
    "Strategy",
    "compile",
    "declare_pointwise",
    "declare_region",
    "declare_window",
    "from_torch",
    "load",
    "optimize",
    "plan",
    "register_pass",
    "run",
    "save",
    "save_report",
    "stream",
    "to_module",
]

if TYPE_CHECKING:
    from . import distributed as distributed
    from .api import Result, optimize, plan, to_module
    from .capture import compile
    from .errors import AnfoptError
    from .formats import from_torch, save
    from .jobs.entry import run
    from .live.stream import stream
    from .ops.custom import Excerpt
    from .ops.declaring import declare_pointwise, declare_region, declare_window
    from .passbase import Pass, PassContext, register_pass
    from .pipeline.plugins import load
    from .report.model import Decision, Report
    from .report.writing import save_report
    from .strategy.model import Strategy
else:
    _HOMES = {
        "api": ("Result", "optimize", "plan", "to_module"),
        "capture": ("compile",),
        "errors": ("AnfoptError",),
        "formats": ("from_torch", "save"),
        "jobs.entry": ("run",),
        "live.stream": ("stream",),
        "ops.custom": ("Excerpt",),
        "ops.declaring": ("declare_pointwise", "declare_region", "declare_window"),
        "passbase": ("Pass", "PassContext", "register_pass"),
        "pipeline.plugins": ("load",),
        "report.model": ("Decision", "Report"),
        "report.writing": ("save_report",),
        "strategy.model": ("Strategy",),
    }

    def _imported(home):
        from .support.internals import needing_torch

        with needing_torch():
            return import_module(f".{home}", __name__)

    def __getattr__(name):
        if name == "distributed":
            return _imported(name)
        for home, names in _HOMES.items():
            if name in names:
                return getattr(_imported(home), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
