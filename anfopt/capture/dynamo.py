"""What anfopt must know of dynamo's own workings: what it saw, and what it does not guard."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._guards import CompileContext, Guard, Source

from .captured import Captured
from .layers import WITH_MODES, global_hooks
from .tracing import module_path
from .unsized import take_conditions

_TORCH = str(Path(torch.__file__).parent)


def capture(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Captured:
    """The graph that dynamo has just traced, with the guards that dynamo would leave out."""
    tracer = InstructionTranslator.current_tx().output
    objects = {
        variable.source: variable.value
        for variable in tracer.side_effects.id_to_variable.values()
        if isinstance(variable, UserDefinedObjectVariable) and variable.source
    }
    modules = {source: value for source, value in objects.items() if isinstance(value, nn.Module)}
    is_training = _is_training(modules, {guard.originating_source for guard in tracer.guards})
    for source in modules:
        install_guard(AttrSource(source, "training").make_guard(GuardBuilder.CONSTANT_MATCH))
    for guard in list(tracer.guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:  # it checks nothing
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    if objects:
        reason = "no method of a class and no global hook has changed"
        guard_on(_code_is_unchanged(map(type, objects.values())), reason)
    conditions = take_conditions(tracer, graph, example_inputs)
    examples = dict(zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    return Captured(graph, examples, _weights(examples, modules), is_training, conditions)


def guard_on(holds: Callable[[], bool], reason: str) -> None:
    """Make the graph that dynamo is capturing serve a call only while `holds`."""

    def add(builder: GuardBuilder, guard: Guard) -> None:
        # Under an object's own guards it would be skipped while the object is unchanged.
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [reason], None)

    install_guard(GlobalStateSource().make_guard(add))


def _code_is_unchanged(classes: Iterable[type]) -> Callable[[], bool]:
    """It fails once a method of these classes is replaced, or the hooks of all modules change."""
    bases = {base for cls in classes for base in cls.__mro__} - set(nn.Module.__mro__)
    methods = [
        (vars(base), [name for name, value in vars(base).items() if hasattr(value, "__get__")])
        for base in bases
    ]
    hooks = global_hooks()

    def present() -> tuple[list[int], list[object]]:
        found = [members.get(name) for members, names in methods for name in names]
        sizes = [len(members) for members, _ in methods]
        return [*sizes, *itertools.chain(*hooks)], found

    numbers, functions = present()

    def holds() -> bool:
        now = present()
        return now[0] == numbers and all(map(operator.is_, now[1], functions))

    return holds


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


def _is_training(modules: Mapping[Source, Any], read: Collection[Source]) -> bool:
    """Whether the model is in training mode, or a layer whose code asks for its mode.

    Any other layer computes the same in both modes. A module from an export has no mode.
    """
    inner = {id(child) for module in modules.values() for child in module.children()}
    for source, module in modules.items():
        is_model = id(module) not in inner and next(module.parameters(), None) is not None
        asks = isinstance(module, WITH_MODES) or AttrSource(source, "training") in read
        if module.training and (is_model or asks) and not isinstance(module, fx.GraphModule):
            return True
    return False


def skipped_caller() -> str | None:
    """A function within this `torch.compile` that dynamo has left to plain torch, if it is one of
    those that led here. A graph break in a loop does that."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name != "compile_wrapper":
        code = frame.f_code
        may_compute = not code.co_filename.startswith(_TORCH) or code.co_name == "forward"
        if may_compute and code not in orig_code_map:
            return code.co_qualname
        frame = frame.f_back
    return None


def allow_one_more_capture() -> None:
    """Past its limits dynamo runs a function in plain torch, where no budget holds."""
    current = CompileContext.current_compile_id()
    needed = ((current and current.frame_compile_id) or 0) + 2
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        entry = config._config[name]  # type: ignore[attr-defined]
        entry.default = max(entry.default, needed)  # for other threads
        if getattr(config, name) < needed:
            setattr(config, name, needed)
