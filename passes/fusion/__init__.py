"""Kernel fusion, and atomic adds for long sums."""

from .atomic_add_clean import AtomicAddClean
from .checkers import AtomicAddChecker
from .fuse_kernels import FuseKernels

__all__ = ["AtomicAddChecker", "AtomicAddClean", "FuseKernels"]
