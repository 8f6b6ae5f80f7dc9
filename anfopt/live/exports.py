"""A module as a graph, with its time axes left open where torch can leave them so."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .. import formats
from ..errors import InputError, ModelError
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
        self._module, self._is_open = module, not self.is_recurrent
        weights = (*module.parameters(), *module.buffers())
        self._home = weights[0].device if weights else torch.device("cpu")

    def graph(
        self, types: Sequence[Any], shapes: Sequence[Sequence[int] | None], axes: Mapping[int, int]
    ) -> FuncGraph:
        """Raises InputError if the module fails at these shapes, and ModelError if torch does."""
        # When it fails, torch prints what it had of the graph.
        with contextlib.redirect_stderr(io.StringIO()), _with_settings(self._module):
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


class _Settings(torch.overrides.TorchFunctionMode):
    """Computes at once with `known` numbers, so that an export records only the results."""

    def __init__(self, known: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._known = {id(x): x for x in known}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        known = [id(x) in self._known for x in pytree.tree_leaves(given) if torch.is_tensor(x)]
        if any(known):
            with _disable_current_modes():
                if all(known):
                    args, kwargs = pytree.tree_map_only(torch.SymInt, int, given)
                    result = func(*args, **kwargs)
                    if torch.is_tensor(result) and not result.dim():
                        self._known[id(result)] = result
                    return result
                given = pytree.tree_map(lambda x: x.item() if id(x) in self._known else x, given)
        return func(*given[0], **given[1])


@contextlib.contextmanager
def _with_settings(module: nn.Module) -> Iterator[None]:
    """Codecs keep their strides and paddings in buffers, and their Python branches on them."""
    found = [
        (layer, name, x.cpu().clone())
        for layer in module.modules()
        for name, x in layer.named_buffers(recurse=False)
        if not x.dim() and x.dtype == torch.int64 and name != "num_batches_tracked"
    ]
    try:
        for layer, name, x in found:
            vars(layer)[name] = x  # it hides the buffer, which an export would take for an input
        with _Settings([x for *_, x in found]) if found else contextlib.nullcontext():
            yield
    finally:
        for layer, name, _ in found:
            vars(layer).pop(name, None)
