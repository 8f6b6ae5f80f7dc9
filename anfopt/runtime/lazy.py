"""Tensors that lie in files. A loop cuts them as it cuts any other, and only a step loads rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
import torch

from ..ir import AbstractTensor
from ..ops import Slice

Box = tuple[slice, ...]


@attrs.frozen(eq=False)
class Lazy:
    """A box of a tensor that `read` and `write` reach. It was last narrowed along `axis`."""

    box: Box
    read: Callable[[Box, int | None], torch.Tensor]
    write: Callable[[Box, torch.Tensor], None]
    axis: int | None = None

    device: ClassVar[torch.device] = torch.device("cpu")

    def narrow(self, axis: int, start: int, size: int) -> Lazy:
        first = self.box[axis].start + start
        box = (*self.box[:axis], slice(first, first + size), *self.box[axis + 1 :])
        return Lazy(box, self.read, self.write, axis)

    def copy_(self, values: torch.Tensor) -> Lazy:
        self.write(self.box, values)
        return self


class Given(dict[int, Any]):
    """Places for a call's outputs, with what makes the place of a result that a loop parks, or
    gives None to leave that in host memory."""

    def __init__(
        self, places: Mapping[int, Any], park: Callable[[AbstractTensor], Lazy | None]
    ) -> None:
        super().__init__(places)
        self.park = park


def loaded(value: Any) -> Any:
    return value.read(value.box, value.axis) if isinstance(value, Lazy) else value


def sliced(op: Slice, kernel: Callable[..., Any], value: Any) -> Any:
    if isinstance(value, Lazy) and op.step == 1:
        return value.narrow(op.axis, op.start, op.stop - op.start)
    return kernel(loaded(value))
