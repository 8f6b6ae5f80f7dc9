"""A dynamo graph at one call's sizes, with all that matters to its gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from ..errors import ModelError
from .conditions import Conditions
from .markers import Marking
from .tracing import Replay, Trace, name_of, requires_grad

_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ipow", "imod", "ifloordiv", "setitem")


class TrainingTrace(Trace):
    """`with_gradients` is torch's grad mode where the graph starts.

    After the usual results come the new values of the arguments at the places `updated`.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Mapping[fx.Node, torch.Tensor],
        numbers: Mapping[fx.Node, Any],
        home: torch.device,
        conditions: Conditions | None,
        *,
        with_gradients: bool,
    ) -> None:
        self._with_gradients = with_gradients
        self.updated: dict[int, int] = {}
        """For each of those places, that of its value among the results."""
        super().__init__(graph, examples, numbers, home, conditions)

    def _replay(self, check: Callable[[fx.Node, Any], None] | None) -> Replay:
        return _Differentiable(self._graph, check, self._marking, self._with_gradients)

    def _run(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._marking = Marking(args)
        results = super()._run(*args)
        new = {
            i: self._marking.updated[id(x)]
            for i, x in enumerate(args)
            if id(x) in self._marking.updated
        }
        self.updated = {place: index for index, place in enumerate(new, len(results))}
        return *results, *new.values()


class _Differentiable(Replay):
    """A trace has no grad mode, so what is read without gradients is detached."""

    def __init__(
        self,
        graph: fx.GraphModule,
        check: Callable[[fx.Node, Any], None] | None,
        marking: Marking,
        with_gradients: bool,
    ) -> None:
        super().__init__(graph, check)
        self._marking, self._modes = marking, [with_gradients]
        self._carrying: dict[int, torch.UntypedStorage] = {}
        """The memory of the tensors that require gradients."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        for node, value in kwargs.get("initial_env", {}).items():
            self._note(node, value)
        return super().run(*args, **kwargs)

    def within(self, body: fx.GraphModule) -> Replay:
        return _Differentiable(body, None, self._marking, self._modes[-1])

    def value(self, node: fx.Node) -> Any:
        name = name_of(node)
        if name == "autograd_function_apply":
            raise ModelError("anfopt cannot plan the gradient of a custom autograd.Function")
        if name == "_set_grad_enabled":
            self._modes[-1] = bool(node.args[0])
        elif name == "_enter_inference_mode":
            self._modes.append(self._modes[-1] and not node.args[0])
        elif name == "_exit_inference_mode":
            self._modes.pop()
        if node.op == "output":
            return super().value(node)
        self._require_seen(node, name)
        constants = (
            {}
            if self._modes[-1]
            else {each: self.env[each] for each in node.all_input_nodes if requires_grad(each)}
        )
        self.env |= {each: x.detach() for each, x in constants.items()}
        if name == "tag_activation_checkpoint":
            value = super().value(node)
        else:
            with torch._C._EnableTorchFunction(), self._marking:
                value = super().value(node)
        self.env |= constants
        self._note(node, value)
        return value

    def _note(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor) and requires_grad(node):
            self._carrying[id(value.untyped_storage())] = value.untyped_storage()

    def _require_seen(self, node: fx.Node, name: str) -> None:
        """After a write that autograd does not see, the new value has the old one's gradient."""
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        target = node.kwargs.get("out") or ((writes or node.kwargs.get("inplace")) and node.args[0])
        if not isinstance(target, fx.Node) or not isinstance(x := self.env[target], torch.Tensor):
            return
        is_seen = (
            self._modes[-1] and requires_grad(target) and name not in ("shallow_copy_data_", "set_")
        )
        if not is_seen and id(x.untyped_storage()) in self._carrying:
            raise ModelError(
                f"anfopt cannot plan a gradient past {name}, which changes a tensor that requires "
                "one without autograd's knowledge"
            )
