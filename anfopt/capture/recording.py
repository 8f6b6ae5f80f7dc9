"""A dynamo graph at one call's sizes, with all that matters to its gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from ..errors import ModelError
from .conditions import Conditions
from .functions import applied, written_by
from .markers import Marking
from .tracing import DATA_ASSIGNMENTS, Replay, Trace, name_of, requires_grad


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

    @property
    def writes(self) -> list[tuple[int, int]]:
        """For each argument that changes, the place of its new value among the results of
        `function.differentiable`, and its own."""
        written = enumerate(sorted(self.function.written), self.function.result_count)
        return [*written, *((index, place) for place, index in self.updated.items())]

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
        self._follow_mode(node)
        if node.op == "output":
            return super().value(node)
        self._require_seen(node)
        read = () if self._modes[-1] else filter(requires_grad, node.all_input_nodes)
        originals = {each: self.env[each] for each in read}
        self.env |= {each: x.detach() for each, x in originals.items()}
        if name_of(node) == "autograd_function_apply":
            value = applied(node, *self._marking.current(self.fetch_args_kwargs_from_env(node)))
        elif name_of(node) == "tag_activation_checkpoint":
            value = super().value(node)
        else:
            with torch._C._EnableTorchFunction(), self._marking:
                value = super().value(node)
        self.env |= originals
        self._note(node, value)
        return value

    def _follow_mode(self, node: fx.Node) -> None:
        match name_of(node):
            case "_set_grad_enabled":
                self._modes[-1] = bool(node.args[0])
            case "_enter_inference_mode":
                self._modes.append(self._modes[-1] and not node.args[0])
            case "_exit_inference_mode":
                self._modes.pop()

    def _note(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor) and requires_grad(node):
            self._carrying[id(value.untyped_storage())] = value.untyped_storage()

    def _require_seen(self, node: fx.Node) -> None:
        """After a write that autograd does not see, the new value has the old one's gradient."""
        target, name = written_by(node), name_of(node)
        if target is None or not isinstance(x := self.env[target], torch.Tensor):
            return
        is_seen = self._modes[-1] and requires_grad(target) and name not in DATA_ASSIGNMENTS
        if not is_seen and id(x.untyped_storage()) in self._carrying:
            raise ModelError(
                f"anfopt cannot plan a gradient past {name}, which changes a tensor that requires "
                "one without autograd's knowledge"
            )
