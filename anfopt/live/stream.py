"""`anfopt.stream`, and the state of one stream."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import nn

from .. import formats
from ..errors import InputError
from ..ir import AbstractTensor, FuncGraph, to_text
from ..ir.abstract import described
from ..ir.fingerprint import fingerprint
from ..ops.base import put
from ..pipeline.arguments import default_device
from ..pipeline.plugins import Files, run_files
from ..signature.model import Signature
from ..support.internals import needing_torch, without_autocast
from ..support.progress import doing
from ..support.recent import Recent
from ..support.sizes import Size, parse_budget
from .lengths import Lengths
from .models import Model
from .plan import Plan, Step

_RECENT = 6
"""How many pushes decide which lengths are usual."""

_MOST_REPEATED = 16
"""How many of its steps a stream keeps the memory of."""

_plans = weakref.WeakValueDictionary[Hashable, Plan]()
"""Those in use, by all that they depend on."""
_planning = threading.Lock()


@needing_torch()
def stream(
    model: nn.Module | FuncGraph | formats.StrPath,
    example: torch.Tensor | Sequence[Any],
    axis: int | Sequence[int | None] = -1,
    *,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    plugins: Files = None,
    trust: bool = False,
) -> Stream:
    """Run `model` on a recording that comes in chunks along `axis`.

    `example` is an input, or a tuple of them: it gives the other extents, and chunks of its length
    are tuned for at once. For a tuple `axis` may be one too, with None for an input that stays as
    it is in the example. `max_memory` bounds the working memory, with the rows that are kept.
    Raises ModelError, naming the layer, if the model needs the whole recording.
    """
    budget, place = parse_budget(max_memory), default_device(device)
    inputs = list(example) if isinstance(example, tuple | list) else [example]
    axes = _time_axes(inputs, axis)
    run_files(plugins)
    with _planning, doing("Planning the stream"), torch.inference_mode(False), torch.no_grad():
        lengths = Lengths(Model(_source(model, inputs, trust), inputs, axes))
        graphs = fingerprint(lengths.timeline.graph), to_text(lengths.model.graph)
        key = *graphs, *axes, budget, place
        plan = _plans[key] = _plans.get(key) or Plan(lengths, place, budget)
        return Stream(plan, inputs)


class Stream:
    """One recording on its way through a model. Use it from one thread at a time.

    Its copies go on from the same place, and share the plan and the weights.
    """

    def __init__(self, plan: Plan, example: Sequence[Any]) -> None:
        self._plan, self._axes, self._units = plan, plan.model.axes, plan.model.units
        self._device, timeline = plan.device.place, plan.timeline
        self._fixed = {
            place: x.detach().to(self._device, copy=True) if isinstance(x, torch.Tensor) else x
            for place, x in enumerate(example)
            if place not in self._axes
        }
        self._signature = Signature.of(timeline.graph)
        self._outputs = [(y.tensor, timeline.growing[y].axis) for y in timeline.graph.outputs]
        self._repeated = Recent[Callable[[list[Any]], Sequence[Any]]](_MOST_REPEATED)
        self.reset()
        first, axis = next(iter(self._axes.items()))
        usual = example[first].shape[axis] // self._units[first]
        self._recent: tuple[int, ...] = (usual,) * _RECENT
        plan.prepare(usual)

    @property
    def delay(self) -> int:
        """After `n` rows of the first input, the output of at least `n - delay` has been given."""
        return max(self._plan.delay, 0) * next(iter(self._units.values()))

    def reset(self) -> None:
        """Forget the recording, and start a new one."""
        self._position, self._state, self._stopped = 0, list[torch.Tensor](), ""
        self._waiting = [
            self._empty(self._plan.model.types[i], a, 0) for i, a in self._axes.items()
        ]
        """The ticks that have come since `_position`. They determine no further row."""

    def push(self, *chunks: torch.Tensor) -> Any:
        """Take the next rows of each streamed input, and give every output row now determined."""
        self._require_running()
        plan, ticks = self._plan, self._ticks(chunks)
        with torch.no_grad(), without_autocast():
            inputs = [
                torch.cat([old, new.to(self._device)], axis) if old.shape[axis] else new
                for old, new, axis in zip(self._waiting, chunks, self._axes.values(), strict=True)
            ]
            start = self._position
            end = start + self._ticks(self._waiting) + ticks
            # Even while no row is due, no more than a step's worth waits.
            goal = max(plan.due(end), end - (end - start) % plan.longest)
            rows = [b - a for a, b in zip(plan.given(start), plan.given(goal), strict=True)]
            outputs, state = self._run(plan.steps(start, goal, self._recent), inputs, rows)
            rest = self._cut(inputs, goal - start, end - goal)
            self._position, self._state, self._waiting = goal, state, [x.clone() for x in rest]
        self._recent = (
            (goal - start, *self._recent[: _RECENT - 1]) if goal > start else self._recent
        )
        self._stopped = ""
        return outputs

    def flush(self) -> Any:
        """End the recording, and give the remaining rows of the output."""
        self._require_running()
        length = self._position + self._ticks(self._waiting)
        steps = self._plan.rest(self._position, length) if length else []
        rows = [sum(step.rows[i] for step in steps) for i in range(len(self._outputs))]
        with torch.no_grad(), without_autocast():
            outputs, _ = self._run(steps, self._waiting, rows)
        self.reset()
        self._stopped = "has been flushed"
        return outputs

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._state, other._repeated = [x.clone() for x in self._state], Recent(_MOST_REPEATED)
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)

    def _require_running(self) -> None:
        if self._stopped:
            raise InputError(f"the stream {self._stopped}: call reset() to start a new recording")

    def _ticks(self, chunks: Sequence[Any]) -> int:
        """Raises InputError unless the chunks suit the model."""
        if len(chunks) != len(self._axes):
            raise InputError(f"push takes {len(self._axes)} chunks, not {len(chunks)}")
        counts = set()
        for x, (place, axis) in zip(chunks, self._axes.items(), strict=True):
            like = self._plan.model.types[place]
            is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta
            fits = is_dense and x.dtype == like.dtype and x.dim() == like.rank
            if not fits or put(x.shape, axis, 0) != put(like.sizes, axis, 0):
                got = described(AbstractTensor.of(x)) if is_dense else f"this {type(x).__name__}"
                raise InputError(
                    f"a chunk of {self._signature.parameters[place].name!r} must be a dense "
                    f"tensor of {described(like.resized(axis, None))}, not {got}"
                )
            counts.add(divmod(x.shape[axis], self._units[place]))
        (ticks, rest), *others = counts
        if rest or others:
            units = " and ".join(map(str, self._units.values()))
            raise InputError(f"the chunks must last equally long: a multiple of {units} rows")
        return int(ticks)

    def _run(
        self, steps: Iterable[Step], inputs: Sequence[torch.Tensor], rows: Sequence[int]
    ) -> tuple[Any, list[torch.Tensor]]:
        """The outputs, which have these `rows`, and the next state."""
        outputs = [self._empty(*each, n) for each, n in zip(self._outputs, rows, strict=True)]
        state, taken, written = self._state, 0, [0] * len(outputs)
        self._state, self._stopped = [], "was interrupted in the middle of a chunk"
        for step in steps:
            chunks = self._cut(inputs, taken, step.ticks) if step.ticks else []
            given = self._fixed | dict(zip(self._axes, chunks, strict=False))
            state = self._stepped(step, [*(given[place] for place in sorted(given)), *state])
            taken += step.ticks
            for index, count in enumerate(step.rows):
                if count:
                    axis = self._outputs[index][1]
                    outputs[index].narrow(axis, written[index], count).copy_(state.pop(0))
                    written[index] += count
        return self._signature.unflatten_outputs(outputs), state

    def _stepped(self, step: Step, args: list[Any]) -> list[torch.Tensor]:
        program = self._plan.program(step)
        if program is step.small:
            made = self._repeated.get(program, lambda: self._plan.device.repeated(program))(args)
        else:
            made = program.run(args)
        return [made] if isinstance(made, torch.Tensor) else list(made)

    def _cut(self, inputs: Sequence[torch.Tensor], start: int, ticks: int) -> list[torch.Tensor]:
        each = zip(inputs, self._axes.values(), self._units.values(), strict=True)
        return [x.narrow(axis, start * n, ticks * n).to(self._device) for x, axis, n in each]

    def _empty(self, like: AbstractTensor, axis: int, rows: int) -> torch.Tensor:
        return self._plan.device.allocate(like.resized(axis, rows))


def _time_axes(inputs: Sequence[Any], axis: Any) -> list[int | None]:
    """The axis of each input, counted from the first. One number is for every tensor."""
    tensors = [isinstance(x, torch.Tensor) for x in inputs]
    axes = axis if isinstance(axis, tuple | list) else [axis if t else None for t in tensors]
    if not any(tensors):
        raise InputError("the example must be a tensor, or a tuple of the model's inputs")
    if len(axes) != len(inputs) or all(each is None for each in axes):
        raise InputError(f"axis must be a number, or have one for some of the {len(inputs)} inputs")
    for place, (x, each) in enumerate(zip(inputs, axes, strict=True)):
        rank = x.dim() if tensors[place] else 0
        if each is not None and (type(each) is not int or not -rank <= each < rank):
            raise InputError(f"input {place} of the example has no axis {each!r}")
    return [each if each is None else each % x.dim() for x, each in zip(inputs, axes, strict=True)]


def _source(model: object, inputs: Sequence[Any], trust: bool) -> nn.Module | FuncGraph:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, str | os.PathLike):
        model = formats.load(model, trust=trust)
    if not isinstance(model, FuncGraph):
        raise InputError(f"expected a module, a graph or a path, not a {type(model).__name__}")
    if len(inputs) != len(model.parameters):
        raise InputError(f"the model takes {len(model.parameters)} inputs, not {len(inputs)}")
    for parameter, x in zip(model.parameters, inputs, strict=True):
        dtype = getattr(parameter.abstract, "dtype", None)
        if dtype != getattr(x, "dtype", None):
            raise InputError(f"input {parameter.name!r} must be {described(parameter.abstract)}")
    return model
