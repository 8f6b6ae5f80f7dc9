"""Public architectures in a third of eager torch's working memory.

    python -m benchmarks.architectures [NAME...] [--keep FOLDER]

Each is built from its library's configuration, narrow and with seeded weights. Each plan is
timed on anfopt's kernels and on torch's. Exits 1 if an answer differs or a budget does not hold.
"""

import functools
import importlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import attrs
import torch
import typer
from torch import Tensor, nn

import anfopt
from anfopt.check.compare import tolerance
from anfopt.check.engines import tuned_file
from anfopt.check.measure import Job, Measurement, Runner, measure
from anfopt.cli.terminal import complain, say, table
from anfopt.errors import BudgetError
from anfopt.support.sizes import format_size

from .workloads import enliven, ramp_input

SLACK = 64 << 20
"""What the libraries' own caches may add to a budget."""


class Main(nn.Module):
    """The first of a model's results, or of those of its `method`."""

    def __init__(self, model: nn.Module, method: str = "__call__", **fixed: Any) -> None:
        super().__init__()
        self.model, self.method, self.fixed = model, method, fixed

    def forward(self, x: Tensor) -> Tensor:
        result = getattr(self.model, self.method)(x, **self.fixed)
        return result if isinstance(result, Tensor) else result[0]


def _transformers(name: str, method: str = "__call__", **settings: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        kind = getattr(importlib.import_module("transformers"), name)
        return Main(kind(kind.config_class(**settings)), method)

    return make


def _diffusers(name: str, method: str, **settings: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        fixed = {"timestep": 500} if method == "__call__" else {}
        return Main(
            getattr(importlib.import_module("diffusers"), name)(**settings), method, **fixed
        )

    return make


def _monai(name: str, *args: Any, **settings: Any) -> Callable[[], nn.Module]:
    nets = functools.partial(importlib.import_module, "monai.networks.nets")
    return lambda: Main(getattr(nets(), name)(*args, **settings))


# name: (factory, input shape)
ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "convnext": (
        _transformers("ConvNextModel", hidden_sizes=[24, 48, 96, 192], depths=[2, 2, 2, 2]),
        (1, 3, 2816, 2816),
    ),
    "efficientnet": (
        _transformers(
            "EfficientNetForImageClassification",
            width_coefficient=0.5,
            depth_coefficient=0.5,
            hidden_dim=640,
            num_labels=100,
        ),
        (1, 3, 2048, 2048),
    ),
    "segformer": (
        _transformers(
            "SegformerForSemanticSegmentation",
            depths=[1, 1, 1, 1],
            hidden_sizes=[16, 32, 64, 128],
            num_attention_heads=[1, 2, 4, 8],
            decoder_hidden_size=96,
        ),
        (1, 3, 1280, 1280),
    ),
    "upernet": (
        _transformers(
            "UperNetForSemanticSegmentation",
            backbone_config={
                "model_type": "resnet",
                "embedding_size": 16,
                "hidden_sizes": [32, 64, 96, 128],
                "depths": [1, 1, 1, 1],
                "out_features": ["stage1", "stage2", "stage3", "stage4"],
            },
            hidden_size=32,
            use_auxiliary_head=False,
        ),
        (1, 3, 2304, 2304),
    ),
    "swin2sr": (
        _transformers(
            "Swin2SRForImageSuperResolution",
            embed_dim=24,
            depths=[2],
            num_heads=[3],
            upsampler="pixelshuffledirect",
        ),
        (1, 3, 448, 448),
    ),
    "dac": (
        _transformers(
            "DacModel",
            "decoder",
            encoder_hidden_size=4,
            decoder_hidden_size=128,
            downsampling_ratios=[2, 4, 8, 8],
        ),
        (1, 64, 6144),
    ),
    "mobilevit": (
        _transformers(
            "MobileViTModel",
            hidden_sizes=[16, 24, 32],
            neck_hidden_sizes=[16, 16, 24, 32, 32, 32, 64],
            num_attention_heads=1,
            expand_ratio=4.0,
        ),
        (1, 3, 1280, 1280),
    ),
    "kl_encoder": (
        _diffusers(
            "AutoencoderKL",
            "encoder",
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(16, 16, 32, 32),
            norm_num_groups=8,
        ),
        (1, 3, 1280, 1280),
    ),
    "tiny_decoder": (
        _diffusers("AutoencoderTiny", "decoder", decoder_block_out_channels=(16,) * 4),
        (1, 4, 176, 176),
    ),
    "diffusion_unet": (
        _diffusers(
            "UNet2DModel",
            "__call__",
            block_out_channels=(8, 16, 16, 32, 32),
            down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D",),
            up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 4,
            layers_per_block=1,
            norm_num_groups=4,
            attention_head_dim=32,
        ),
        (1, 3, 1152, 1152),
    ),
    "segresnet": (_monai("SegResNet", blocks_down=(1, 2, 2, 2)), (1, 1, 144, 144, 144)),
    "attention_unet": (
        _monai("AttentionUnet", 2, 1, 2, (8, 16, 32, 64), (2, 2, 2)),
        (1, 1, 1536, 1536),
    ),
    "densenet": (
        _monai("DenseNet", 2, 3, 100, init_features=32, growth_rate=8, block_config=(4, 4, 4, 4)),
        (1, 3, 2560, 2560),
    ),
}


def build(name: str) -> tuple[nn.Module, Tensor]:
    factory, shape = ARCHITECTURES[name]
    torch.manual_seed(0)
    # Residual stacks without a norm would saturate their last activation.
    module = enliven(factory(), 2.0 if name == "dac" else 0.5).eval().requires_grad_(False)
    for key, weight in module.named_parameters():
        if "layer_scale" in key:  # starts near zero, which would hide its whole branch
            weight.fill_(0.5)
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=1.0)
        elif isinstance(layer, nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.LayerNorm):
            layer.weight.uniform_(0.7, 1.3)
    return module, ramp_input(shape)


def eager(name: str, device: str) -> Runner:
    module = build(name)[0].to(device)
    return lambda inputs: [module(*inputs)]


def on_library_kernels(path: Path, device: str) -> Runner:
    os.environ["ANFOPT_KERNELS"] = "library"
    return tuned_file(path, device)


@attrs.frozen
class Outcome:
    """If a third of `eager` was refused, `budget` is the smallest that the refusal named."""

    name: str
    eager: int
    budget: int
    predicted: int
    recomputed: float
    measured: Measurement
    refusal: str | None
    eager_seconds: float
    library_seconds: float

    @property
    def is_right(self) -> bool:
        _, memory, error = attrs.astuple(self.measured)
        return error <= tolerance(torch.float32) and memory <= self.budget + SLACK

    def row(self) -> list[str]:
        sizes = map(format_size, (self.eager, self.budget, self.predicted, self.measured.memory))
        verdict = "FAILED" if not self.is_right else "refused" if self.refusal else "fits"
        times = (self.eager_seconds, self.library_seconds, self.measured.seconds)
        rest = f"{self.recomputed:.0%}", f"{self.measured.error:.1e}", verdict
        return [self.name, *sizes, *(f"{seconds:.2f} s" for seconds in times), *rest]


def trial(name: str, folder: Path) -> Outcome:
    """What `folder` already holds of the export and of eager's run is used again."""
    model, inputs, wanted, baseline, planned = (
        folder / f"{name}.{suffix}" for suffix in ("pt2", "inputs", "outputs", "json", "anf")
    )
    job = Job(name, functools.partial(eager, name), inputs, calls=1, keep=wanted)
    if not baseline.exists():
        module, x = build(name)
        torch.export.save(torch.export.export(module, (x,)), model)
        torch.save([x], inputs)
        baseline.write_text(json.dumps(attrs.astuple(measure(job))))
    seconds, used, _ = json.loads(baseline.read_text())
    graph, budget, refusal = anfopt.load(model), used // 3, None
    try:
        result = anfopt.optimize(graph, max_memory=budget)
    except BudgetError as error:
        budget, refusal = error.smallest, str(error)
        result = anfopt.optimize(graph, max_memory=budget)
    anfopt.save(result.graph, planned)
    engine = functools.partial(tuned_file, planned)
    job = attrs.evolve(job, engine=engine, calls=2, keep=None, reference=wanted)
    got = measure(job)
    library = measure(attrs.evolve(job, engine=functools.partial(on_library_kernels, planned)))
    report = result.report
    recomputed = report.recomputed_flops / report.before.flops
    predicted = report.after.memory_tuned
    return Outcome(
        name, used, budget, predicted, recomputed, got, refusal, seconds, library.seconds
    )


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(ARCHITECTURES))] = None,
    keep: Annotated[
        Path | None, typer.Option(help="Keep the exports and eager's results here, and reuse them.")
    ] = None,
) -> None:
    if unknown := sorted(set(names or ()) - set(ARCHITECTURES)):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(ARCHITECTURES)}")
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names or ARCHITECTURES:
            complain(f"{name}...")
            outcomes.append(trial(name, folder))
    header = ["", "eager", "budget", "predicted", "measured"]
    header += ["eager", "torch's kernels", "anfopt's", "recomputed", "error", "a third"]
    table(header, [outcome.row() for outcome in outcomes])
    for outcome in outcomes:
        if outcome.refusal:
            say(f"{outcome.name}: {outcome.refusal}")
    raise typer.Exit(0 if all(outcome.is_right for outcome in outcomes) else 1)


if __name__ == "__main__":
    # The measuring process finds `eager` by the name of its module, which `__main__` is not.
    typer.run(importlib.import_module(__spec__.name).main)
