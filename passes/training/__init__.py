"""Planning a training step: the sweeps of `regions`, forward and then backward."""

from .fitting import plan_step
from .model import Model

__all__ = ["Model", "plan_step"]
