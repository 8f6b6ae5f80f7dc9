"""A torch module as a model: exported once, with dynamic sizes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from ..data import Source
from ..errors import InputError
from ..formats.pt2.modules import exported, fakes_for, require_eval
from ..ir import AbstractTensor, FuncGraph
from ..pipeline.sizes import Sizes
from ..runtime.module import MAX_SIZES
from ..support.progress import doing
from .feeding import feed_of
from .layouts import Layout
from .models import Model
from .nodes import torch_type
from .settings import Settings

_SIDES = {1: 1 << 14, 2: 256, 3: 64}
"""By the number of spatial axes, an extent that most models take."""


class ModuleModel(Model):
    """An export holds for the sizes at which the module's Python takes the same branches. A size
    that it rules out and the module takes gets an export of its own."""

    def __init__(
        self, module: nn.Module, sources: Mapping[str, Source], settings: Settings, device: str
    ) -> None:
        require_eval(module, with_root=True)
        self._module, self._others = module, list[Model]()
        weights = [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
        dtype = weights[0].dtype if weights else torch.float32
        failures: list[Exception] = []
        for layouts in _layouts(module, sources, settings):
            self._layouts = layouts
            self._dtypes = {
                name: dtype if layouts[name].spatial else _own_type(source, dtype)
                for name, source in sources.items()
            }
            shapes = {name: _example(layout) for name, layout in layouts.items()}
            own = _shapes(layouts, sources, settings)
            for each in filter(None, (shapes, own)):
                if (failure := self._failure(each)) is None:
                    super().__init__(self._exported(each), device)
                    return
                failures.append(failure)
        cause = str(failures[0]).strip().partition("\n")[0]
        raise InputError(
            f"{type(module).__name__} takes no layout that was tried for this data ({cause}): "
            "name the axes with `axes`, or pass a graph from anfopt.from_torch"
        ) from failures[0]

    def layout(self, name: str, count: int | None, rank: int) -> Layout:
        return self._layouts[name]

    def at(self, shapes: Sizes) -> FuncGraph:
        for other in self._others:
            with contextlib.suppress(InputError):
                return other.at(shapes)
        try:
            return super().at(shapes)
        except InputError:
            if self._failure(shapes):
                raise
        self._others.append(Model(self._exported(shapes), self._device))
        del self._others[:-MAX_SIZES]
        return self._others[-1].at(shapes)

    def _inputs(self, shapes: Sizes) -> dict[str, AbstractTensor]:
        return {name: AbstractTensor(self._dtypes[name], tuple(shapes[name])) for name in shapes}

    def _failure(self, shapes: Sizes) -> Exception | None:
        """What the module raises for these sizes. What it asks of values is the export's affair."""
        from torch._subclasses import fake_tensor

        mode, inputs = fakes_for(self._module, self._inputs(shapes))
        quiet, fake_tensor.log.disabled = fake_tensor.log.disabled, True
        try:
            with mode, torch.no_grad(), _restored(self._module):
                self._module(*inputs.values()) if len(inputs) == 1 else self._module(**inputs)
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            return None
        except Exception as error:
            return error
        finally:
            fake_tensor.log.disabled = quiet
        return None

    @doing("Capturing the model")
    def _exported(self, shapes: Sizes) -> FuncGraph:
        inputs = self._inputs(shapes)
        free = {name: self._layouts[name].spatial for name in inputs}
        if len(inputs) == 1:
            graph = exported(self._module, [*inputs.values()], dict(enumerate(free.values())))
        else:
            graph = exported(self._module, inputs, free)
        return _named(graph, list(inputs))


def input_names(module: nn.Module, given: Sequence[str]) -> list[str]:
    """The arguments of `forward` that have no default, and those of `given` that it has."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named if p.default is p.empty or p.name in given]
    return names or [name or "input" for name in given] or ["input"]


def _named(graph: FuncGraph, names: Sequence[str]) -> FuncGraph:
    """Torch renames some arguments, such as those of `*args`."""
    if [p.name for p in graph.parameters] != list(names) and len(names) == len(graph.parameters):
        signature = graph.attrs["signature"]
        for parameter, name in zip(graph.parameters, names, strict=True):
            old, new = f"{parameter.name}.shape[", f"{name}.shape["
            signature["guards"] = [text.replace(old, new) for text in signature.get("guards", ())]
            parameter.name = name
    return graph


@contextlib.contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """A module that caches a tensor must not keep one without values."""
    tables = [table for each in module.modules() for table in (vars(each), each._buffers)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)


def _own_type(source: Source, floats: torch.dtype) -> torch.dtype:
    return floats if source.dtype.kind == "f" else torch_type(source.dtype)


def _layouts(
    module: nn.Module, sources: Mapping[str, Source], settings: Settings
) -> Iterator[dict[str, Layout]]:
    """What the module may take, the likeliest first. Its first convolution tells the most."""
    layers = (m for m in module.modules() if isinstance(m, nn.modules.conv._ConvNd))
    first = next(layers, None)
    readings = settings.readings({name: len(source.shape) for name, source in sources.items()})

    def options(name: str) -> list[Layout]:
        shape, axes = sources[name].shape, readings[name].letters or sources[name].axes
        if axes is None and (first is None or len(shape) < len(first.kernel_size)):
            return [Layout.guessed(shape, max(len(shape) - 2, 0))]
        count = len(first.kernel_size) if first else len(set(axes or "") - {*"NC"})
        own = dict(zip(axes or "", shape, strict=False)).get("C", 1)
        if axes is None and len(shape) > count:
            own = min(shape[len(shape) - count - 1], shape[-1])
        likely = [first.in_channels] * (len(sources) == 1) if first else []
        channels = dict.fromkeys([*likely, own, 3, 1])
        space, last = (None,) * count, count + 1
        return [
            *(Layout((None, n, *space), tuple(range(2, last + 1)), 1, 0) for n in channels),
            *(Layout((None, *space, n), tuple(range(1, last)), last, 0) for n in channels),
            Layout((None, *space), tuple(range(1, last)), None, 0),
        ]

    each = {name: options(name) for name in sources}
    for index in range(max(map(len, each.values()))):
        yield {name: found[min(index, len(found) - 1)] for name, found in each.items()}


def _example(layout: Layout) -> tuple[int, ...]:
    """Extents differ, or the export would take them to be always equal."""
    side = _SIDES.get(len(layout.spatial), 16)
    sizes = {axis: side * (2 + index) for index, axis in enumerate(layout.spatial)}
    return tuple(
        n if isinstance(n, int) else sizes.get(axis, 1) for axis, n in enumerate(layout.dims)
    )


def _shapes(
    layouts: Mapping[str, Layout], sources: Mapping[str, Source], settings: Settings
) -> Sizes | None:
    """Those that the data gives, if it suits the layouts."""
    readings = settings.readings({name: len(layout.dims) for name, layout in layouts.items()})
    try:
        return {
            name: feed_of(source, readings[name], lambda *_, name=name: layouts[name]).shape
            for name, source in sources.items()
        }
    except InputError:
        return None
