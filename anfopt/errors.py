"""Every error that anfopt raises on purpose. `exit_status` is what the command exits with."""

from .ir.errors import AnfoptError, DeclarationError, IRError, ModelError, RankError, ShapeError
from .report.model import Report

__all__ = [
    "AnfoptError",
    "BudgetError",
    "DeclarationError",
    "DeviceError",
    "IRError",
    "InputError",
    "MismatchError",
    "ModelError",
    "PassError",
    "RankError",
    "ShapeError",
    "StrategyError",
]


class InputError(AnfoptError):
    """An argument, flag or input tensor is not what the job needs."""


class StrategyError(AnfoptError):
    """A strategy is malformed, or asks for what the model does not allow."""


class DeviceError(AnfoptError):
    """A device is misspelt or not present."""


class PassError(AnfoptError):
    """A pass is unknown, was given bad options, failed, or broke the graph."""


class MismatchError(AnfoptError):
    """Two models do not give the same answer."""

    exit_status = 1


class BudgetError(AnfoptError):
    """No plan fits the memory budget. `smallest` bytes would do; `node` sets that figure.

    Where the size of `node` depends on the data and has no bound, `smallest` is 0.
    """

    exit_status = 1
    report: Report | None = None
    """From `anfopt.optimize`: the source's nodes and memory, and this error as its `failure`."""

    def __init__(self, message: str, smallest: int = 0, node: str = "") -> None:
        super().__init__(message)
        self.smallest, self.node = smallest, node
