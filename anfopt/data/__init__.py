"""Pictures, volumes, audio and arrays, read and written by windows. It knows nothing of graphs."""

from .arrays import dtype_of
from .base import Array, Box, Scale, Sink, Source
from .formats import FORMATS, Format, format_of
from .meta import Grid, Meta, Step
from .opening import create_sink, join_sink, open_source

__all__ = [
    "FORMATS",
    "Array",
    "Box",
    "Format",
    "Grid",
    "Meta",
    "Scale",
    "Sink",
    "Source",
    "Step",
    "create_sink",
    "dtype_of",
    "format_of",
    "join_sink",
    "open_source",
]
