"""Public architectures in plain torch, for machines that lack their libraries, and tiling."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _activated(channels: int, width: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, channels, 1e-6), nn.SiLU(), nn.Conv2d(channels, width, 3, padding=1)]


class _Residual(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_activated(channels, width), *_activated(width, width))
        self.shortcut = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        return self.shortcut(x) + y


class _Attention(nn.Module):
    """One head, over all pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, 1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x.flatten(2)).transpose(1, 2)
        heads = (layer(pixels)[:, None] for layer in (self.query, self.key, self.value))
        mixed = self.out(F.scaled_dot_product_attention(*heads)[:, 0])
        return mixed.transpose(1, 2).reshape(x.shape) + x


def vae_decoder(widths: Sequence[int] = (128, 256, 512, 512)) -> nn.Module:
    """Stable Diffusion's, as `diffusers` has it."""
    channels = widths[-1]
    layers = [nn.Conv2d(4, channels, 3, padding=1), _Residual(channels, channels)]
    layers += [_Attention(channels), _Residual(channels, channels)]
    for level, width in enumerate(reversed(widths)):
        if level:
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(channels, channels, 3, padding=1)]
        layers += [_Residual(channels, width), _Residual(width, width), _Residual(width, width)]
        channels = width
    return nn.Sequential(*layers, *_activated(channels, 3))


def _twice(dims: int, channels: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given in (channels, width):
        norm = nn.InstanceNorm3d(width, affine=True) if dims == 3 else nn.BatchNorm2d(width)
        layers += [getattr(nn, f"Conv{dims}d")(given, width, 3, padding=1), norm]
        layers.append(nn.LeakyReLU(0.1, inplace=True))
    return Block(*layers)


class Block(nn.Sequential):
    """The layers that one would wrap in `torch.utils.checkpoint`."""


class UNet3D(nn.Module):
    """MONAI's `BasicUNet`, for extents that are multiples of 16."""

    dims, inputs = 3, 1

    def __init__(self, widths: Sequence[int] = (16, 16, 32, 64, 128), classes: int = 2) -> None:
        super().__init__()
        dims, pairs = self.dims, itertools.pairwise((self.inputs, *widths))
        self.down = nn.ModuleList(_twice(dims, *pair) for pair in pairs)
        self.up = nn.ModuleList()
        for level in reversed(range(len(widths) - 1)):
            deep, width = widths[level + 1], widths[level]
            raised = deep // 2 if level else deep
            enlarge = getattr(nn, f"ConvTranspose{dims}d")(deep, raised, 2, 2)
            self.up.append(nn.ModuleList([enlarge, _twice(dims, width + raised, width)]))
        self.head = getattr(nn, f"Conv{dims}d")(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        pool = F.max_pool3d if self.dims == 3 else F.max_pool2d
        for block in self.down:
            skips.append(block(pool(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in self.up:
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


class UNet2D(UNet3D):
    """With BatchNorm."""

    dims, inputs = 2, 3


def _normed(channels: int, width: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(width)]


class _Basic(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        first, second = _normed(channels, width, 3, stride), _normed(width, width, 3, 1)
        self.body = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        self.shortcut = nn.Sequential(*(_normed(channels, width, 1, 2) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet18(classes: int = 1000) -> nn.Module:
    stem = Block(*_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = (Block(_Basic(*pair)) for pair in itertools.pairwise(widths))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)
    return nn.Sequential(stem, *blocks, *head)


def in_tiles(model: Callable[[Tensor], Tensor], x: Tensor, tile: int) -> Tensor:
    """The usual way to save memory, as in `diffusers`: each tile runs alone, and where two overlap,
    by a quarter, one fades into the other. It does not give the same answer."""
    overlap, axes = tile // 4, range(2, x.dim())
    starts = [range(0, max(x.shape[axis] - overlap, 1), tile - overlap) for axis in axes]
    result = None
    for corner in itertools.product(*starts):
        window = x[(..., *(slice(start, start + tile) for start in corner))]
        piece = model(window)
        zoom = piece.shape[2] // window.shape[2]
        if result is None:
            result = piece.new_zeros(*piece.shape[:2], *(n * zoom for n in x.shape[2:]))
        ramp = torch.linspace(0, 1, overlap * zoom, device=x.device, dtype=piece.dtype)
        place = result
        for axis, start, own in zip(axes, corner, starts, strict=True):
            rise = ramp.reshape(-1, *[1] * (x.dim() - 1 - axis))
            if start != own[0]:
                piece.narrow(axis, 0, len(ramp)).mul_(rise)
            if start != own[-1]:
                piece.narrow(axis, -len(ramp), len(ramp)).mul_(1 - rise)
            place = place.narrow(axis, start * zoom, piece.shape[axis])
        place += piece
    return result
