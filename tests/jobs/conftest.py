import numpy as np
import pytest
import torch
from torch import nn

import anfopt


class UNet(nn.Module):
    """Takes multiples of 4."""

    def __init__(self, inputs=3, outputs=3, norm=False, dims=2):
        super().__init__()
        conv, up = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")
        self.stem = nn.Sequential(conv(inputs, 4, 3, padding=1), nn.ReLU())
        self.down = nn.Sequential(conv(4, 4, 4, 4), nn.GroupNorm(2, 4) if norm else nn.ReLU())
        self.up, self.head = up(4, 4, 4, 4), conv(8, outputs, 3, padding=1)

    def forward(self, x):
        skip = self.stem(x)
        return self.head(torch.cat([skip, self.up(self.down(skip))], 1)) + 0.5


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def unet():
    return lambda *args, **keywords: UNet(*args, **keywords).eval()


@pytest.fixture(scope="session")
def graph_of():
    """Exports at one size, which is quick."""
    return lambda net, *shape: anfopt.from_torch(net.eval(), torch.zeros(shape))


@pytest.fixture
def noise():
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=np.uint8: (generator.random(shape) * 255).astype(dtype)


@pytest.fixture(scope="session")
def same():
    def check(got, want):
        got, want = np.asarray(got), np.asarray(want)
        assert got.shape == want.shape
        assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()

    return check
