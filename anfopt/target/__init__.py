"""What passes may know of where a graph will run."""

from .model import CPU, PLAIN_TORCH, Target

__all__ = ["CPU", "PLAIN_TORCH", "Target"]
