"""Region rules for ATen operators that stay foreign, but treat each position of some axes alone.

Along such an axis, a piece is the same torch operator on the same rows.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir import AbstractTensor

_TRANSFORMS = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", "fft_hfft", "fft_ihfft", "_fft_")
"""By how their names start."""
_COMPLEX = frozenset(
    """
    angle complex conj _conj imag polar real resolve_conj view_as_complex view_as_real
    """.split()  # noqa: SIM905
)


class Lanes(NamedTuple):
    """The result can be cut along `axes`, together with the operands at `places`."""

    axes: Container[int]
    places: Container[int] = (0,)


def lanes_of(
    name: str, arguments: Mapping[str, Any], operands: Sequence[AbstractTensor]
) -> Lanes | None:
    x = operands[0]
    if name in _COMPLEX and all(each.dims == x.dims for each in operands):
        return Lanes(range(x.rank), range(len(operands)))
    if name.startswith(_TRANSFORMS) and x.rank and arguments.get("dim") not in (None, []):
        named = arguments["dim"]
        whole = {axis % x.rank for axis in ([named] if isinstance(named, int) else named)}
        return Lanes(set(range(x.rank)) - whole)
    # The two steps of a vector quantizer: each position against a codebook, and its code's row.
    if name in ("cdist", "_cdist_forward") and x.rank >= operands[1].rank:
        return Lanes((x.rank - 2,))
    if name == "embedding":
        return Lanes(range(operands[1].rank), (1,))
    return None
