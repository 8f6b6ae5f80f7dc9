"""Sampling a picture or a volume at places that another tensor gives."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, as_tensor
from ..ir.abstract import dims_agree
from ..ir.errors import ModelError
from .base import Inputs, Layout, Need, Piece, require, spatial_axes, tensors
from .portable import Found, Portable
from .sampling import TAPS
from .source import AtenCall, OnnxCall
from .writer import OnnxWriter, Value

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
"""Both in the order in which torch numbers them."""

_ANY_RANK = 20
"""The opset from which GridSample takes volumes, and says "linear" for "bilinear"."""


@attrs.frozen
class GridSample(Portable):
    """Operands: input (N, C, *spatial), and for each result a place in it (N, *rows, axes).

    A place may be anywhere, so some rows of the result need those of the grid and all the input.
    """

    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False

    result_layout = Layout.ROW_MAJOR
    aten_names = ("grid_sampler grid_sampler_2d grid_sampler_3d",)
    onnx_names = ("GridSample",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, grid = tensors(inputs, 2)
        require(self.mode in _MODES, f"unknown mode {self.mode!r}")
        require(self.padding in _PADDINGS, f"unknown padding {self.padding!r}")
        ranks = (4,) if self.mode == "cubic" else (4, 5)
        require(x.rank in ranks and 0 not in x.dims[2:], f"cannot sample {x.shape}")
        fits = grid.rank == x.rank and grid.dims[-1] == x.rank - 2
        require(fits and dims_agree(x.dims[0], grid.dims[0]), "the grid does not fit the input")
        require(x.dtype == grid.dtype and x.dtype.is_floating_point, "needs floats of one type")
        return AbstractTensor(x.dtype, (*x.dims[:2], *grid.dims[1:-1]))

    def lower(self, x: torch.Tensor, grid: torch.Tensor) -> Any:
        mode, padding = _MODES.index(self.mode), _PADDINGS.index(self.padding)
        return torch.grid_sampler(x, grid, mode, padding, self.align_corners)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        of_input = Need(axis, lo, hi) if axis < 2 else None
        of_grid = None if axis == 1 else Need(max(axis - 1, 0), lo, hi)
        return Piece(self, (of_input, of_grid), lo, hi)

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, output.rank - 2)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        result = as_tensor(output)
        taps: int = len(TAPS[self.mode]) ** (result.rank - 2)
        return 2 * taps * result.numel

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        (mode,), (padding,) = call.ints("interpolation_mode"), call.ints("padding_mode")
        require(mode in range(len(_MODES)) and padding in range(len(_PADDINGS)), "unknown mode")
        op = cls(_MODES[mode], _PADDINGS[padding], bool(call["align_corners"]))
        return call.emit(op, call.x, call["grid"])

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        mode = call.get("mode", "linear").removeprefix("bi")
        op = cls(mode, call.get("padding_mode", "zeros"), bool(call["align_corners"]))
        return call.emit(op, *call.args)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, grid: Value) -> Value:
        mode = self.mode
        if out.opset < _ANY_RANK:
            if result.rank != 4:
                raise ModelError(f"sampling a volume needs opset {_ANY_RANK}")
            mode = mode if mode == "nearest" else f"bi{mode}"
        how = {"padding_mode": self.padding, "align_corners": int(self.align_corners)}
        return out.op("GridSample", x, grid, mode=mode, **how)
