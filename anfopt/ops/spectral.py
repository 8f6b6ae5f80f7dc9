"""Which axes Fourier transforms, and the operators on complex numbers around them, read whole.

They have no primitives. But along any other axis, a piece of one is the same torch operator.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

_TRANSFORMS = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", "fft_hfft", "fft_ihfft", "_fft_")
"""By how their names start."""
_ELEMENTWISE = ("angle", "complex", "conj", "_conj", "imag", "polar", "real", "resolve_conj")
_PAIRS = ("view_as_complex", "view_as_real")


def whole_axes(name: str, arguments: Mapping[str, Any], rank: int) -> Container[int] | None:
    """For the ATen operator `name` on a first operand of this rank; None for any other."""
    if name in _ELEMENTWISE:
        return ()
    if name in _PAIRS:
        return (rank,)  # that of the two parts, where it is the result that has them
    named = arguments.get("dim") if name.startswith(_TRANSFORMS) else None
    axes = [named] if isinstance(named, int) else named
    return {axis % rank for axis in axes} if axes and rank else None
