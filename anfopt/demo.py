"""The built-in model of `anfopt demo`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .check.measure import Runner


class UNet(nn.Module):
    """A three-level U-Net for segmentation. Heights and widths are multiples of `MULTIPLE`."""

    MULTIPLE = 4

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.down1 = _block(3, width)
        self.down2 = _block(width, 2 * width)
        self.bottom = _block(2 * width, 4 * width)
        self.pool = nn.MaxPool2d(2)
        self.grow2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.up2 = _block(4 * width, 2 * width)
        self.grow1 = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up1 = _block(2 * width, width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        full = self.down1(x)
        half = self.down2(self.pool(full))
        x = self.bottom(self.pool(half))
        x = self.up2(torch.cat([half, self.grow2(x)], 1))
        x = self.up1(torch.cat([full, self.grow1(x)], 1))
        logits: Tensor = self.head(x)
        return logits


def _block(before: int, after: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (before, after):
        conv, norm = nn.Conv2d(channels, after, 3, padding=1), nn.BatchNorm2d(after)
        nn.init.kaiming_normal_(conv.weight)  # carries the signal to the output
        nn.init.normal_(norm.bias, std=0.1)
        layers += [conv, norm, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def demo_model() -> UNet:
    """The same seeded model in every process."""
    torch.manual_seed(0)
    return UNet().eval().requires_grad_(False)


def eager(device: str) -> Runner:
    """The engine that runs the model as written."""
    model = demo_model().to(device)
    return lambda inputs: [model(*inputs)]
