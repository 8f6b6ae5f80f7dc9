"""The peers, and how a workload reaches a file."""

import os
from pathlib import Path

import torch

import anfopt
from anfopt.check.measure import Runner

from .workloads import build


def eager(name: str, scale: float, device: str, sizes: str = "standard") -> Runner:
    module = build(name, scale, sizes)[0].to(device)
    return lambda inputs: [module(*inputs)]


def compiled(name: str, scale: float, device: str, sizes: str = "standard") -> Runner:
    """`torch.compile` with its weights frozen, which lets it fold and pack them."""
    from torch._inductor import config

    config.freezing = True  # tracing reads this global, so `options=` would not be enough
    module = torch.compile(build(name, scale, sizes)[0].to(device))
    return lambda inputs: [module(*inputs)]


def onnx_runtime(path: Path, device: str) -> Runner:
    """With default options, but for as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


def openvino(path: Path, device: str) -> Runner:
    """In float32, which is not its default where the processor has bfloat16. Nothing is copied."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it would report home
    from openvino import Core

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        found = request.infer([x.numpy() for x in inputs], share_inputs=True, share_outputs=True)
        return list(map(torch.from_numpy, found.values()))

    return run


ONNX_PEERS = {"onnx": onnx_runtime, "openvino": openvino}
"""They read the workload as `export_onnx` writes it, and are measured on the CPU only."""


def tuned(path: Path, device: str) -> Runner:
    """Called as a module, so that the checks of its arguments are timed too."""
    module = anfopt.to_module(anfopt.load(path), device)
    return lambda inputs: [module(*inputs)]


def export(name: str, scale: float, model: Path, inputs: Path, sizes: str = "standard") -> None:
    """Write the workload as a user would export it, and its inputs."""
    module, example = build(name, scale, sizes)
    torch.export.save(torch.export.export(module, example), model)
    torch.save(list(example), inputs)


def export_onnx(name: str, scale: float, folder: Path) -> tuple[Path, list[torch.Tensor]]:
    """The workload as `torch.onnx.export` writes it, and its inputs."""
    module, example = build(name, scale)
    path = folder / f"{name}.onnx"
    torch.onnx.export(module, example, path, external_data=False, verbose=False)
    return path, list(example)
