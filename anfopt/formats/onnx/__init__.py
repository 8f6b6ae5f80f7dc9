"""`.onnx` files. This package needs the `onnx` extra."""

from ...ops import OnnxOp
from .bounds import largest
from .constants import evaluate
from .kernels import kernel
from .noise import seeded
from .reading import read, refined, runner
from .to_aten import for_torch, without_onnx
from .writing import write

__all__ = [
    "evaluate",
    "for_torch",
    "largest",
    "read",
    "refined",
    "runner",
    "seeded",
    "without_onnx",
    "write",
]

OnnxOp.engine = kernel
