"""ONNX operators that anfopt does not model. They keep their source form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch

from ..ir import Abstract, AnfNode, CNode, IRError, Record, Shares, ValueNode, graph_of
from .base import Inputs, Op, require

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""

RANDOM = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


@attrs.frozen
class Attribute(Record):
    """An attribute of an ONNX node.

    `kind` is "int", "float" or "string", or "ints", "floats" or "strings" for a tuple of them;
    "graph", whose value is the index of an operand; or "proto", whose value is the serialized
    attribute in base64.
    """

    name: str
    kind: str
    value: Any


@attrs.frozen
class OnnxOp(Op):
    """The operator `op_type` of `domain` ("" for ONNX's own), as opset `version` defines it.

    The operands are the node's inputs (None for one left out), then its subgraphs, then the
    values that they capture. A subgraph takes its own inputs and then every captured value, and
    returns a tuple. `result` is a tuple where the node has several outputs.

    `is_pure` says that the operands alone decide the result, so that it may be computed ahead
    or shared. It is false for random operators, and for those of unknown domains.
    """

    domain: str
    op_type: str
    version: int
    attributes: tuple[Attribute, ...]
    result: Abstract
    is_pure: bool = True
    overload: str = ""

    engine: ClassVar[Callable[[CNode, torch.device | None], Callable[..., Any]] | None] = None
    """What makes kernels. `formats.onnx` brings it, as it needs the `onnx` extra."""

    @property
    def type_name(self) -> str:
        return f"{self.domain or 'onnx'}.{self.op_type}"

    @property
    def shares(self) -> Shares:
        if self.subgraphs:
            return Shares.ANY
        return Shares.FIRST if not self.domain and self.op_type in _VIEWS else Shares.NONE

    @property
    def subgraphs(self) -> range:
        """The indices of the operands that are graphs; the captured values follow them."""
        places = [a.value for a in self.attributes if a.kind == "graph"]
        return range(min(places), max(places) + 1) if places else range(0)

    @property
    def has_channels_last(self) -> bool:
        """As ONNX Runtime's optimizer leaves convolutions and pools of integers."""
        return self.op_type.startswith("Nhwc") or bool(self.get("channels_last"))

    @property
    def has_disputed_extents(self) -> bool:
        """Whether it is a window that ONNX Runtime pads otherwise than ONNX defines."""
        if self.domain or not self.get("auto_pad", "").startswith("SAME"):
            return False
        if self.op_type == "ConvTranspose":
            return any(self.get("output_padding", ()))
        return self.op_type.endswith("Pool") and max(self.get("dilations") or (1,)) > 1

    def get(self, name: str, default: Any = None) -> Any:
        """The value of an attribute."""
        return next((a.value for a in self.attributes if a.name == name), default)

    def infer(self, inputs: Inputs) -> Abstract:
        return self.result

    def check(self, args: Sequence[AnfNode]) -> None:
        captured = [arg.abstract for arg in args[self.subgraphs.stop :]]
        for index in self.subgraphs:
            body = graph_of(args[index]) if 0 <= index < len(args) else None
            if body is None:
                raise IRError(f"operand {index} of {self.type_name} is not a graph")
            own = len(body.parameters) - len(captured)
            require(own >= 0, f"{body.name!r} does not take the values that are captured")
            body.check_call([*(p.abstract for p in body.parameters[:own]), *captured])

    @staticmethod
    def kernel(node: CNode, place: torch.device | None = None) -> Callable[..., Any]:
        """ONNX Runtime's function for a call. It takes the operands that are no ValueNodes, and
        puts its results on `place`, by default with the first of them."""
        if OnnxOp.engine is None:
            raise IRError(f"{node.type_name} runs only in a graph that `for_torch` has given")
        return OnnxOp.engine(node, place)

    def lower(self, *args: Any) -> Any:
        """Its node comes before the operands: that has the subgraphs and the types."""
        node, *operands = args
        pairs = zip(node.args, operands, strict=True)
        return self.kernel(node)(*(x for arg, x in pairs if not isinstance(arg, ValueNode)))
