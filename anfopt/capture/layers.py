"""Torch's standard layers as single calls in dynamo's graph.

To follow a convolution, dynamo interprets two methods and guards a dozen attributes one by one.
A layer that nothing has been done to is a function of its input, its weights and its settings.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, UnspecializedParamBufferSource
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable, record_nn_module_stack
from torch._guards import Guard, Source

_NAMES = """
    Conv{n}d ConvTranspose{n}d Linear BatchNorm{n}d InstanceNorm{n}d GroupNorm LayerNorm
    AvgPool{n}d MaxPool{n}d AdaptiveAvgPool{n}d Upsample PixelShuffle Dropout Dropout{n}d Identity
    ReflectionPad{n}d ZeroPad{n}d ELU GELU Hardsigmoid Hardswish LeakyReLU Mish PReLU ReLU ReLU6
    Sigmoid SiLU Tanh
"""
_STANDARD = {getattr(nn, name.format(n=n)) for name in _NAMES.split() for n in (1, 2, 3)}

WITH_MODES = nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd
"""Those of them that compute something else in training mode."""

_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_HOLDERS = ("_parameters", "_buffers")
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOKS = (*_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
_OWN = vars(nn.Module()).keys() - {"training"}
_PADDING = "_reversed_padding_repeated_twice"
"""A list, but one that only a convolution's constructor writes."""
_CALL = nn.Module.__call__, nn.Module._call_impl


@contextlib.contextmanager
def whole_layers() -> Iterator[None]:
    """Around dynamo's conversion of one frame, which holds its lock."""
    follow = UnspecializedNNModuleVariable.call_function
    is_intact: Callable[[Any], bool] = functools.cache(_is_intact)

    def call(layer: Any, tx: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        kind = type(layer.value)
        if kind in _STANDARD and is_intact(kind) and _is_untouched(layer, tx):
            is_plain = len(args) == 1 and not kwargs and type(args[0].realize()) is TensorVariable
            if is_plain and not tx.symbolic_torch_function_state.in_torch_function_mode():
                return _called(layer, tx, args[0])
        return follow(layer, tx, args, kwargs)  # type: ignore[arg-type]

    with mock.patch.object(UnspecializedNNModuleVariable, "call_function", call):
        yield


def _is_intact(kind: type[nn.Module]) -> bool:
    """Whether the class has only torch's own methods, and no hook applies to all modules."""
    members = (value for base in kind.__mro__[:-2] for value in vars(base).values())
    return (
        (kind.__call__, kind._call_impl) == _CALL
        and all(
            member.__globals__["__name__"].startswith("torch.nn.modules.")
            if isinstance(member, types.FunctionType)
            else not callable(member)
            for member in members
        )
        and not any(global_hooks())
    )


def _hooks() -> Sequence[str]:
    """The kinds that matter in torch's grad mode, which dynamo guards."""
    return _HOOKS if torch.is_grad_enabled() else _FORWARD_HOOKS


def global_hooks() -> list[Any]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _hooks()]


def _is_untouched(layer: Any, tx: Any) -> bool:
    """Whether it has no hooks and no odd attribute, and the call so far has not written to it."""
    module, effects = layer.value, tx.output.side_effects
    members = vars(module)
    parts = (module, members, *(members[name] for name in (*_HOLDERS, *_HOOKS)), *global_hooks())
    return bool(
        layer.source
        and not any(members[name] for name in _hooks())
        and not getattr(module, "return_indices", False)
        and all(_is_constant(x) or name == _PADDING for name, x in _settings(module).items())
        and all(type(x) in (torch.Tensor, nn.Parameter, type(None)) for x in _held(module).values())
        and not any(part in effects and effects.is_modified(effects[part]) for part in parts)
    )


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _OWN}


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in (bool, int, float, str, type(None))


def _held(module: nn.Module) -> dict[tuple[str, str], torch.Tensor | None]:
    members = vars(module)
    return {
        (holder, name): members[holder][name]
        for holder in _HOLDERS
        for name in (*_WEIGHTS, *["num_batches_tracked"] * module.training)
        if name in members[holder]
    }


def _called(layer: Any, tx: Any, x: VariableTracker) -> Any:
    module, source = layer.value, layer.source
    weights = {}
    for (holder, name), value in _held(module).items():
        place = DictGetItemSource(UnspecializedParamBufferSource(source, holder), name)
        weights[name] = VariableTracker.build(tx, value, place).realize().as_proxy()
    settings = _settings(module)
    _guard(source, settings, len(vars(module)))
    function = _function(type(module), settings, tuple(weights))
    with record_nn_module_stack(str(id(module)), layer.get_nn_module_stack_source(), tx, module):
        operands = x.as_proxy(), *weights.values()
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", function, operands, {}))


def _guard(source: Source, settings: Mapping[str, Any], count: int) -> None:
    items = settings.items()

    def holds(module: nn.Module) -> bool:
        members = vars(module)
        return len(members) == count and items <= members.items()

    def same_settings(builder: GuardBuilder, guard: Guard) -> None:
        reason = f"the attributes of {source.name} have not changed"
        builder.get_guard_manager(guard).add_lambda_guard(holds, [reason], None)

    install_guard(source.make_guard(same_settings))
    for name in _hooks():
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _function(
    kind: type[nn.Module], settings: Mapping[str, Any], names: Sequence[str]
) -> Callable[..., Any]:
    def function(x: torch.Tensor, *weights: torch.Tensor | None) -> Any:
        layer = object.__new__(kind)
        vars(layer).update(settings, **dict(zip(names, weights, strict=True)))
        is_counting = isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
        if is_counting and layer.momentum is None and layer.track_running_stats:
            return _with_cumulative_average(layer, x)
        return layer.forward(x)

    function.__name__ = function.__qualname__ = kind.__name__.lower()
    return function


def _with_cumulative_average(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """Torch reads the count of batches as a Python number, which would break the graph."""
    norm._check_input_dim(x)
    running = norm.running_mean, norm.running_var
    own = [torch.zeros_like(each) for each in running]
    y = nn.functional.batch_norm(x, own[0], own[1], norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    for old, new in zip(running, own, strict=True):
        old.lerp_(new, count.to(old.dtype).reciprocal())
    return y
