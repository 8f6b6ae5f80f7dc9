"""The budget of a call that dynamo breaks into several graphs.

Tensors that cross a break lie whole in memory, and the code at a break runs in plain torch. A
ledger counts both, and each graph is planned for what they leave.
"""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch
from torch.utils import _pytree as pytree

from ..analysis.scratch.dry_run import call_peak
from ..errors import BudgetError
from ..runtime.cpu.calls import drop_kept

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent), contextlib.__file__)

_MOST_GROWTH = 8

BREAKS = "TORCH_LOGS=graph_breaks shows what torch.compile cannot follow"


def tends_weights(operator: str, needed: int, read: Sequence[int | None]) -> bool:
    """Whether an operator only makes weights from weights, as when layers are merged or reset.

    It takes `needed` bytes, and reads tensors of `read` bytes, with None for one that is no weight.
    A convolution, or anything much larger than what it reads, is the model's work.
    """
    if not read or None in read or "conv" in operator:
        return False
    return needed <= _MOST_GROWTH * sum(filter(None, read))


class _Storages:
    """Those that are still alive. A WeakSet's callbacks could swallow a Ctrl-C."""

    def __init__(self) -> None:
        self._found: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def update(self, storages: Iterable[torch.UntypedStorage]) -> None:
        self._found |= {id(storage): weakref.ref(storage) for storage in storages}

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._found and self._found[id(storage)]() is storage

    def nbytes(self) -> int:
        alive = {key: found for key, each in self._found.items() if (found := each()) is not None}
        self._found = {key: self._found[key] for key in alive}
        return sum(storage.nbytes() for storage in alive.values())


class Ledger(dispatch.TorchDispatchMode):
    """The tensors that one call has made and not yet freed.

    Entered, it also watches torch's own operators, and stops at one that would pass the budget.
    What they compute from the weights of `model` alone is a weight too, and is not counted.
    """

    supports_higher_order_operators = True

    def __init__(
        self, budget: int | None, model: torch.nn.Module | None = None, outer: Ledger | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._budget, self._model, self._outer = budget, model, outer
        self._live, self._weights = _Storages(), _Storages()
        self._is_training = model is not None and model.training

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def left(self) -> int | None:
        """Bytes; None if there is no budget."""
        own = None if self._budget is None else self._budget - self.held
        shares = [n for n in (own, self._outer.left if self._outer else None) if n is not None]
        return min(shares, default=None)

    @property
    def held(self) -> int:
        return self._live.nbytes()

    def add(self, values: Sequence[object]) -> None:
        self._live.update(_storages(values))
        if self._outer:
            self._outer.add(values)

    def holds_any(self, values: Iterable[object]) -> bool:
        return any(storage in self._live for storage in _storages(values))

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.left is None else self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = _storages(pytree.tree_leaves((args, kwargs)))
        if self._model is not None:
            self._weights.update(_storages((*self._model.parameters(), *self._model.buffers())))
            self._model = None
        drop_kept()
        needed = call_peak(func, args, kwargs, self._is_weight)
        read = [storage.nbytes() if storage in self._weights else None for storage in operands]
        of_weights = tends_weights(str(func), needed, read)
        if not of_weights:
            self._require_room(func, needed + self._for_gradients(needed, args))
        result = func(*args, **kwargs)
        made = [x for x in pytree.tree_leaves(result) if set(_storages([x])) - set(operands)]
        if of_weights:
            self._weights.update(_storages(made))
        else:
            self.add(made)
            self._require_room(func, 0)  # its size may have depended on the data
        return result

    def _for_gradients(self, needed: int, args: Any) -> int:
        """Torch's own backward pass is not watched. It makes gradients of the result and of the
        operands, while all that is held now may still be."""
        tensors = (x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor))
        varying = [x for x in tensors if x.requires_grad and torch.is_grad_enabled()]
        if not (self._is_training and varying and needed):
            return 0
        return needed + sum(x.numel() * x.itemsize for x in varying if not self._is_weight(x))

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        return any(storage in self._weights for storage in _storages([tensor]))

    def _require_room(self, func: Any, needed: int) -> None:
        left = self.left
        if left is None or needed <= left:
            return
        frames = [f for f in traceback.extract_stack() if not f.filename.startswith(_LIBRARIES)]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}"
        raise BudgetError(
            f"{func} ({place}) runs outside the graphs that anfopt plans, and would pass the "
            f"budget by {needed - left} bytes; {BREAKS}",
            node=str(func),
        )


@contextlib.contextmanager
def unmetered() -> Iterator[None]:
    """Around planned work, which keeps to its budget by itself."""
    with contextlib.ExitStack() as stack:
        while isinstance(dispatch._get_current_dispatch_mode(), Ledger):
            stack.enter_context(dispatch._pop_mode_temporarily())
        yield


def _storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    return [
        value.untyped_storage()
        for value in values
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    ]
