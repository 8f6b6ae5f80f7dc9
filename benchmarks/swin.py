"""A window-attention upscaler, laid out as the lightweight SwinIR is, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW = 8


def _windows(x: Tensor) -> Tensor:
    """From (batch, height, width, channels) to (windows, pixels, channels)."""
    batch, height, width, channels = x.shape
    x = x.view(batch, height // WINDOW, WINDOW, width // WINDOW, WINDOW, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, WINDOW**2, channels)


def _image(windows: Tensor, height: int, width: int) -> Tensor:
    channels = windows.shape[-1]
    x = windows.view(-1, height // WINDOW, width // WINDOW, WINDOW, WINDOW, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, height, width, channels)


def _seams(height: int, width: int, device: torch.device) -> Tensor:
    """For each shifted window, -100 between pixels that the roll brought from opposite edges."""
    rows, columns = (torch.arange(n, device=device) >= n - WINDOW // 2 for n in (height, width))
    sides = _windows((2.0 * rows[:, None] + columns).view(1, height, width, 1))
    return -100.0 * (sides != sides.transpose(1, 2))


class _WindowAttention(nn.Module):
    """With a learned bias for each offset between two pixels of a window."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.project = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        span = 2 * WINDOW - 1
        self.biases = nn.Parameter(torch.randn(span**2, heads) / 2)
        places = (span * torch.arange(WINDOW)[:, None] + torch.arange(WINDOW)).flatten()
        self.register_buffer("offsets", places[:, None] - places + span**2 // 2)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        windows, pixels, channels = x.shape
        q, k, v = self.qkv(x).reshape(windows, pixels, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)
        scores = scores + self.biases[self.offsets].permute(2, 0, 1)
        if mask is not None:
            by_image = scores.view(-1, len(mask), self.heads, pixels, pixels)
            scores = (by_image + mask[:, None]).view(scores.shape)
        mixed = scores.softmax(-1) @ v
        return self.project(mixed.transpose(1, 2).reshape(windows, pixels, channels))


class _Layer(nn.Module):
    """On tokens: (batch, pixels, channels)."""

    def __init__(self, channels: int, heads: int, shift: int) -> None:
        super().__init__()
        self.shift, self.norm = shift, nn.LayerNorm(channels)
        self.attention = _WindowAttention(channels, heads)
        wide = 2 * channels
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, wide), nn.GELU(), nn.Linear(wide, channels)
        )

    def forward(self, tokens: Tensor, height: int, width: int) -> Tensor:
        x, mask = self.norm(tokens).view(len(tokens), height, width, -1), None
        if self.shift:
            x, mask = x.roll((-self.shift, -self.shift), (1, 2)), _seams(height, width, x.device)
        x = _image(self.attention(_windows(x), mask), height, width)
        if self.shift:
            x = x.roll((self.shift, self.shift), (1, 2))
        tokens = tokens + x.view(tokens.shape)
        return tokens + self.mlp(tokens)


class _Group(nn.Module):
    """Layers with plain and shifted windows in turn, then a convolution."""

    def __init__(self, channels: int, heads: int, depth: int) -> None:
        super().__init__()
        shifts = [i % 2 * WINDOW // 2 for i in range(depth)]
        self.layers = nn.ModuleList(_Layer(channels, heads, shift) for shift in shifts)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, tokens: Tensor, height: int, width: int) -> Tensor:
        x = tokens
        for layer in self.layers:
            x = layer(x, height, width)
        x = self.conv(x.transpose(1, 2).unflatten(2, (height, width)))
        return tokens + x.flatten(2).transpose(1, 2)


class SwinUpscaler(nn.Module):
    """2x. The published model has four groups of six layers."""

    def __init__(
        self, channels: int = 60, heads: int = 6, depths: tuple[int, ...] = (4, 4)
    ) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, channels, 3, padding=1)
        self.norm_in, self.norm_out = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.groups = nn.ModuleList(_Group(channels, heads, depth) for depth in depths)
        self.last = nn.Conv2d(channels, channels, 3, padding=1)
        self.upsample = nn.Sequential(nn.Conv2d(channels, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        features = self.first(F.pad(x, (0, -width % WINDOW, 0, -height % WINDOW), "reflect"))
        size = features.shape[2:]
        tokens = self.norm_in(features.flatten(2).transpose(1, 2))
        for group in self.groups:
            tokens = group(tokens, *size)
        deep = self.norm_out(tokens).transpose(1, 2).unflatten(2, size)
        return self.upsample(features + self.last(deep))[..., : 2 * height, : 2 * width]
