"""Where a sweep may be cut so that no chunk of an output file is shared."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from anfopt.ir import AnfNode

from .sweep import Sweep


def grain(sweep: Sweep, label: str, chunks: Mapping[AnfNode, Sequence[int]]) -> int:
    """Multiples of this many rows of the lead end where the `chunks` of the sweep's results do."""
    steps = [1]
    for node, reduction in sweep.outputs:
        if node in chunks and not reduction:
            rows = chunks[node][sweep.flows[label][node].axis]
            steps.append((Fraction(rows) / sweep.scales(label)[node]).numerator)
    return math.lcm(*steps)
