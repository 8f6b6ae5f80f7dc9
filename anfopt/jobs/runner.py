"""One model and its settings, for any number of files."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from attrs import frozen
from torch import nn

from ..data import Sink, Source
from ..errors import InputError
from ..ir import AbstractScalar, AbstractTensor, FuncGraph
from ..pipeline.transfer import Progress
from ..signature.model import Signature
from ..support.suggest import did_you_mean
from .adapting import Adapted, adapted
from .models import Model, OtherSizes
from .modules import ModuleModel, input_names
from .planning import Planner
from .settings import Settings
from .targets import by_place, distinct, filled, sink_for


class Written(NamedTuple):
    """One output. `target` is the path or the array that holds it."""

    name: str
    target: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@frozen
class Computed:
    """Outputs that are complete, and do not show until their sinks are committed."""

    sinks: Sequence[Sink]
    written: Sequence[Written]

    def commit(self) -> None:
        with ExitStack() as stack:
            for sink in self.sinks:
                stack.callback(sink.abort)
            for sink in self.sinks:
                sink.commit()


class Runner:
    def __init__(self, model: FuncGraph | nn.Module, settings: Settings, planner: Planner) -> None:
        self.settings, self.planner, self._given = settings, planner, model
        self._model: Model | None = None
        if isinstance(model, FuncGraph):
            other_sizes = OtherSizes.TAKEN if settings.any_size else OtherSizes.OFFERED
            self._model = Model(model, planner.device, other_sizes)

    def named(self, sources: Mapping[str, Any]) -> dict[str, Any]:
        """By the names of the model's inputs. That of a lone input needs no name."""
        if isinstance(self._given, FuncGraph):
            return named_inputs(self._given, sources)
        names = input_names(self._given, list(sources))
        return _named(sources, names, names)

    def model(self, sources: Mapping[str, Source]) -> Model:
        """A module is captured for the first data that it meets."""
        if self._model is None:
            assert isinstance(self._given, nn.Module)
            self._model = ModuleModel(self._given, sources, self.settings, self.planner.device)
        return self._model

    @functools.cached_property
    def output_names(self) -> list[str]:
        assert self._model is not None
        return distinct(self._model.signature.output_names)

    def adapted(self, sources: Mapping[str, Source], targets: Mapping[int, Any]) -> Adapted:
        return adapted(self.model(sources), sources, targets, self.settings)

    def targets(self, sources: Mapping[str, Source], sinks: Mapping[str, Any]) -> dict[int, Any]:
        self.model(sources)
        return by_place(sinks, self.output_names)

    def compute(
        self,
        job: Adapted,
        targets: Mapping[int, Any],
        progress: Progress | None = None,
        reserved: int = 0,
    ) -> Computed:
        """`reserved` bytes of the budget are left to others. An output that is None has no sink."""
        with ExitStack() as undo:
            sinks: dict[int, Sink] = {}
            for index, (place, product) in enumerate(job.products.items()):
                if getattr(product.node.abstract, "is_static", False):
                    sinks[index] = sink_for(targets[place], product)
                    undo.callback(sinks[index].abort)
            streamer = self.planner.streamer(job.graph, job.key, reserved)
            values = streamer.run(job.inputs, sinks, progress)
            self.planner.note(streamer.report)
            computed = self.completed(job, targets, sinks, values, undo)
            undo.pop_all()
        return computed

    def completed(
        self,
        job: Adapted,
        targets: Mapping[int, Any],
        sinks: dict[int, Sink],
        values: Sequence[Any],
        undo: ExitStack,
    ) -> Computed:
        """With sinks for the `values` that had none, which `undo` aborts."""
        places = list(job.products)
        for index, value in enumerate(values):
            if index not in sinks and value is not None:
                sinks[index] = filled(targets[places[index]], value)
                undo.callback(sinks[index].abort)
        if not sinks:
            raise InputError("the model's only output is None: there is nothing to write")
        written = [
            Written(
                self.output_names[places[index]], targets[places[index]], sink.shape, sink.dtype
            )
            for index, sink in sorted(sinks.items())
        ]
        return Computed(list(sinks.values()), written)


def input_choices(graph: FuncGraph) -> tuple[list[str], list[str]]:
    """The inputs that may be given, and those that must: the others were fixed at export."""
    names = [
        p.name for p in graph.parameters if isinstance(p.abstract, AbstractTensor | AbstractScalar)
    ]
    constants = Signature.of(graph).constants
    return names, [name for name in names if name not in constants]


def named_inputs(graph: FuncGraph, sources: Mapping[str, Any]) -> dict[str, Any]:
    for parameter in graph.parameters:
        if "{" in getattr(parameter.abstract, "name", ""):  # the text of an ONNX type
            raise InputError(
                f"input {parameter.name!r} is no tensor of numbers, so no file can give it: "
                "call the model through anfopt.to_module"
            )
    return _named(sources, *input_choices(graph))


def _named(
    sources: Mapping[str, Any], names: Sequence[str], needed: Sequence[str]
) -> dict[str, Any]:
    found = dict(sources)
    if "" in found:
        if len(needed) != 1:
            raise InputError(
                f"--input {found['']} does not say which input it is for: write NAME=FILE; "
                f"the model's inputs are {', '.join(needed) or 'all fixed'}"
            )
        if needed[0] in found:
            raise InputError(f"--input {needed[0]!r} is given twice")
        found[needed[0]] = found.pop("")
    for name in found:
        if name not in names:
            hint = did_you_mean(name, names) or f"; its inputs are {', '.join(names)}"
            raise InputError(f"the model has no input {name!r}{hint}")
    if missing := [f"--input {name}=FILE" for name in needed if name not in found]:
        raise InputError(f"an input is missing: pass {' '.join(missing)}")
    return {name: found[name] for name in names if name in found}
