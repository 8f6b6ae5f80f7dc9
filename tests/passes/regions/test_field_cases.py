"""Faults that users of other tilers have reported, each as a small model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.check.compare import compare_outputs
from anfopt.ops import ConvBase, Loop
from anfopt.signature.model import example_inputs


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def conv(cin, cout, **options):
    return nn.Conv2d(cin, cout, 3, **{"padding": 1, **options})


def check(module, shape, tmp_path, change=lambda x: x, **region):
    """Every convolution is streamed, and the runtime and the saved file agree with the module."""
    torch.manual_seed(0)
    module = module.eval()
    dtype = next(module.parameters(), torch.empty(0)).dtype
    graph = anfopt.from_torch(module, (torch.zeros(shape, dtype=dtype),))
    x = change(example_inputs(graph)[0])
    result = anfopt.optimize(graph, strategy={"version": 1, "regions": [region]})
    callees = [node.callee for node in result.graph.cnodes()]
    assert any(isinstance(op, Loop) for op in callees)
    assert not any(isinstance(op, ConvBase) for op in callees)
    anfopt.save(result.graph, tmp_path / "m.pt2")
    with torch.no_grad():
        want = module(x)
    for run in (anfopt.to_module(result.graph), torch.export.load(tmp_path / "m.pt2").module()):
        (comparison,) = compare_outputs([run(x)], [want])
        assert comparison.ok, comparison
    return result


@pytest.mark.parametrize("region", [{"tile": {"H": 8}}, {"axis": "W", "parts": 3}], ids=str)
def test_an_upscaler_has_no_seams(region, tmp_path):
    blocks = [Residual(conv(3, 3), nn.LeakyReLU(0.2)) for _ in range(12)]
    tail = [layer for _ in range(2) for layer in (nn.Upsample(scale_factor=2), conv(3, 3))]
    check(nn.Sequential(*blocks, *tail), (1, 3, 45, 61), tmp_path, **region)


@pytest.mark.parametrize("halo", ["keep", "recompute"])
def test_tiles_stay_on_the_pooling_grid(halo, tmp_path):
    module = nn.Sequential(*[nn.Sequential(conv(3, 3), nn.MaxPool2d(2)) for _ in range(3)])
    check(module, (1, 3, 50, 18), tmp_path, axis="H", parts=3, halo=halo)


def test_a_vocoder_has_no_glitch_at_chunk_joins(tmp_path):
    blocks = [Residual(nn.Conv1d(4, 4, 11, dilation=d, padding=5 * d)) for d in (1, 3, 5)]
    module = nn.Sequential(nn.Conv1d(16, 8, 7, padding=3), nn.ConvTranspose1d(8, 4, 16, 8, 4))
    check(module.extend(blocks), (1, 16, 100), tmp_path, tile={"W": 24})


@pytest.mark.parametrize("axis", ["N", "H"])
def test_a_resnet_stem_splits(axis, tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1))
    check(module, (4, 3, 33, 33), tmp_path, axis=axis, parts=3)


def test_a_grouped_transposed_convolution_adds_its_extra_row_once(tmp_path):
    module = nn.Sequential(nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(12))
    check(module, (1, 8, 9, 7), tmp_path, axis="H", parts=4)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    ],
)
def test_pools_keep_their_padding_and_divisors(pool, tmp_path):
    check(pool, (1, 2, 10, 10), tmp_path, lambda x: -1 - x.abs(), tile={"H": 2, "W": 4})


def test_padding_deeper_than_a_strip(tmp_path):
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x.relu(), (1, 0, 7, 9), value=2.0))

    check(Padded(2, 2, 3, dilation=3, padding=3), (1, 2, 5, 6), tmp_path, tile={"H": 2})


def test_pixel_unshuffle_is_never_cut_at_an_odd_row(tmp_path):
    module = nn.Sequential(nn.PixelUnshuffle(2), conv(12, 48), nn.PixelShuffle(4))
    check(module, (1, 3, 34, 34), tmp_path, axis="H", parts=2)


@pytest.mark.parametrize("axis", ["H", "W"])
def test_a_panorama_wraps_around(axis, tmp_path):
    class Wrapped(nn.Conv2d):
        def forward(self, x):
            x = F.pad(x, (1, 1, 0, 0), "circular")
            return super().forward(F.pad(x, (0, 0, 1, 1), "reflect"))

    module = nn.Sequential(Wrapped(3, 4, 3), Wrapped(4, 3, 3))
    result = check(module, (1, 3, 16, 24), tmp_path, tile={axis: 4})
    whole = [getattr(node.abstract, "shape", ()) for node in result.graph.cnodes()]
    assert not any(26 in shape for shape in whole)


def test_logits_are_never_held_whole(tmp_path):
    class Labels(nn.Sequential):
        def forward(self, x):
            logits = F.interpolate(super().forward(x), scale_factor=2, mode="trilinear")
            return logits.softmax(1).argmax(1)

    # In float64, rounding cannot decide a near tie between classes.
    module = Labels(nn.Conv3d(1, 8, 3, padding=1), nn.Conv3d(8, 100, 1)).double()
    result = check(module, (1, 1, 16, 6, 6), tmp_path, tile={"D": 4})
    nodes = [node for graph in result.graph.graphs() for node in graph.cnodes()]
    assert max(getattr(node.abstract, "numel", 0) for node in nodes) <= 100 * 4 * 12 * 12


@pytest.mark.parametrize("tile", [{"H": 4}, {"H": 13, "W": 16}], ids=str)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_keeps_global_coordinates(mode, align_corners, tile, tmp_path):
    module = nn.Sequential(nn.Upsample((30, 30), None, mode, align_corners), conv(2, 2))
    result = check(module, (1, 2, 13, 13), tmp_path, tile=tile)
    assert "Resize" not in [node.type_name for node in result.graph.cnodes()]


def decoder():
    layers = [conv(4, 32), nn.GroupNorm(8, 32), nn.SiLU(), nn.Upsample(scale_factor=2)]
    return nn.Sequential(*layers, conv(32, 3))


@pytest.mark.parametrize("barriers", ["keep", "host", "recompute"])
def test_a_decoder_keeps_its_tone_between_tiles(barriers, tmp_path):
    check(decoder(), (1, 4, 32, 32), tmp_path, tile={"H": 16, "W": 16}, barriers=barriers)


def test_statistics_in_float16_do_not_overflow(tmp_path):
    module = decoder()
    module[0].weight.data *= 8
    module[0].bias.data += 300
    check(module.half(), (1, 4, 32, 32), tmp_path, axis="H", ratio=[1, 9, 3])


class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.head = (
            nn.Sequential(nn.Conv3d(a, b, 3, padding=1), nn.InstanceNorm3d(b), nn.LeakyReLU())
            for a, b in [(1, 4), (4, 8), (8, 2)]
        )
        self.up = nn.ConvTranspose3d(8, 4, 2, 2)

    def forward(self, x):
        skip = self.top(x)
        return self.head(torch.cat([skip, self.up(self.bottom(F.max_pool3d(skip, 2)))], 1))


@pytest.mark.parametrize("barriers", ["keep", "recompute"])
def test_a_3d_unet_shows_no_blocks(barriers, tmp_path):
    tile = {"D": 4, "H": 20, "W": 20}
    check(UNet3d(), (1, 1, 24, 40, 40), tmp_path, tile=tile, barriers=barriers)
