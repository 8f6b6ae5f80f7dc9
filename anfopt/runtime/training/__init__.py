"""Running a planned training step: the usual loops, with autograd on one strip at a time."""

from .step import Step, Tape

__all__ = ["Step", "Tape"]
