"""A module as a graph, with its time axes left open where torch can leave them so."""

from __future__ import annotations

import contextlib
import functools
import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import InputError, ModelError
from ..formats.pt2.modules import exported, require_eval
from ..formats.pt2.scalars import scalars_of
from ..ir import AbstractTensor, FuncGraph
from ..pipeline.arguments import unfixed_inputs

_exporting = threading.Lock()


class Exports:
    def __init__(self, module: nn.Module) -> None:
        require_eval(module, with_root=False)
        self._module, self._is_open = module, not scalars_of(module)
        self.tensor_names = set(dict((*module.named_parameters(), *module.named_buffers())))

    def graph(
        self, types: Sequence[Any], shapes: Sequence[Sequence[int] | None], axes: Mapping[int, int]
    ) -> FuncGraph:
        """Raises InputError if the module fails at these shapes, and ModelError if torch does."""
        inputs = [
            like if shape is None else AbstractTensor(like.dtype, tuple(shape))
            for like, shape in zip(types, shapes, strict=True)
        ]
        free = {place: [axis] for place, axis in axes.items() if self._is_open}
        # When it fails, torch prints what it had of the graph.
        with _exporting, contextlib.redirect_stderr(io.StringIO()), _recurrence_by_shape():
            try:
                graph = exported(self._module, inputs, free)
            except ModelError as error:
                if not error.__cause__ or "data-dependent" in str(error):
                    raise
                raise InputError(str(error)) from error
        self._is_open = bool(unfixed_inputs(graph))
        return graph


@contextlib.contextmanager
def _recurrence_by_shape() -> Iterator[None]:
    """Torch finds a recurrent layer's shapes a row at a time, which is slow and fixes the length.
    It asks these kernels only while it traces, and other threads still get its own."""
    from torch._decomp import decomposition_table

    key, thread = torch._C.DispatchKey.CompositeImplicitAutograd, threading.get_ident()
    ops = [getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
    own = [op.py_kernels[key] for op in ops]

    def results(kernel: Any, *args: Any) -> Any:
        return (_recurrent_results if threading.get_ident() == thread else kernel)(*args)

    def use(kernels: Sequence[Any]) -> None:
        for op, kernel in zip(ops, kernels, strict=True):
            op.py_kernels[key] = decomposition_table[op] = kernel
            op._dispatch_cache.clear()

    use([functools.partial(results, kernel) for kernel in own])
    try:
        yield
    finally:
        use(own)


def _recurrent_results(x: torch.Tensor, first: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    states = [first] if isinstance(first, torch.Tensor) else first
    *_, is_two_way, is_batch_first = settings
    time, (_, batch, hidden) = int(is_batch_first), states[0].shape
    y = x.new_empty(x.shape[time], batch, hidden * (1 + is_two_way))
    return y.transpose(0, time), *map(torch.empty_like, states)
