"""`.onnx` files. This package needs the `onnx` extra."""

from .bounds import largest
from .reading import read, refined, runner
from .session import evaluate
from .to_aten import for_torch
from .writing import write

__all__ = ["evaluate", "for_torch", "largest", "read", "refined", "runner", "write"]
