"""The most that anfopt takes of anything. `docs/limits.md` lists the same figures."""

from __future__ import annotations

from .abstract import Abstract, AbstractTensor
from .errors import IRError
from .node import AnfNode, FuncGraph, graph_of

MAX_NODES = 500_000
"""In a model or a plan. A graph counts once for each node that calls it, however often it loops."""
MAX_DEPTH = 32
"""How deeply values, tuples and calls of graphs may nest."""
MAX_TUPLE_ITEMS = 100_000
MAX_RANK = 64
MAX_ELEMENTS = 1 << 50

MAX_TEXT = 64 << 20
"""Characters of the text form, and bytes of an `.anf` file."""
MAX_ONNX_BYTES = 2 << 30
MAX_JSON_BYTES = 1 << 30
"""Of one record of a `.pt2`."""
INFLATION_RATIO = 200
INFLATION_GRACE = 128 << 20

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 16
MAX_YAML_VALUES = 250_000
MAX_NUMBER = 10**12
"""In a strategy."""
MAX_PARTS = 65_536
"""Of one convolution or region."""
MAX_PLAN_PARTS = 100_000
"""Of all the convolutions that are split one by one."""
MAX_BUDGET = 1 << 60


def most_inflated(size: int) -> int:
    """The most bytes that `size` compressed ones may stand for."""
    return INFLATION_GRACE + INFLATION_RATIO * size


def require_few_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise IRError(f"it has more than {MAX_NODES:,} nodes, counting each call of a graph")


def require_small_tensor(subject: str, abstract: Abstract) -> None:
    if not isinstance(abstract, AbstractTensor) or not abstract.shape:
        return
    if len(abstract.shape) > MAX_RANK:
        raise IRError(f"{subject} has {len(abstract.shape)} axes, over the limit of {MAX_RANK}")
    longest = max(n if isinstance(n, int) else 0 for n in abstract.shape)
    if longest.bit_length() > 63 or abstract.numel > MAX_ELEMENTS:
        raise IRError(f"{subject} has more than 2^{MAX_ELEMENTS.bit_length() - 1} elements")


def require_within_limits(root: FuncGraph) -> None:
    """Raise IRError if `root` has too many nodes, calls too deeply, or holds too large a tensor."""
    counts: dict[FuncGraph, int] = {}
    depths: dict[FuncGraph, int] = {}
    for graph in root.graphs():
        nodes = graph.cnodes()
        values = dict[AnfNode, None].fromkeys(graph.parameters) | {
            arg: None for node in (*nodes, graph.return_node) for arg in node.args
        }
        for value in values:
            require_small_tensor(repr(value.name), value.abstract)
        called = [g for node in nodes for arg in node.inputs if (g := graph_of(arg))]
        counts[graph] = len(nodes) + sum(counts[g] for g in called)
        require_few_nodes(counts[graph])
        depths[graph] = max((depths[g] + 1 for g in called), default=0)
        if depths[graph] > MAX_DEPTH:
            raise IRError(f"graphs call each other more than {MAX_DEPTH} deep")
