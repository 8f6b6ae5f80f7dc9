"""The scratch of the torch and ONNX operators that anfopt does not model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Shares,
    ValueNode,
    weight_of,
)
from ...ir.symbolic import value_of
from ...ops import Foreign, OnnxOp
from ...ops.conv import convolution_scratch
from ...ops.onnx_local import OnnxLanes, OnnxWindow
from ...ops.statistics import widened
from .dry_run import Stored, dry_run_peak
from .kernel import KernelCall, scores_scratch

_RECURRENT = ("lstm", "gru", "rnn_")
"""One kernel on the CPU, but thousands in a dry run."""
_FUSED_LAYERS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


def opaque_scratch(node: CNode, op: Foreign | OnnxOp) -> int:
    """Beside what its subgraphs take, if it has any; 0 where a shape is not fixed."""
    call = KernelCall(
        op.base_name if isinstance(op, Foreign) else op.op_type,
        _tensors(arg.abstract for arg in node.args if not weight_of(arg)),
        _tensors(arg.abstract for arg in node.args if weight_of(arg)),
        _tensors([node.abstract]),
    )
    if not call.results or not all(t.is_static for t in (*call.operands, *call.results)):
        return 0
    return _of_torch(node, op, call) if isinstance(op, Foreign) else _of_onnx(node, op, call)


def _of_torch(node: CNode, op: Foreign, call: KernelCall) -> int:
    if op.schema is None:
        return call.scratch() + (scores_scratch(call.operands) if "attention" in op.name else 0)
    if op.domain == "quantized_decomposed":  # a few pointwise steps
        return 2 * call.scratch()
    if op.domain != "aten" or call.name.startswith(_RECURRENT):
        return call.workspace()
    if call.name in _FUSED_LAYERS:
        names = (argument.name for argument in op.schema.arguments)
        heads = next(n for name, n in zip(names, op.args, strict=False) if "num_head" in name)
        return call.workspace() + scores_scratch(call.operands, heads)
    if any(r.alias_info and not r.alias_info.is_write for r in op.schema.returns):
        # A view, or else one copy. Either is counted as its result.
        return 0 if op.operand_layout == "any" else sum(t.nbytes for t in call.operands)
    if call.name == "scaled_dot_product_attention" and _is_one_kernel(op, call):
        return call.scratch()
    if not call.operands:  # with no operand to follow, a dry run could make a real tensor
        return 2 * call.scratch()
    return _by_dry_run(node, op, call)


def _is_one_kernel(op: Foreign, call: KernelCall) -> bool:
    """Whether attention never holds all its scores, as it would in a dry run."""
    dropout = dict(op.kwargs).get("dropout_p", op.args[4] if len(op.args) > 4 else 0)
    outlines = {(t.rank, t.sizes[0], t.sizes[-1]) for t in call.operands[:3]}
    grouped = dict(op.kwargs).get("enable_gqa") and len(call.operands) >= 3
    return bool(grouped) and not dropout and len(outlines) == 1 and call.operands[0].rank == 4


def _of_onnx(node: CNode, op: OnnxOp, call: KernelCall) -> int:
    tensors = _tensors(arg.abstract for arg in node.args)
    if op.shares is Shares.FIRST:
        return 0
    if op.op_type == "Einsum":  # both runtimes multiply from left to right
        args = [op.get("equation"), node.args]
        einsum, _ = Foreign.of("aten", "einsum.default", args, {}, op.result, AnfNode)
        return _by_dry_run(node, einsum, call)
    if "Attention" in op.op_type:
        heads = op.get("num_heads") or op.get("q_num_heads") or 1
        return call.workspace() + scores_scratch([t for t in tensors if t.rank > 2], heads)
    filters = [t for t in tensors[1:] if t.rank == tensors[0].rank > 2]
    if "Conv" in op.op_type and filters:
        transposed = "Transpose" in op.op_type
        x, y = tensors[0], call.results[0]
        if op.has_channels_last:
            x, y = (t.resized(1, t.dims[-1]).resized(t.rank - 1, t.dims[1]) for t in (x, y))
        return convolution_scratch(x, filters[0], y, transposed, True)
    is_unknown = op.domain and not isinstance(op, OnnxLanes | OnnxWindow)
    return call.workspace() if is_unknown and call.scratch() else call.scratch()


def _by_dry_run(node: CNode, op: Foreign, call: KernelCall) -> int:
    peak, finished = dry_run_peak(op, tuple(map(_operand, node.args)))
    if finished:
        return max(peak - node.abstract.nbytes, 0)
    # The rest of it is not known, unless it is one kernel. That may make indices of all it reads.
    if op.function._can_decompose():
        return peak + call.workspace()
    return max(call.scratch(), widened(call.operands, 8) + widened(call.results))


def _operand(arg: AnfNode) -> Any:
    """What stands for an operand in a dry run. A size that is not known stops it."""
    match arg.abstract:
        case _ if isinstance(arg, ValueNode):
            return arg.value
        case AbstractTensor() as tensor:
            return Stored(tensor) if weight_of(arg) else tensor
        case AbstractScalar("int", symbol):
            return value_of(symbol, {}) if symbol else ...
        case AbstractScalar(kind):
            return True if kind == "bool" else 1.0
    return ...


def _tensors(abstracts: Iterable[Abstract]) -> list[AbstractTensor]:
    found: list[AbstractTensor] = []
    for abstract in abstracts:
        if isinstance(abstract, AbstractTuple):
            found += _tensors(abstract.items)
        elif isinstance(abstract, AbstractTensor):
            found.append(abstract)
    return found
