"""The sizes that ONNX Runtime gives a tensor that is smaller than the window which pools it.

It rounds the count of windows towards zero, and so makes one row where the formula says none. A
U-Net then runs on a single pixel, and sizes that are computed from its inputs have to agree.
"""

from __future__ import annotations

from ..ir import FuncGraph, Size
from ..ir.symbolic import symbols_in, value_of
from .conv import Conv
from .pool import PoolBase


def floors_in(root: FuncGraph) -> dict[str, int]:
    """For each quotient in the extent of a layer, its least value that leaves the layer a row."""
    nodes = root.all_cnodes()
    if not any(isinstance(node.callee, PoolBase) for node in nodes):
        return {}
    floors: dict[str, int] = {}
    for node in nodes:
        for size in node.tensor.dims[2:] if isinstance(node.callee, PoolBase | Conv) else ():
            if isinstance(size, Size) and "//" in size:
                offset = value_of(size, dict.fromkeys(symbols_in(size), 0))
                if isinstance(offset, int) and offset < 1:
                    floors[str(size - offset)] = 1 - offset
    return floors
