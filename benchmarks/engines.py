"""The peers, and how a workload reaches a file."""

from pathlib import Path

import torch

from anfopt.measure import Runner

from .workloads import build


def eager(name: str, scale: float, device: str) -> Runner:
    module = build(name, scale)[0].to(device)
    return lambda inputs: [module(*inputs)]


def compiled(name: str, scale: float, device: str) -> Runner:
    """`torch.compile` with its weights frozen, which lets it fold and pack them."""
    from torch._inductor import config

    config.freezing = True  # tracing reads this global, so `options=` would not be enough
    module = torch.compile(build(name, scale)[0].to(device))
    return lambda inputs: [module(*inputs)]


def export(name: str, scale: float, model: Path, inputs: Path) -> None:
    """Write the workload as a user would export it, and its inputs."""
    module, example = build(name, scale)
    torch.export.save(torch.export.export(module, example), model)
    torch.save(list(example), inputs)


def export_onnx(name: str, scale: float, folder: Path) -> tuple[Path, list[torch.Tensor]]:
    """The workload as `torch.onnx.export` writes it, and its inputs."""
    module, example = build(name, scale)
    path = folder / f"{name}.onnx"
    torch.onnx.export(module, example, path, external_data=False, verbose=False)
    return path, list(example)
