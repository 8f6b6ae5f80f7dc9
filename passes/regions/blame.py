"""Which node to name when no plan fits."""

from __future__ import annotations

from anfopt.analysis.memory import Peak
from anfopt.ir import CNode
from anfopt.ops import Loop, Op

from .job import Job

_SHARE = 1 / 2
"""An operator that runs whole is to blame if it holds this much of the smallest budget."""


def whole_culprit(job: Job, smallest: Peak) -> tuple[CNode, str] | None:
    """The node that cannot be cut and so sets the peak, and why it cannot.

    The peak often falls on a neighbour: the loop that fills its operand, or that reads its result.
    """

    def held(node: CNode) -> int:
        tensors = (node, *(arg for arg in node.args if isinstance(arg, CNode)))
        return sum(job.context.target.stored(x.abstract.nbytes) for x in tensors)

    gathered = job.partition.gathers
    uncut = [
        node
        for node in job.regions
        if isinstance(node.callee, Op) and not isinstance(node.callee, Loop)
        if node not in job.home and node not in gathered
    ]
    at_the_peak = [node for node in uncut if node.name == smallest.node.name]
    node = max(at_the_peak or uncut, key=held, default=None)
    if node is None or not (at_the_peak or held(node) >= _SHARE * smallest.size):
        return None
    if unread := job.source.attrs.get("onnx", {}).get("unread"):
        return node, f"none of the model's operators can be cut, since {unread}"
    return node, job.reason(node)
