"""A module as a graph, with its time axes left open where torch can leave them so."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import formats
from ..errors import InputError, ModelError
from ..formats.pt2.scalars import scalars_of
from ..ir import FuncGraph

_TRAINED = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class Exports:
    def __init__(self, module: nn.Module) -> None:
        for name, layer in module.named_modules():
            if layer.training and isinstance(layer, _TRAINED):
                raise InputError(
                    f"a stream is for inference, but {name!r} is training: call .eval()"
                )
        self.is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
        self._module = module
        self._is_open = not self.is_recurrent and not scalars_of(module)
        tensors = dict((*module.named_parameters(), *module.named_buffers()))
        self.tensor_names = set(tensors)
        self._home = next((x.device for x in tensors.values()), torch.device("cpu"))

    def graph(
        self, types: Sequence[Any], shapes: Sequence[Sequence[int] | None], axes: Mapping[int, int]
    ) -> FuncGraph:
        """Raises InputError if the module fails at these shapes, and ModelError if torch does."""
        # When it fails, torch prints what it had of the graph.
        with contextlib.redirect_stderr(io.StringIO()):
            if self._is_open:
                args = self._fakes(types, shapes)
                sizes = torch.export.ShapesCollection()
                for place, axis in axes.items():
                    sizes[args[place]] = {axis: torch.export.Dim.AUTO}
                with contextlib.suppress(ModelError):
                    return formats.from_torch(self._module, args, None, sizes)
            try:
                graph = formats.from_torch(self._module, self._fakes(types, shapes))
            except ModelError as error:
                if not error.__cause__ or "data-dependent" in str(error):
                    raise
                raise InputError(str(error)) from error
        self._is_open = False
        return graph

    def _fakes(self, types: Sequence[Any], shapes: Sequence[Sequence[int] | None]) -> list[Any]:
        """A long video takes no memory. An export marks its inputs, so each needs new ones."""
        from torch._subclasses import FakeTensorMode

        with FakeTensorMode(allow_non_fake_inputs=True):
            return [
                like if shape is None else torch.empty(shape, dtype=like.dtype, device=self._home)
                for like, shape in zip(types, shapes, strict=True)
            ]
