"""What passes know of a run whose inputs and outputs lie in files."""

from __future__ import annotations

import attrs

BANDWIDTH = 0.8e9
"""The bytes per second to or from a scratch file, with the copy that the kernel makes."""


@attrs.frozen
class Files:
    """An input takes memory only for what is loaded of it, and so does a streamed output."""

    held: int = 0
    """The host memory that reading and writing take throughout."""
    disk: int = 0
    """The bytes that may be parked in scratch files at once."""
    chunks: tuple[tuple[int, ...] | None, ...] = ()
    """For each output, the box that its file writes at once."""
