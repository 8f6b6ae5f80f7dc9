"""The tuned runtime: a FuncGraph as a torch module."""

from .module import TunedModule, build_module

__all__ = ["TunedModule", "build_module"]
