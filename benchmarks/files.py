"""A compressed TIFF through a small U-Net to a TIFF of labels, against the model in memory.

    python -m benchmarks.files [--width 40000] [--height 40000] [--max-memory 256MiB] [--cpu-time]

It makes its own file, which takes about 2 bytes of the temporary folder for each pixel. The time
on files includes planning, scaling, the argmax and writing. In memory it is the best of three
calls of the bare model on the tuned runtime, planned for speed, on 4096 x 4096 floats.
"""

import itertools
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

import imagecodecs
import numpy as np
import psutil
import tifffile
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import anfopt
from anfopt.data import tiff
from anfopt.support.sizes import format_size, parse_size

MOST_RATIO = 1.25
SIDE = 4096


def _twice(inputs: int, width: int) -> nn.Module:
    layers = (nn.Conv2d(inputs, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1))
    return nn.Sequential(*(n for conv in layers for n in (conv, nn.BatchNorm2d(width), nn.ReLU())))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32), classes: int = 4) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))[::-1]
        self.down = nn.ModuleList(_twice(*pair) for pair in itertools.pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(deep, own, 2, 2) for own, deep in pairs)
        self.up = nn.ModuleList(_twice(2 * own, own) for own, _ in pairs)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def make_tiff(path: Path, height: int, width: int, tile: int) -> int:
    """Smooth colours with grain, in Deflate tiles, of which 61 differ. Returns their number."""
    smooth = F.interpolate(torch.rand(61, 3, 8, 8), size=tile, mode="bilinear")
    pictures = (smooth * 230 + torch.rand_like(smooth) * 16).byte().permute(0, 2, 3, 1).numpy()
    predicted = (imagecodecs.delta_encode(np.ascontiguousarray(p), axis=1) for p in pictures)
    encoded = [imagecodecs.deflate_encode(each) for each in predicted]
    count = -(-height // tile) * -(-width // tile)
    tifffile.imwrite(
        path,
        itertools.islice(itertools.cycle(encoded), count),
        shape=(height, width, 3),
        dtype=np.uint8,
        tile=(tile, tile),
        compression="adobe_deflate",
        predictor=True,
        photometric="rgb",
        bigtiff=True,
    )
    return count


def _timed(clock: Callable[[], float], call: Callable[[], Any]) -> float:
    start = clock()
    call()
    return clock() - start


def _private_bytes() -> int:
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def _timed_with_peak(clock: Callable[[], float], call: Callable[[], Any]) -> tuple[float, int]:
    """Memory is sampled. The kernel's own peak includes the libraries' pages, and over minutes it
    may take those back, so that they cannot be subtracted afterwards."""
    base = most = _private_bytes()
    with ThreadPoolExecutor(1) as pool:
        seconds = pool.submit(_timed, clock, call)
        while not wait([seconds], timeout=0.05).done:
            most = max(most, _private_bytes())
    return seconds.result(), most - base


def main(
    width: int = 40_000,
    height: int = 40_000,
    max_memory: str = "256MiB",
    tile: int = 256,
    cpu_time: bool = False,
) -> None:
    torch.manual_seed(0)
    clock, model = time.process_time if cpu_time else time.perf_counter, UNet().eval()
    with tempfile.TemporaryDirectory() as name:
        source, sink = Path(name, "in.tif"), Path(name, "out.tif")

        def run() -> None:
            anfopt.run(graph, source, sink, scale="1/255", argmax=True, max_memory=max_memory)

        for sizes in ((2 * tile, 8 * tile), (height, width)):  # the first loads the libraries
            graph = anfopt.from_torch(model, (torch.empty(1).expand(1, 3, *sizes),))
            tiles = make_tiff(source, *sizes, tile)
            decode, decodes = tiff.Reader._decoded, itertools.count()

            def counted(*args: Any, decode: Any = decode, decodes: Any = decodes) -> Any:
                next(decodes)
                return decode(*args)

            with mock.patch.object(tiff.Reader, "_decoded", counted):
                seconds, peak = _timed_with_peak(clock, run)
            on_files = seconds / (sizes[0] * sizes[1])
        stored = source.stat().st_size
    x = torch.rand(1, 3, SIDE, SIDE)
    module = anfopt.to_module(anfopt.optimize(anfopt.from_torch(model, (x,))).graph)
    in_memory = min(_timed(clock, lambda: module(x)) for _ in range(3)) / SIDE**2
    print(f"{width} x {height}, {format_size(stored)}, in {on_files * width * height:.0f} s")
    print(f"ns for each pixel: {on_files * 1e9:.1f} on files, {in_memory * 1e9:.1f} in memory")
    print(f"ratio: {on_files / in_memory:.2f} (target {MOST_RATIO})")
    print(f"peak resident memory added: {format_size(peak)} (budget {max_memory})")
    print(f"decodes for each tile: {next(decodes) / tiles:.3f}")
    raise typer.Exit(on_files > MOST_RATIO * in_memory or peak > parse_size(max_memory))


if __name__ == "__main__":
    typer.run(main)
