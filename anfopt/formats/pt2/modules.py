"""A module as a graph, without data and for as many sizes as torch can leave open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ...errors import InputError, ModelError
from ...ir import AbstractTensor, FuncGraph
from .reading import from_torch

_TRAINED = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def require_eval(module: nn.Module, with_root: bool) -> None:
    for name, each in module.named_modules():
        if each.training and (isinstance(each, _TRAINED) or (with_root and each is module)):
            subject = repr(name) if name else "the module"
            raise InputError(f"anfopt is for inference, but {subject} is training: call .eval()")


def fakes_for(module: nn.Module, inputs: Any) -> tuple[Any, Any]:
    """A mode, and `inputs` with a tensor that works in it and takes no memory for each abstract."""
    from torch._subclasses import FakeTensorMode

    own = (x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point())
    device = next((x.device for x in own), "cpu")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return mode, pytree.tree_map_only(
            AbstractTensor, lambda x: torch.empty(x.sizes, dtype=x.dtype, device=device), inputs
        )


def exported(
    module: nn.Module, inputs: Sequence[Any] | dict[str, Any], free: Mapping[Any, Iterable[int]]
) -> FuncGraph:
    """`inputs` are the arguments or the keywords, with abstracts for tensors. `free` has the axes
    to leave open, by place or by name; if torch cannot, all are fixed."""

    def export(free: Mapping[Any, Iterable[int]]) -> FuncGraph:
        _, fakes = fakes_for(module, inputs)  # an export marks its inputs, so each needs new ones
        sizes = torch.export.ShapesCollection()
        for key, axes in free.items():
            sizes[fakes[key]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        args, kwargs = ((), fakes) if isinstance(fakes, dict) else (fakes, None)
        return from_torch(module, args, kwargs, sizes if free else None)

    if free:
        with contextlib.suppress(ModelError):
            return export(free)
    return export({})
