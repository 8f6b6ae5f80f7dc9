"""`.onnx` files. This package needs the `onnx` extra."""

from .reading import read, refined, runner
from .session import evaluate
from .writing import write

__all__ = ["evaluate", "read", "refined", "runner", "write"]
