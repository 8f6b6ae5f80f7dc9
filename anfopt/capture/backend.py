"""The dynamo backend, and all that anfopt must know of dynamo's own workings."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx, nn
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._guards import CompileContext, Source

from ..errors import InputError
from ..support.suggest import did_you_mean
from .captured import Captured, Job
from .gradients import require_no_gradient
from .ledger import Ledger
from .plans import Plans
from .settings import Settings
from .tracing import module_path

_carried = threading.local()
"""Its `ledger` has the tensors that this thread's last graph left for the next, at a break."""


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """For `torch.compile`. `options` are the keywords of `anfopt.compile`."""
    known = attrs.fields_dict(Settings)
    for name in (*(options or ()), *(["mode"] if mode else ())):
        if name not in known:
            hint = did_you_mean(name, known) or f"; its options are {', '.join(known)}"
            raise InputError(f"the anfopt backend has no option {name!r}{hint}")
    plans = Plans(Settings(**(options or {})))
    if plans.settings.max_memory:
        _allow_one_more_capture()
    captured = capture(graph, example_inputs)

    def run(*args: Any) -> Any:
        inputs = captured.inputs(args)
        require_no_gradient(inputs)
        ledger = vars(_carried).pop("ledger", None)
        if ledger is None or not ledger.holds_any(inputs):
            ledger = Ledger(plans.settings.max_memory)
        outputs = captured.run(Job(plans, ledger), args)
        if captured.ends_at_break:
            _carried.ledger = ledger
        return outputs

    return run


def capture(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Captured:
    """The graph that dynamo has just traced, with the guards that dynamo would leave out."""
    tracer = InstructionTranslator.current_tx().output
    modules = {
        variable.source: variable.value
        for variable in tracer.side_effects.id_to_variable.values()
        if isinstance(variable, UnspecializedNNModuleVariable) and variable.source
    }
    for source in modules:
        install_guard(AttrSource(source, "training").make_guard(GuardBuilder.CONSTANT_MATCH))
    for guard in list(tracer.guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:  # it checks nothing
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    examples = dict(zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    return Captured(graph, examples, _weights(examples, modules), _refusal(modules))


def _weights(examples: Mapping[fx.Node, Any], modules: Mapping[Source, Any]) -> dict[fx.Node, str]:
    """The tensors that modules hold, and loose parameters that are not what a layer acts on."""
    held = {
        id(value)
        for module in modules.values()
        for members in (vars(module), module._parameters, module._buffers)
        for value in members.values()
    }
    return {
        node: module_path(node.meta["grapharg"].source.name) or node.name
        for node, value in examples.items()
        if isinstance(value, torch.Tensor)
        if id(value) in held
        or (isinstance(value, nn.Parameter) and all(u.args[:1] != (node,) for u in node.users))
    }


def _refusal(modules: Mapping[Source, Any]) -> str | None:
    for source, module in modules.items():
        if module.training:
            path = module_path(source.name)
            subject = f"layer {path!r}" if path else type(module).__name__
            return f"anfopt is for inference, but {subject} is training: call .eval()"
    return None


def _allow_one_more_capture() -> None:
    """Past its limits dynamo runs a function in plain torch, where no budget holds."""
    current = CompileContext.current_compile_id()
    needed = ((current and current.frame_compile_id) or 0) + 2
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        entry = config._config[name]  # type: ignore[attr-defined]
        entry.default = max(entry.default, needed)  # for other threads
        if getattr(config, name) < needed:
            setattr(config, name, needed)
