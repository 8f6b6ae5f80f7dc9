"""The tuned runtime: a FuncGraph as a torch module.

The `compiler` makes programs, which never change, of the kernels that each `device` offers. They
read what `weights` has packed, and a loop among them keeps one call's state in an `execution`.
"""

from .module import TunedModule

__all__ = ["TunedModule"]
