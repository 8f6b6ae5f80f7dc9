"""Recurrent layers. Only a live stream reads them as this primitive: elsewhere they run whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Parameter, ShapeError
from .base import Inputs, Need, Piece, Refusal, fixed, require, tensors
from .foreign import Foreign
from .foreign_onnx import OnnxOp
from .layout import Concat, Flip, Slice
from .portable import Portable
from .reshape import Permute, Reshape
from .source import AtenCall, OnnxCall, SourceCall
from .writer import OnnxWriter, Value


class _Cell(NamedTuple):
    """`gates` has, for each of ONNX's gates, its place in torch's order."""

    op_type: str
    gates: tuple[int, ...]
    attributes: dict[str, Any]
    states: int = 1


_CELLS = {
    "lstm": _Cell("LSTM", (0, 3, 1, 2), {}, states=2),
    "gru": _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "gru_reset_first": _Cell("GRU", (1, 0, 2), {}),
    "rnn_tanh": _Cell("RNN", (0,), {}),
    "rnn_relu": _Cell("RNN", (0,), {"activations": ("Relu",)}),
}
_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


@attrs.frozen
class Recurrent(Portable):
    """One forward layer over (time, batch, features). Operands: input, state, and torch's two
    weights and two biases.

    The state is (1, batch, hidden), or (2, batch, hidden) for an LSTM. With `appends_state`, the
    last state follows the rows of the result.
    """

    cell: str
    appends_state: bool = False

    @property
    def type_name(self) -> str:
        return _CELLS[self.cell].op_type

    def infer(self, inputs: Inputs) -> Abstract:
        require(self.cell in _CELLS, f"unknown cell {self.cell!r}")
        x, state, weight, *_ = tensors(inputs, 6)
        require(x.rank == state.rank == 3 and weight.rank == 2, "takes (time, batch, features)")
        cell, (rows, batch, features), hidden = _CELLS[self.cell], x.sizes, state.sizes[2]
        require(state.sizes == (cell.states, batch, hidden), "the state does not fit")
        require(weight.sizes == (len(cell.gates) * hidden, features), "the weights do not fit")
        return AbstractTensor(x.dtype, (rows + cell.states * self.appends_state, batch, hidden))

    def lower(self, x: torch.Tensor, state: torch.Tensor, *weights: torch.Tensor) -> Any:
        if self.cell == "gru_reset_first":
            y, *last = _reset_first(x, state, *weights)
        else:
            first = [state[:1], state[1:]] if self.cell == "lstm" else state
            y, *last = getattr(torch, self.cell)(x, first, weights, True, 1, 0.0, *[False] * 3)
        return torch.cat([y, *last]) if self.appends_state else y

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != 1:
            raise Refusal(f"{self.type_name} is split only along its batch")
        return Piece(self, (Need(1, lo, hi), Need(1, lo, hi), *[None] * 4), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        x, _, first, second, *_ = tensors(inputs, 6)
        return 2 * x.sizes[0] * x.sizes[1] * (first.numel + second.numel)

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        """Every gate for every row, twice, and oneDNN's copy of the weights."""
        weights = sum(weight.nbytes for weight in inputs[2:])
        return 2 * len(_CELLS[self.cell].gates) * output.nbytes + inputs[0].nbytes + weights

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, x: Value, state: Value, *weights: Value
    ) -> Value:
        cell, hidden = _CELLS[self.cell], result.sizes[2]

        def reordered(*parts: Value) -> Value:
            gates = [
                out.rows(p, 0, g * hidden, (g + 1) * hidden) for p in parts for g in cell.gates
            ]
            return out.with_axes("Unsqueeze", out.concat(gates, 0), [0])

        operands = x, reordered(weights[0]), reordered(weights[1]), reordered(*weights[2:]), None
        first = [out.rows(state, 0, i, i + 1) for i in range(cell.states)]
        results = [AbstractTensor(x.dtype, None)] * (1 + cell.states)
        attributes = {"hidden_size": hidden, **cell.attributes}
        y, *last = out.add(cell.op_type, [*operands, *first], results, attributes=attributes)
        return out.concat([out.with_axes("Squeeze", y, [1]), *last * self.appends_state], 0)


def _reset_first(x: torch.Tensor, h: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
    """ONNX's default GRU, which torch lacks: it resets the state before multiplying it."""
    w_x, w_h, b_x, b_h = weights
    two, rows = 2 * h.shape[2], []
    for row in F.linear(x, w_x, b_x + b_h).split(1):
        reset, update = (row[..., :two] + F.linear(h, w_h[:two])).sigmoid().chunk(2, 2)
        h = torch.lerp((row[..., two:] + F.linear(reset * h, w_h[two:])).tanh(), h, update)
        rows.append(h)
    return [torch.cat(rows), h]


def as_recurrent(node: AnfNode) -> AnfNode | None:
    """The first result of an opaque recurrent layer of fixed sizes, made of primitives."""
    if not isinstance(node, CNode):
        return None
    op = node.callee

    def emit(op: Any, *args: AnfNode) -> AnfNode:
        return node.like(op, args)

    try:
        if isinstance(op, Foreign) and op.name in (f"{cell}.input" for cell in _CELLS):
            return _from_aten(SourceCall(op, node.args, emit))
        if isinstance(op, OnnxOp) and not op.domain and op.op_type in _ACTIVATIONS:
            return _from_onnx(SourceCall(op, node.args, emit))
    except ShapeError:
        pass
    return None


def _from_aten(call: AtenCall) -> AnfNode:
    require(not (call["train"] and call["dropout"]), "it drops values at random")
    ways, swap = 1 + call["bidirectional"], Permute((1, 0, 2))
    states = call["hx"] if call.name == "lstm" else [call["hx"]]
    each = 4 if call["has_biases"] else 2
    require(len(call["params"]) == call["num_layers"] * ways * each, "it has projections")
    x = call.emit(swap, call.x) if call["batch_first"] else call.x
    for layer in range(call["num_layers"]):
        made = []
        for way in range(ways):
            index = layer * ways + way
            weights = call["params"][index * each : (index + 1) * each]
            biases = weights[2:] or [_zeros(x, weights[0].tensor.sizes[0])] * 2
            state = call.emit(Concat(0), *(_part(call, s, index, 1) for s in states))
            made.append(_one_way(call, call.name, x, [state, *weights[:2], *biases], way))
        x = call.emit(Concat(2), *made) if ways > 1 else made[0]
    return call.emit(swap, x) if call["batch_first"] else x


def _from_onnx(call: OnnxCall) -> AnfNode:
    ways = {"forward": (0,), "reverse": (1,), "bidirectional": (0, 1)}
    directions = ways[call.get("direction", "forward")]
    name, activations = call.name.lower(), tuple(call["activations"] or ())
    if call.name == "RNN":
        name = "rnn_relu" if set(activations) == {"Relu"} else "rnn_tanh"
    elif call.name == "GRU" and not call["linear_before_reset"]:
        name = "gru_reset_first"
    usual = name == "rnn_relu" or activations in ((), _ACTIVATIONS[call.name] * len(directions))
    special = call["clip"] or call["input_forget"] or call["layout"] or call.has(7)
    rows, batch, _ = call.x.tensor.sizes
    require(usual and not special and set(call.numbers(4, [rows])) == {rows}, "has other options")
    cell, hidden = _CELLS[name], fixed(call["hidden_size"])
    order, made = sorted(range(len(cell.gates)), key=cell.gates.__getitem__), []

    def reordered(operand: int, index: int, first_gate: int = 0) -> AnfNode:
        whole = _part(call, call.args[operand], index, 1)
        whole = call.emit(Reshape(whole.tensor.sizes[1:]), whole)
        return call.emit(Concat(0), *(_part(call, whole, first_gate + g, hidden) for g in order))

    for index, way in enumerate(directions):
        states = [
            _part(call, call.args[i], index, 1) if call.has(i) else _zeros(call.x, 1, batch, hidden)
            for i in range(5, 5 + cell.states)
        ]
        biases = [
            reordered(3, index, gate) if call.has(3) else _zeros(call.x, len(order) * hidden)
            for gate in (0, len(order))
        ]
        rest = [call.emit(Concat(0), *states), reordered(1, index), reordered(2, index), *biases]
        y = _one_way(call, name, call.x, rest, way)
        made.append(call.emit(Reshape((rows, 1, batch, hidden)), y))
    return call.emit(Concat(1), *made) if len(made) > 1 else made[0]


def _one_way(
    call: SourceCall[Any], cell: str, x: AnfNode, rest: Sequence[AnfNode], way: int
) -> AnfNode:
    """Way 0 is forward, and way 1 backward."""
    y = call.emit(Recurrent(cell), call.emit(Flip(0), x) if way else x, *rest)
    return call.emit(Flip(0), y) if way else y


def _part(call: SourceCall[Any], x: AnfNode, index: int, rows: int) -> AnfNode:
    return call.emit(Slice(0, index * rows, (index + 1) * rows), x)


def _zeros(like: AnfNode, *sizes: int) -> AnfNode:
    return Parameter.weight("zeros", torch.zeros(sizes, dtype=like.tensor.dtype, device="cpu"))
