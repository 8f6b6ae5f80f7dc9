"""A graph as a torch module."""

from __future__ import annotations

import torch

from .. import formats
from ..ir import FuncGraph, verify
from ..ir.variables import settled
from ..ops.gradients import communicating_nodes, is_trained
from ..passbase import PassContext
from ..runtime import TunedModule
from ..runtime.trainable import TrainableModule
from ..runtime.weights import Store
from ..support.internals import needing_torch
from .arguments import default_device, require_graph, unfixed_inputs
from .orders import has_orders
from .running import make_pass, run_passes
from .sized import Sized


@needing_torch()
def to_module(graph: FuncGraph, device: str | torch.device = "cpu") -> torch.nn.Module:
    """`graph` as a module that is called like the original. `device` is the default one.

    It runs on the tuned runtime, unless it reduces gradients: then it is differentiable.
    """
    require_graph(graph)
    if not is_trained(graph):
        return tuned_module(graph, device)
    verify(graph)
    return TrainableModule(formats.for_torch(graph).clone(), default_device(device))


def tuned_module(
    graph: FuncGraph, device: str | torch.device = "cpu", store: Store | None = None
) -> TunedModule:
    """`graph` on the tuned runtime, called like the original. `device` is the default one.

    Modules with one `store` share what they pack of the weights that they have in common.
    A graph with dynamic inputs is planned for the sizes of each call, unless it has collectives.
    """
    require_graph(graph)
    if (unfixed_inputs(graph) or has_orders(graph)) and not communicating_nodes(graph):
        return _sized_module(settled(graph), default_device(device), store)
    return _module_as_is(graph, device, store)


def _sized_module(graph: FuncGraph, device: str, store: Store | None) -> TunedModule:
    sized = Sized(graph, device=device)
    return TunedModule(sized.graph, device, store, sized.planned)


def _module_as_is(graph: FuncGraph, device: str | torch.device, store: Store | None) -> TunedModule:
    context = PassContext(device=default_device(device))
    graph = settled(formats.for_torch(graph))
    return TunedModule(run_passes(graph, [make_pass("fold_conv")], context), context.device, store)
