"""What a call allocates and frees again, beside its operands and its result."""

from .modelled import scratch_bytes

__all__ = ["scratch_bytes"]
