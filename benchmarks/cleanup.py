"""Count the nodes that the clean-up passes leave in ONNX files, beside onnxslim's count."""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import attrs
import onnx
import onnxruntime
import onnxslim
import torch
import typer
from huggingface_hub import hf_hub_download

import anfopt
from anfopt import formats
from anfopt.check.compare import compare_outputs
from anfopt.cli import execute
from anfopt.cli.terminal import complain, say
from anfopt.errors import InputError

from .engines import export_onnx
from .workloads import WORKLOADS

ALLOWANCE = 1.05
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@attrs.frozen
class Row:
    """Operators by type: in the source, after onnxslim, and after the clean-up passes."""

    source: Counter[str]
    slim: Counter[str]
    ours: Counter[str]
    error: float
    same: bool

    @property
    def met(self) -> bool:
        return self.same and self.ours.total() <= ALLOWANCE * self.slim.total()


def operators(model: onnx.ModelProto) -> Counter[str]:
    """The nodes of a model by type, with those of its subgraphs and functions."""
    counts: Counter[str] = Counter()
    nodes = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    while nodes:
        node = nodes.pop()
        counts[node.op_type] += 1
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return counts


def text_inputs(name: str, length: int) -> list[torch.Tensor]:
    """Tokens, and what else a published model takes. Piper's noise scales are zero."""
    noise = torch.Generator().manual_seed(length)
    ids = torch.randint(1, 100, (1, length), generator=noise)
    if name == "minilm":
        return [ids, torch.ones_like(ids), torch.zeros_like(ids)]
    if name == "piper":
        return [ids, torch.tensor([length]), torch.tensor([0.0, 1.0, 0.0])]
    return [ids, torch.randn(1, 256, generator=noise) * 0.1, torch.ones(1)]


def fetch(name: str, scale: float, folder: Path) -> tuple[Path, list[list[torch.Tensor]]]:
    """The file of a model, and inputs for it: of two lengths where it takes any."""
    if name in PUBLISHED:
        return Path(hf_hub_download(*PUBLISHED[name])), [text_inputs(name, n) for n in (3, 11)]
    path, example = export_onnx(name, scale, folder)
    return path, [example]


def without_oscillator(
    source: Path, inputs: list[list[torch.Tensor]], path: Path
) -> list[list[torch.Tensor]]:
    """Write Kokoro with its oscillator cut out, and return the inputs of that file.

    The oscillator turns a change in the last bit of the pitch into another waveform. So the pitch
    becomes an output, and the original's oscillation an input.
    """
    model = onnx.load(source)
    graph = model.graph
    (stft,) = (node for node in graph.node if node.op_type == "STFT")
    pitch = [node for node in graph.node if node.op_type == "CumSum"][-1].input[0]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in (pitch, stft.input[0]))
    run = onnxruntime.InferenceSession(model.SerializeToString()).run
    names = [item.name for item in graph.input]
    taps = [run(None, {n: x.numpy() for n, x in zip(names, f, strict=True)})[-2:] for f in inputs]
    del graph.output[-2:]
    stft.input[0] = "oscillation"
    for side, name, value in zip(
        (graph.output, graph.input), (pitch, stft.input[0]), taps[0], strict=True
    ):
        side.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * value.ndim)
        )
    onnx.save(model, path)
    return [[*flat, torch.from_numpy(tap[1])] for flat, tap in zip(inputs, taps, strict=True)]


def clean(source: Path, saved: Path) -> Path:
    anfopt.save(anfopt.optimize(anfopt.load(source), passes="cleanup").graph, saved)
    return saved


def measure(name: str, scale: float, folder: Path) -> Row:
    source, inputs = fetch(name, scale, folder)
    saved = clean(source, folder / "cleaned.onnx")
    pair = source, saved
    if name == "kokoro":
        inputs = without_oscillator(source, inputs, cut := folder / "cut.onnx")
        pair = cut, clean(cut, folder / "cut_cleaned.onnx")
    want, got = map(formats.source_runner, pair)
    checks = [check for flat in inputs for check in compare_outputs(got(flat), want(flat))]
    return Row(
        operators(onnx.load(source)),
        operators(onnxslim.slim(onnx.load(source))),
        operators(onnx.load(saved)),
        max(check.error for check in checks),
        all(check.ok for check in checks),
    )


@app.command()
def benchmark(
    models: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join([*PUBLISHED, *WORKLOADS])}. The default is all."),
    ] = None,
    scale: Annotated[
        float, typer.Option(min=0.001, help="Multiplies each spatial extent of a workload.")
    ] = 0.2,
    types: Annotated[bool, typer.Option(help="Also list the types whose counts differ.")] = False,
) -> None:
    """Exit 1 if an answer differs in ONNX Runtime, or 5% more nodes are left than by onnxslim."""
    known = [*PUBLISHED, *WORKLOADS]
    if unknown := [name for name in models or () if name not in known]:
        raise InputError(f"there is no model {unknown[0]!r}; choose from {', '.join(known)}")
    say(f"{'model':10}{'source':>8}{'onnxslim':>10}{'anfopt':>8}{'error':>10}")
    missed = []
    for name in models or known:
        with tempfile.TemporaryDirectory() as folder:
            row = measure(name, scale, Path(folder))
        counts = f"{row.source.total():8}{row.slim.total():10}{row.ours.total():8}"
        say(f"{name:10}{counts}{row.error:10.1e}")
        for kind in sorted(row.slim | row.ours) if types else ():
            if row.slim[kind] != row.ours[kind]:
                say(f"  {kind:24}{row.slim[kind]:2}{row.ours[kind]:8}")
        missed += [] if row.met else [name]
    if missed:
        complain(f"missed the target: {', '.join(missed)}")
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.cleanup"))
