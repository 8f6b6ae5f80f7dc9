"""A planned call as one node of autograd's graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import fx

from ..errors import InputError
from .tracing import requires_grad

Gradients: TypeAlias = Sequence[torch.Tensor | None]

Backward: TypeAlias = Callable[[Gradients], Gradients]
"""From the gradients of a graph's results, those of its arguments."""


class GradientError(InputError, RuntimeError):
    """A backward pass is refused. Where eager torch refuses one, that is a RuntimeError."""


class Saved:
    """The arguments of a call, as a backward pass is to find them.

    Those at the places `changed` are copied, since the call itself writes to them. `names` has
    what to call the others, if someone else does.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], changed: Collection[int], names: Mapping[int, str]
    ) -> None:
        self.values = [
            x.detach().clone() if i in changed else x.detach() for i, x in enumerate(tensors)
        ]
        self.trained = frozenset(i for i, x in enumerate(tensors) if x.requires_grad)
        watched = ((name, self.values[place]) for place, name in names.items())
        self._versions = [(name, x, x._version) for name, x in watched if not x.is_inference()]
        self._inner: list[tuple[weakref.ref[torch.Tensor], Any]] = []

    def watch(self, inner: Iterable[torch.Tensor]) -> None:
        """Autograd sees only the part of an inner output's gradient that comes from outside."""
        for output in filter(lambda y: y.requires_grad, inner):
            with output.register_hook(lambda _: None):  # this makes the table of its hooks
                self._inner.append((weakref.ref(output), output._backward_hooks))

    def require_unobserved(self) -> None:
        if any(hooks or getattr(output(), "retains_grad", False) for output, hooks in self._inner):
            raise GradientError(
                "a hook or retain_grad asks for the gradient of a tensor that the compiled model "
                "also computes on, which anfopt never has whole: compile the parts before and "
                "after that tensor separately"
            )

    def require_unchanged(self) -> None:
        for name, tensor, version in self._versions:
            if tensor._version != version:
                raise GradientError(
                    f"{name} was modified by an inplace operation between the forward and the "
                    "backward pass, which computes from it again: change it after backward, or "
                    "pass a copy"
                )


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, saved: Saved, backward: Backward, results: dict[int, Any], *trained: Any
    ) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        context.saved, context.go_back, context.places = saved, backward, list(results)
        return tuple(results.values())

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, backward = context.saved, context.go_back
        if torch.is_grad_enabled():
            raise GradientError(
                "anfopt cannot take a second derivative, which create_graph=True asks for: "
                "call the original module for that term"
            )
        if saved is None:
            raise GradientError(
                "trying to backward through the graph a second time, after its tensors have been "
                "freed: give the first backward pass retain_graph=True"
            )
        saved.require_unchanged()
        saved.require_unobserved()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            context.saved = context.go_back = None
        by_place = dict(zip(context.places, given, strict=True))
        found = backward([by_place.get(place) for place in range(max(by_place) + 1)])
        return None, None, None, *(found[place] for place in sorted(saved.trained))


def attached(
    results: Sequence[Any],
    wanted: Collection[int],
    tensors: Sequence[torch.Tensor],
    saved: Saved,
    backward: Backward,
) -> list[Any]:
    """`results`, of which those at the places `wanted` now lead back to `tensors`."""
    chosen = {place: results[place] for place in sorted(wanted)}
    with torch.enable_grad():
        made = _Call.apply(saved, backward, chosen, *(tensors[i] for i in sorted(saved.trained)))
    chosen = dict(zip(chosen, made, strict=True))
    return [chosen.get(place, result) for place, result in enumerate(results)]


def inner_outputs(outputs: Sequence[Any]) -> list[int]:
    """The places of those outputs of dynamo's graph that get a gradient from another one too."""

    def base(node: fx.Node) -> int:
        x = node.meta["example_value"]
        return id(x if x._base is None else x._base)

    ends = {i: y for i, y in enumerate(outputs) if isinstance(y, fx.Node) and requires_grad(y)}
    inner: set[fx.Node] = set()
    for end in ends.values():
        before, stack = {end}, [end]
        while stack:
            stack += (new := set(stack.pop().all_input_nodes) - before)
            before |= new
        inner.update(y for y in ends.values() if y in before and base(y) != base(end))
    return [place for place, end in ends.items() if end in inner and end.op != "placeholder"]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise GradientError(
            "a backward pass reached an input that the model changed in place, and the budget "
            "had no room for a copy of it"
        )


def bar_backward(result: torch.Tensor) -> None:
    """Make `result` require a gradient, as it does in eager torch, and raise if it gets one."""
    with torch.enable_grad():
        _NoGradient.apply(result, torch.empty(0, device="cpu", requires_grad=True))
