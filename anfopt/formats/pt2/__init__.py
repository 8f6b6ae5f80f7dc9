"""`.pt2`, the archive of `torch.export`.

anfopt reads and writes the archive's JSON and raw tensors itself. Torch's deserializer is used
only to run a source model, and to remove writes through views.
"""

from .reading import from_torch, read, runner
from .shapes import fix_shapes
from .writing import write

__all__ = ["fix_shapes", "from_torch", "read", "runner", "write"]
