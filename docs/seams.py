"""Draws the README's picture: `python docs/seams.py`."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import anfopt

SIDE, TILE, OVERLAP = 288, 96, 24


def scene():
    """Hills under a sky with a sun: some tiles are bright and flat, others dark and detailed."""
    y, x = torch.meshgrid(torch.linspace(0, 1, SIDE), torch.linspace(0, 1, SIDE), indexing="ij")

    def colour(*rgb):
        return torch.tensor(rgb).view(3, 1, 1)

    def painted(picture, paint, depth):
        return torch.lerp(picture, paint.expand_as(picture), (depth * SIDE).clamp(0, 1))

    picture = torch.lerp(colour(0.25, 0.45, 0.8), colour(1.0, 0.8, 0.6), (1.6 * y).clamp(max=1))
    picture = painted(picture, colour(1.0, 0.97, 0.85), 0.08 - torch.hypot(x - 0.7, y - 0.3))
    hills = colour(0.5, 0.5, 0.65), colour(0.25, 0.4, 0.4), colour(0.12, 0.25, 0.15)
    for index, paint in enumerate(hills):
        ridge = 0.55 + 0.13 * index + 0.06 * torch.sin((7 - index) * x + 2.5 * index)
        picture = painted(picture, paint, y - ridge - 0.012 * torch.sin(23 * x + index))
    return picture[None]


def network(picture):
    """A blur and an InstanceNorm, whose terms give the whole scene its own colours back."""
    blur, norm = nn.Conv2d(3, 3, 3, groups=3, bias=False), nn.InstanceNorm2d(3, 1e-2, affine=True)
    taps = torch.tensor([1.0, 6.0, 1.0]) / 8
    blur.weight.data[:] = torch.outer(taps, taps)
    norm.weight.data[:] = (picture.var((0, 2, 3)) + norm.eps).sqrt()
    norm.bias.data[:] = picture.mean((0, 2, 3))
    return nn.Sequential(nn.ReplicationPad2d(1), blur, norm).eval()


def tiled(net, picture):
    """Tiles that overlap, and fade into each other."""
    ramp = (torch.arange(TILE) + 0.5).minimum(TILE - 0.5 - torch.arange(TILE)).clamp(max=OVERLAP)
    total, weights = torch.zeros_like(picture), torch.zeros(SIDE, SIDE)
    starts = [*range(0, SIDE - TILE, TILE - OVERLAP), SIDE - TILE]
    for top in starts:
        for left in starts:
            box = (..., slice(top, top + TILE), slice(left, left + TILE))
            total[box] += net(picture[box]) * torch.outer(ramp, ramp)
            weights[box] += torch.outer(ramp, ramp)
    return total / weights


@torch.no_grad()
def main():
    picture = scene()
    net, ours = network(picture), torch.empty_like(picture)
    anfopt.run(net, picture, ours, strategy={"version": 1, "regions": [{"axis": "H", "parts": 6}]})
    whole = net(picture)
    panels = {"One call": whole, "Blended tiles": tiled(net, picture), "anfopt, 6 strips": ours}
    sheet = Image.new("RGB", (len(panels) * (SIDE + 8) - 8, SIDE + 28), "white")
    for index, (title, y) in enumerate(panels.items()):
        pixels = (y[0].permute(1, 2, 0).clamp(0, 1) * 255).round().numpy().astype(np.uint8)
        sheet.paste(Image.fromarray(pixels), (index * (SIDE + 8), 0))
        error = f": off by up to {(y - whole).abs().max():.1g}" * (y is not whole)
        place = index * (SIDE + 8) + SIDE // 2, SIDE + 14
        ImageDraw.Draw(sheet).text(place, title + error, "black", anchor="mm", font_size=15)
    sheet.save(Path(__file__).parent / "images" / "seams.png", optimize=True)


if __name__ == "__main__":
    main()
