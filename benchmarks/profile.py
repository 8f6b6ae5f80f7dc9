"""Where one call of the tuned runtime spends its time, on the CPU."""

import collections
import contextlib
import operator
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import typer

import anfopt
from anfopt.cli import execute
from anfopt.cli.terminal import complain, say, table
from anfopt.errors import InputError
from anfopt.runtime.cpu import arena, heap
from anfopt.runtime.cpu.native.abi import Kind
from anfopt.runtime.cpu.native.batch import Batch
from anfopt.runtime.cpu.storing import NativeWorkspace
from anfopt.runtime.cpu.tape import Tape
from anfopt.runtime.program import Instruction, Program
from anfopt.support.sizes import format_flops

from .peak import peak_rate
from .workloads import WORKLOADS, build

CONVOLUTIONS, OTHERS, COPIES, PYTHON = KINDS = ("convolutions", "other kernels", "copies", "Python")
_STORE, _ENDS, _TRIM = "strips to results", "input check, output layout", "heap trimming"
_BATCH = "calls of native kernels"
_NATIVE = {kind: f"{'Conv, ' * (kind <= Kind.DEPTHWISE)}{kind.name.lower()}" for kind in Kind}
_COPYING = {"Concat", "Pad", _NATIVE[Kind.COPY], _STORE, _ENDS}
_DRIVING = {"Loop", "Call", "MakeTuple", "TupleGetItem", "Slice", "Permute", "Reshape", "", _TRIM}
_DRIVING |= {_BATCH}

app = typer.Typer(add_completion=False, rich_markup_mode=None)


class Profile(NamedTuple):
    """`seconds` by label add up to the call. The system's time is within them, on all threads."""

    seconds: dict[str, float]
    calls: dict[str, int]
    faults: int
    system_seconds: float

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def of_kind(self, kind: str) -> float:
        return sum(taken for label, taken in self.seconds.items() if kind_of(label) == kind)


def kind_of(label: str) -> str:
    if label in _COPYING:
        return COPIES
    if label in _DRIVING:
        return PYTHON
    return CONVOLUTIONS if label.removeprefix("Depthwise").startswith("Conv") else OTHERS


def _label(instruction: Instruction) -> str:
    """A fused convolution has the label of the last node that it takes in."""
    function = getattr(instruction.function, "func", instruction.function)
    if function in (arena.check, arena.make_room, arena.release):
        return ""
    home = getattr(instruction.function, "__module__", "")
    return "Conv, onednn" if home.endswith("onednn") else instruction.label


class Timers:
    """Charges each wrapped function with its time, less that of the wrapped ones that it calls."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.inner = clock, 0.0
        self.seconds: collections.Counter[str] = collections.Counter()
        self.calls: collections.Counter[str] = collections.Counter()

    def wrapped(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            outer, self.inner, start = self.inner, 0.0, self.clock()
            result = function(*args)
            taken = self.clock() - start
            self.seconds[label] += taken - self.inner
            self.calls[label] += 1
            self.inner = outer + taken
            return result

        return timed

    def divided(
        self, run: Callable[..., Any], batches_of: Callable[[Any], Mapping[Batch, int]]
    ) -> Callable[..., Any]:
        """For a method that runs some batches so often. The library times its own kernels, and what
        is left of the method's time is Python's."""
        timed = self.wrapped(_BATCH, run)

        def divide(owner: Any, *args: Any) -> Any:
            before = {batch: batch.seconds() for batch in batches_of(owner)}
            result = timed(owner, *args)
            for batch, count in batches_of(owner).items():
                self.calls.update([_NATIVE[each.geometry.kind] for each in batch.launches] * count)
                for kind, taken in (batch.seconds() - before[batch]).items():
                    self.seconds[_NATIVE[kind]] += taken
                    self.seconds[_BATCH] -= taken
            return result

        return divide

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Programs that are made within it are timed."""
        make = Program.__init__

        def timed(program: Program, slots: Any, instructions: Any, *rest: Any) -> None:
            each = [
                i
                if isinstance(i.function, Batch | operator.itemgetter)  # a tape looks for these
                else i._replace(function=self.wrapped(_label(i), i.function))
                for i in instructions
            ]
            make(program, slots, each, *rest)

        with (
            mock.patch.object(Program, "__init__", timed),
            mock.patch.object(
                Batch, "__call__", self.divided(Batch.__call__, lambda own: {own: 1})
            ),
            mock.patch.object(Tape, "play", self.divided(Tape.play, lambda own: own.batches)),
            mock.patch.object(
                NativeWorkspace, "store", self.wrapped(_STORE, NativeWorkspace.store)
            ),
            mock.patch.object(heap, "_trimmed", self.wrapped(_TRIM, heap._trimmed)),
        ):
            yield

    def profile(self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Profile:
        self.seconds.clear()
        self.calls.clear()
        before = resource.getrusage(resource.RUSAGE_SELF)
        self.wrapped(_ENDS, module)(*inputs)
        after = resource.getrusage(resource.RUSAGE_SELF)
        faults = after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt
        return Profile(
            dict(self.seconds), dict(self.calls), faults, after.ru_stime - before.ru_stime
        )


@app.command()
def profile(
    workloads: Annotated[list[str], typer.Argument(help=f"Of {', '.join(WORKLOADS)}.")],
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies each spatial extent.")] = 1.0,
    calls: Annotated[int, typer.Option(min=1, help="The fastest of this many is shown.")] = 3,
    max_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="A budget.")] = None,
    small: Annotated[bool, typer.Option("--small", help="Use the small input.")] = False,
) -> None:
    """Split one call into convolutions, other kernels, copies and Python, and count page faults.

    A convolution, or a Linear, includes what is fused into it and any copy of its own operands.
    """
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise InputError(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    rate, rows = peak_rate(), []
    for name in workloads:
        complain(f"{name}: optimizing...")
        module, inputs = build(name, scale, "small" if small else "standard")
        result = anfopt.optimize(anfopt.from_torch(module, inputs), max_memory=max_memory)
        timers = Timers()
        with timers.installed():
            tuned = anfopt.to_module(result.graph)
            got = min((timers.profile(tuned, inputs) for _ in range(calls)), key=lambda p: p.total)
        _print_labels(name, got)
        rows.append(
            [
                name,
                f"{got.total:.3f} s",
                f"{result.report.before.flops / got.total / rate:.0%}",
                *(f"{got.of_kind(kind) / got.total:.0%}" for kind in KINDS),
                f"{got.faults:,}",
                f"{got.system_seconds:.3f} s",
            ]
        )
    table(["workload", "time", "of peak", *KINDS, "page faults", "system time"], rows)
    say(f"{torch.get_num_threads()} threads, peak {format_flops(rate)}FLOP/s")


def _print_labels(name: str, got: Profile) -> None:
    rows = [
        [label or "heap checks", kind_of(label), f"{got.calls[label]:,}", f"{taken * 1000:,.1f} ms"]
        for label, taken in sorted(got.seconds.items(), key=lambda item: -item[1])
    ]
    table([name, "kind", "calls", "time"], rows, left=2)
    say()


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.profile"))
