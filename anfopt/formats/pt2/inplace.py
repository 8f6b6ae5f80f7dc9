"""Which in-place operators can simply become their functional twins."""

from __future__ import annotations

from typing import Any

from ...ir import AbstractOpaque, Shares
from ...ops import Foreign
from ...ops.functions import POINTWISE_FUNCTIONS
from .schema import Json, graphs, operator_of, subgraphs, tensor_names, variant

_CHANGES_DTYPE = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_DROPOUTS = ("dropout_", "feature_dropout_", "alpha_dropout_", "feature_alpha_dropout_")


def _operator(node: Json) -> Foreign:
    return Foreign(*operator_of(node["target"]), (), (), AbstractOpaque("none"))


def _given(node: Json) -> dict[str, Any]:
    return {item["name"]: variant(item["arg"])[1] for item in node["inputs"]}


def _is_harmless(op: Foreign, node: Json) -> bool:
    """Whether an operator that is marked as writing leaves the values as they are."""
    return op.base_name in ("detach_", "requires_grad_") or (
        op.base_name in _DROPOUTS and not _given(node)["train"]
    )


def _writes(op: Foreign, node: Json) -> bool:
    if op.schema is None or _is_harmless(op, node):
        return False
    if op.base_name in ("batch_norm", "instance_norm", "native_batch_norm"):
        given = _given(node)  # they update running statistics, though no schema says so
        updates = given.get("training") or given.get("use_input_stats")
        return bool(updates) and isinstance(given["running_mean"], dict)
    return bool(op.schema.is_mutable)


def _has_twin(op: Foreign, operands: list[str], metas: Json) -> bool:
    name = op.base_name.removesuffix("_")
    if (op.domain, op.name) == ("aten", "bernoulli_.float"):
        return True
    dtypes = {metas[operand]["dtype"] for operand in operands}
    return (
        op.domain == "aten"
        and name != op.base_name
        and name in POINTWISE_FUNCTIONS - _CHANGES_DTYPE
        and not name.startswith("logical")
        and (len(dtypes) == 1 or name == "masked_fill")
    )


def twin(domain: str, name: str) -> str:
    """The name to read an operator by, in a program where `needs_functionalizing` is false."""
    base, dot, overload = name.partition(".")
    if domain != "aten" or not base.endswith("_") or base.endswith("__"):
        return name
    if name == "bernoulli_.float":
        return "bernoulli.p"
    if base == "pow_":
        overload = f"Tensor_{overload}"
    return base[:-1] + dot + overload if base != "requires_grad_" else name


def needs_functionalizing(root: Json) -> bool:
    """Whether some write is seen other than through the result of the operator that makes it."""
    return any(_has_visible_write(graph) for graph in graphs(root))


def _has_visible_write(graph: Json) -> bool:
    nodes = [n for n in graph["nodes"] if not n["target"].endswith(".with_effects")]
    operands = [tensor_names([item["arg"] for item in node["inputs"]]) for node in nodes]
    last_use = {name: i for i, names in enumerate(operands) for name in names}
    last_use |= dict.fromkeys(tensor_names([*graph["inputs"], *graph["outputs"]]), len(nodes))
    # For each tensor, the last use of anything made so far that may share its memory.
    # Tensors that share memory share the one-item list.
    needed = {name: [len(nodes)] for name in tensor_names(graph["inputs"])}
    for i, (node, reads) in enumerate(zip(nodes, operands, strict=True)):
        op = _operator(node)
        if _writes(op, node) and (
            not _has_twin(op, reads, graph["tensor_values"]) or needed[reads[0]][0] > i
        ):
            return True
        shared = [i]
        if reads and op.shares is not Shares.NONE:
            aliased = reads[:1] if op.schema and op.schema.arguments[0].alias_info else reads
            one_source = len(aliased) == 1 and not subgraphs(node)
            shared = needed[aliased[0]] if one_source else [len(nodes)]
            if not one_source:
                for name in aliased:
                    needed[name][0] = len(nodes)
        for name in tensor_names(node["outputs"]):
            needed[name] = shared
            shared[0] = max(shared[0], last_use.get(name, i))
    return False
