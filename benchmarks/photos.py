"""A folder of photographs of many sizes: `anfopt.run` against a loop in eager torch.

python -m benchmarks.photos
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image
from torch import nn

import anfopt


def upscaler(width: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1), nn.PReLU(width)]
    for _ in range(depth):
        layers += nn.Conv2d(width, width, 3, padding=1), nn.PReLU(width)
    return nn.Sequential(*layers, nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2)).eval()


def save_photos(folder: Path, count: int, side: int) -> None:
    generator = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        size = generator.integers(side // 2, side, 2).tolist()
        coarse = Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype=np.uint8))
        coarse.resize((size[0], size[1])).save(folder / f"{index}.jpg", quality=90)


@torch.no_grad()
def eager(net: nn.Module, source: Path, sink: Path) -> None:
    sink.mkdir()
    for path in sorted(source.iterdir()):
        x = torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)[None] / 255
        pixels = net(x)[0].permute(1, 2, 0).clamp(0, 1).mul_(255).round_().byte()
        Image.fromarray(pixels.numpy()).save(sink / path.name, quality=95, subsampling=0)


def main(count: int = 24, side: int = 640, width: int = 32, depth: int = 6) -> None:
    """Sides lie between half of --side and all of it. Times leave out imports and the export."""
    torch.manual_seed(0)
    net = upscaler(width, depth)
    graph = anfopt.from_torch(net, torch.zeros(1, 3, 64, 64))
    with tempfile.TemporaryDirectory() as folder:
        save_photos(photos := Path(folder, "photos"), count, side)
        engines: dict[str, Callable[[Path], object]] = {
            "eager": lambda sink: eager(net, photos, sink),
            "anfopt": lambda sink: anfopt.run(graph, photos, sink),
            "anfopt, 64MiB": lambda sink: anfopt.run(graph, photos, sink, max_memory="64MiB"),
        }
        for name, engine in engines.items():
            wall, cpu = time.perf_counter(), time.process_time()
            engine(Path(folder, name))
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{name}: {wall:.2f} s, and {cpu:.2f} s of CPU time")


if __name__ == "__main__":
    typer.run(main)
