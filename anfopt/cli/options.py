"""The options that commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

import attrs
import typer

if TYPE_CHECKING:
    from ..jobs.settings import Settings

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A .pt2, .onnx or .anf file.")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Read a model that needs pickle, which can run any code.")
]
Device = Annotated[
    str | None, typer.Option(metavar="DEV", help="The default device: cpu or cuda:N.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="[NAME=]FILE|FOLDER",
        help="A picture, volume, audio file or array, or a folder of them. Repeatable.",
    ),
]
CheckInputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="[NAME=]FILE", help="Compare on this, not on test data. Repeatable."
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", metavar="FILE.py", help="Run a file of operators or passes first. Repeatable."
    ),
]
Shape = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1x3x720x1280", help="Fix a dynamic input's shape. Repeatable."),
]


@attrs.frozen
class Plan:
    """The PLAN options. A field here is a flag, and the keyword of that name in `optimize`."""

    strategy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What to split, and how (YAML).")
    ] = None
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most working memory on a device, such as 300MiB; or auto."
        ),
    ] = None
    device: Device = None
    shape: Shape = None
    max_shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]1x3x4320x7680",
            help="Leave an input dynamic, and hold the budget up to this shape. Repeatable.",
        ),
    ] = None
    runtime: Annotated[
        Literal["torch", "onnxruntime", "plain"] | None,
        typer.Option(
            help="What the plan and the budget are for: the tuned runtime, ONNX Runtime, or a "
            "saved .pt2 under stock torch."
        ),
    ] = None
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Time a few plans and kernels here, and keep the fastest."),
    ] = False

    @property
    def activity(self) -> str:
        return "Planning and timing" if self.tune else "Planning"

    def keywords(self) -> dict[str, Any]:
        """All but the runtime, whose default depends on the command."""
        return attrs.asdict(self, filter=lambda field, _: field.name != "runtime") | {
            "shape": assignments("--shape", self.shape),
            "max_shape": assignments("--max-shape", self.max_shape, unnamed=True),
        }


@attrs.frozen
class Data:
    """How the files of --input become what the model sees."""

    scale: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]S", help="The model sees (x * S - mean) / std. Takes 1/255."),
    ] = None
    mean: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]A[,B,C]", help="One value, or one for each channel."),
    ] = None
    std: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]A[,B,C]", help="One value, or one for each channel."),
    ] = None
    axes: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]ORDER", help="The input's axes, such as YXC, CZYX or NYX."),
    ] = None

    def require_inputs(self, inputs: Sequence[str] | None) -> None:
        for name, value in attrs.asdict(self).items():
            if value and not inputs:
                raise typer.BadParameter("it is for the files of --input", param_hint=f"--{name}")

    def settings(
        self, argmax: bool = False, dtype: str | None = None, any_size: bool = False
    ) -> Settings:
        from ..jobs.settings import Settings

        given = attrs.asdict(self).items()
        values = {name: assignments(f"--{name}", items, unnamed=True) for name, items in given}
        return Settings.of(**values, argmax=argmax, dtype=dtype, any_size=any_size)


def _with_flags(group: type, keyword: str, command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of `group` as flags, in place of its parameter `keyword`."""
    hints = get_type_hints(group, include_extras=True)
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [parameter for parameter in own if parameter.name != keyword] + [
        inspect.Parameter(
            f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=hints[f.name]
        )
        for f in attrs.fields(group)
    ]

    @functools.wraps(command)
    def expanded(**options: Any) -> None:
        flags = group(**{name: options.pop(name) for name in hints})
        command(**{keyword: flags}, **options)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


with_plan = functools.partial(_with_flags, Plan, "plan")
with_data = functools.partial(_with_flags, Data, "data")


def assignments(flag: str, items: Sequence[str] | None, unnamed: bool = False) -> dict[str, str]:
    """The NAME=VALUE arguments of a repeated flag. If `unnamed`, a bare VALUE has the name ""."""
    found: dict[str, str] = {}
    for item in items or ():
        name, _, value = (part.strip() for part in item.partition("="))
        if unnamed and name and "=" not in item:
            name, value = "", name
        elif not name or not value:
            raise typer.BadParameter(f"expected NAME=VALUE, not {item!r}", param_hint=flag)
        if name in found:
            raise typer.BadParameter(
                f"{repr(name) if name else 'it'} is given twice", param_hint=flag
            )
        found[name] = value
    return found
