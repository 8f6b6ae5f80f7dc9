"""How a plugin says what its torch operator reads. The pass `apply_declarations` takes it up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from ..ir import AbstractTensor, as_tensor
from ..ir.errors import DeclarationError, IRError
from .custom import (
    REGION_RULES,
    Arguments,
    Custom,
    CustomPointwise,
    CustomWindow,
    RegionRule,
    places,
)
from .foreign import Foreign, resolve

T = TypeVar("T")
PerCall: TypeAlias = T | Callable[[Arguments], T]
Padding: TypeAlias = int | Sequence[int | tuple[int, int]]

_Reader: TypeAlias = Callable[[Foreign, Sequence[AbstractTensor], AbstractTensor], Custom]
"""From a call without a shape, its operands and its result."""

DECLARED: dict[Any, _Reader] = {}
"""By torch's own object for the operator, so that one defined anew is not declared yet."""


def declare_pointwise(operator: Any) -> None:
    """Each element of the result comes from the same element of each broadcast tensor argument.

    `operator` is a `torch.library.custom_op`, one of `torch.ops`, or a name such as "mylib::snake".
    """
    _declare(operator, lambda call, operands, result: CustomPointwise(call))


def declare_window(
    operator: Any,
    kernel: PerCall[Sequence[int]],
    *,
    stride: PerCall[int | Sequence[int]] = 1,
    padding: PerCall[Padding] | None = None,
    over: str | Sequence[str] | None = None,
) -> None:
    """Each place of the result comes from all channels of a window, as in a convolution.

    `kernel` is the window's whole span along each of the last axes. `padding` is what the operator
    itself adds, in any mode but circular: a number or (before, after) for each axis, and by default
    `kernel // 2`. Each may be a function of the call's arguments by name. `over` names the tensor
    arguments that the window slides over, by default the first. The others are read whole.
    """

    def read(call: Foreign, operands: Sequence[AbstractTensor], result: AbstractTensor) -> Custom:
        arguments = call.named(operands)
        given = (each(arguments) if callable(each) else each for each in (kernel, stride, padding))
        window = _window(*given)
        names = [over] if isinstance(over, str) else over
        slid = tuple(i for name in names for i in places(call, name)) if names else (0,)
        x, channel = operands[slid[0]], -len(window[0]) - 1
        keeps_channels = x.dims[channel:][:1] == result.dims[channel:][:1] or x.rank < -channel
        channels = None if keeps_channels else result.dims[channel]
        # An operand with a row for each sample, such as a style, would have to be cut too.
        others = [each for i, each in enumerate(operands) if i not in slid]
        shares_batch = any(each.dims[:1] == x.dims[:1] for each in others)
        same_batch = len({operands[i].dims[:channel] for i in slid}) == 1
        channels = channels if isinstance(channels, int) else None
        return CustomWindow(call, *window, slid, channels, same_batch and not shares_batch)

    if not any(map(callable, (kernel, stride, padding))):
        _window(kernel, stride, padding)
    _declare(operator, read)


def declare_region(operator: Any) -> Callable[[RegionRule], RegionRule]:
    """Decorates a whole region rule: `rule(arguments, axis, lo, hi)` gives the Excerpt from which
    the operator makes rows `[lo, hi)` along `axis` of its result, or None to refuse the axis."""

    def register(rule: RegionRule) -> RegionRule:
        _declare(operator, lambda call, operands, result: Custom(call))
        REGION_RULES[".".join(named(operator))] = rule
        return rule

    return register


def is_declared(op: object) -> bool:
    return bool(DECLARED) and isinstance(op, Foreign) and op.function in DECLARED


def declared(op: Foreign, operands: Sequence[AbstractTensor]) -> Custom:
    """What its declaration makes of a call. Any error of the plugin's code is passed on."""
    result = as_tensor(op.result)
    call = attrs.evolve(op, result=AbstractTensor(result.dtype, None))
    return DECLARED[op.function](call, operands, result)


def named(operator: Any) -> tuple[str, str]:
    """The domain and the name, as a Foreign has them."""
    operator = getattr(operator, "_opoverload", operator)  # of a decorated function
    domain, _, name = str(operator).replace("::", ".").partition(".")
    return domain, name if "." in name else f"{name}.default"


def _declare(operator: Any, read: _Reader) -> None:
    resolve.cache_clear()  # a notebook may have defined the operator anew
    domain, name = named(operator)
    try:
        function = resolve(domain, name)
    except IRError:
        raise DeclarationError(f"cannot declare {operator!r}: define the operator first") from None
    schema = getattr(function, "_schema", None)
    results = [(str(each.type), each.alias_info) for each in schema.returns] if schema else []
    if schema is None or schema.is_mutable or results != [("Tensor", None)]:
        raise DeclarationError(
            f"cannot declare {domain}.{name}: it must return one new tensor, and write to none"
        )
    DECLARED[function] = read


def _window(kernel: Any, stride: Any, padding: Any) -> tuple[Any, Any, Any]:
    """The kernel, the stride and the pads, each with an item for every axis."""
    if not isinstance(kernel, Sequence) or not 1 <= len(kernel) <= 3:
        raise DeclarationError(f"kernel must have 1 to 3 spans, as in (3, 3), not {kernel!r}")

    def per_axis(name: str, value: Any) -> tuple[Any, ...]:
        items = tuple(value) if isinstance(value, Sequence) else (value,) * len(kernel)
        if len(items) != len(kernel):
            raise DeclarationError(f"{name} {value!r} does not suit the kernel {kernel!r}")
        return items

    strides = per_axis("stride", stride)
    if not all(type(n) is int and n > 0 for n in (*kernel, *strides)):
        raise DeclarationError(f"kernel {kernel!r} and stride {stride!r} must be positive ints")
    amounts = [n // 2 for n in kernel] if padding is None else per_axis("padding", padding)
    pads = tuple(tuple(n) if isinstance(n, Sequence) else (n, n) for n in amounts)
    for span, pair in zip(kernel, pads, strict=True):
        if len(pair) != 2 or not all(type(n) is int and 0 <= n < span for n in pair):
            raise DeclarationError(f"padding {padding!r} must be ints below the kernel {kernel!r}")
    return tuple(kernel), strides, pads
