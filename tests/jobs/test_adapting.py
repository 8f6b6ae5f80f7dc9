"""Data as people save it gives the model's own answer on what they would have passed it."""

import functools

import nibabel
import numpy as np
import pytest
import soundfile
import tifffile
import torch
import torch.nn.functional as F
import zarr
from PIL import Image
from torch import nn

import anfopt
from anfopt.data import Meta, create_sink, open_source
from anfopt.data.meta import Geo, as_matrix
from anfopt.errors import InputError, ModelError

run = functools.partial(anfopt.run, any_size=True)  # an export at one size is quick


def planes(pixels):
    return torch.from_numpy(np.atleast_3d(pixels).astype(np.float32)).permute(2, 0, 1)[None]


def pixels_of(y):
    return y[0].permute(1, 2, 0).numpy()


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def test_a_picture_is_scaled_padded_cropped_and_rounded(unet, graph_of, noise, capsys):
    net, pixels = unet(), noise(21, 30, 3)
    Image.fromarray(pixels).save("in.PNG")
    ran = run(graph_of(net, 1, 3, 8, 8), "in.PNG", "out.png", mean=[0.4, 0.5, 0.6], std=0.1)
    x = (planes(pixels) / 255 - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.1
    want = pixels_of(net(F.pad(x, (0, 2, 0, 3), "replicate")))[:21, :30] * 255
    assert want.min() < 0 and want.max() > 255
    assert np.abs(np.array(Image.open("out.png")) - want.clip(0, 255)).max() < 0.501
    assert ran.outputs[0][1:] == ("out.png", (21, 30, 3), np.uint8)
    said = capsys.readouterr().err
    assert all(words in said for words in ("0..1", "repeated up to a size", "fully convolutional"))


@pytest.mark.parametrize(
    ("mode", "wanted"), [("L", "RGB"), ("P", "RGB"), ("RGBA", "RGB"), ("LA", "RGB"), ("RGBA", "L")]
)
def test_channels_are_matched(mode, wanted, graph_of, noise, same):
    net = nn.Conv2d(len(wanted), 2, 3)
    image = Image.fromarray(noise(9, 12, 4)).convert("RGB" if mode == "P" else mode).convert(mode)
    image.save("in.png")
    run(graph_of(net, 1, len(wanted), 9, 12), "in.png", "out.tif")
    x = np.array(image.convert("RGB")) / 255
    same(
        tifffile.imread("out.tif"),
        pixels_of(net(planes(x @ [0.299, 0.587, 0.114] if wanted == "L" else x))),
    )


def test_sixteen_bits_stay_sixteen(graph_of, noise):
    pixels = noise(5, 6, dtype=np.uint16) * 257 + 1
    Image.fromarray(pixels).save("in.png")
    run(graph_of(nn.ReLU(), 1, 1, 5, 6), "in.png", "out.png")
    assert np.array_equal(np.array(Image.open("out.png")), pixels)


def test_a_channels_last_model_is_told_from_its_graph(graph_of, noise, same):
    net, bands = ChannelsLast(nn.Conv2d(6, 5, 3)), noise(6, 9, 12)
    tifffile.imwrite("in.tif", bands, photometric="minisblack", planarconfig="separate")
    run(graph_of(net, 1, 6, 6, 6), "in.tif", "out.npy", scale="1/255")
    same(np.load("out.npy"), net[0](torch.from_numpy(bands) / 255))


def test_a_scan_gives_labels_on_its_own_grid(graph_of, noise):
    net, affine = (
        nn.Sequential(nn.Conv3d(1, 4, 3), nn.AvgPool3d((2, 1, 1))),
        np.diag([2.0, 3, 4, 1]),
    )
    image = nibabel.Nifti1Image(noise(10, 8, 7, dtype=np.int16), affine)
    image.header.set_slope_inter(2, -100)
    nibabel.save(image, "ct.nii.gz")
    graph = graph_of(net, 1, 1, 8, 8, 8)
    run(graph, "ct.nii.gz", "labels.nii.gz", mean=150, std=30, argmax=True)
    x = (torch.from_numpy(nibabel.load("ct.nii.gz").get_fdata()).float()[None, None] - 150) / 30
    labels = nibabel.load("labels.nii.gz")
    assert labels.get_data_dtype() == np.uint8
    assert np.array_equal(labels.dataobj, net(x)[0].argmax(0))
    assert np.allclose(labels.affine, [[4, 0, 0, 3], [0, 3, 0, 3], [0, 0, 4, 4], [0, 0, 0, 1]])
    run(graph, "ct.nii.gz", "turned.nii", mean=150, std=30, argmax=True, axes="ZYX")
    turned = nibabel.load("turned.nii")
    assert np.array_equal(turned.dataobj, net(x.transpose(2, 4))[0].argmax(0).transpose(0, 2))
    assert turned.header.get_zooms() == (2, 3, 8)


def test_a_map_keeps_its_corner_at_twice_the_resolution(graph_of, noise):
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500, 900, 0))]
    tifffile.imwrite("in.tif", noise(8, 9, dtype=np.float32), extratags=tags)
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.PixelShuffle(2))
    run(graph_of(net, 1, 1, 8, 9), "in.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        tags = file.pages[0].tags
        assert file.pages[0].shape == (12, 14) and tags[33550].value[:2] == (5, 5)
        assert tags[33922].value == (0, 0, 0, 510, 890, 0)


class Coarse(nn.Conv2d):
    def forward(self, x):
        return F.interpolate(super().forward(x), x.shape[2:], mode="bilinear")


def test_a_resize_back_to_the_input_overlays_it_at_any_size(graph_of, noise, same):
    net, values = Coarse(1, 1, 3, 4, 1), noise(18, 23, dtype=np.float32)
    holed(values, None)
    run(graph_of(net, 1, 1, 8, 8), "in.tif", "out.tif")
    with open_source("out.tif") as got, open_source("in.tif") as given:
        assert got.meta.geo.matrix == given.meta.geo.matrix
        same(got.read(), net(F.pad(planes(values), (0, 1, 0, 2), "replicate"))[0, 0, :18, :23])


def test_stereo_goes_through_a_mono_model_channel_by_channel(graph_of, noise):
    net, sound = nn.ConvTranspose1d(1, 1, 4, 2, 1), noise(50, 2, dtype=np.int16) * 100
    soundfile.write("in.wav", sound, 8000)
    run(graph_of(net, 1, 1, 16), "in.wav", "out.flac")
    got, rate = soundfile.read("out.flac", dtype="int16")
    want = net(torch.from_numpy(sound.T[:, None] / 32768).float())[:, 0].T.numpy() * 32768
    assert rate == 16000 and np.abs(got - want.clip(-32768, 32767)).max() < 0.51


def test_a_mean_far_from_zero_loses_no_digits(graph_of, noise, same):
    x, y = noise(4, 5, dtype=np.int32) + 10**9, np.empty((4, 5), np.float32)
    run(graph_of(nn.ReLU(), 1, 1, 4, 5), x, y, scale=1, mean=10**9 + 0.5, std=2)
    same(y, np.maximum(x - (10**9 + 0.5), 0) / 2)


def test_labels_take_the_smallest_type(graph_of, noise):
    net, x = nn.Conv2d(1, 300, 1), noise(1, 1, 4, 5, dtype=np.float32) - 128
    graph = graph_of(net, 1, 1, 4, 5)
    run(graph, x, "labels.zarr", argmax=True)
    labels = zarr.open("labels.zarr")
    assert labels.dtype == np.uint16 and np.array_equal(labels, net(torch.from_numpy(x)).argmax(1))
    with pytest.raises(InputError, match="uint8 cannot hold 300 labels"):
        run(graph, x, "labels.npy", argmax=True, dtype="uint8")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_dtype_rounds_and_clamps(dtype, graph_of):
    x = np.array([[[[-1e30, -0.6, 1.5, 2.6, np.nan, np.inf]]]], np.float32)
    run(graph_of(nn.Identity(), *x.shape), x, "y.npy", dtype=dtype)
    limits, got = np.iinfo(dtype), np.load("y.npy").ravel()
    assert got.dtype == dtype and got[:5].tolist() == [limits.min, max(-1, limits.min), 2, 3, 0]
    assert limits.max - got[5] < 1025 if dtype == "int64" else got[5] == limits.max


def test_slices_run_as_a_batch(graph_of, noise, same):
    net, stack = nn.Conv2d(1, 1, 3), noise(5, 8, 9, dtype=np.float32)
    tifffile.imwrite("in.tif", stack, photometric="minisblack", metadata={"axes": "ZYX"})
    graph = graph_of(net, 1, 1, 8, 9)
    with pytest.raises(InputError, match="--axes NYX as a batch"):
        run(graph, "in.tif", "out.tif")
    run(graph, "in.tif", "out.tif", axes="NYX")
    same(tifffile.imread("out.tif"), net(torch.from_numpy(stack)[:, None])[:, 0])


@pytest.mark.parametrize(
    ("shape", "keywords", "words"),
    [
        ((8, 9, 3), {}, "--scale 1 or --scale 1/255"),
        ((3, 9, 3), {"scale": 1}, "--axes CYX or --axes YXC"),
        ((1, 8, 9, 3), {"scale": 1}, "--axes"),
        ((8, 9, 5), {"scale": 1, "axes": "HWC"}, "has 5 channels, and the model takes 3"),
        ((8, 9, 3), {"scale": 1, "mean": "1,2"}, "--mean has 2 values"),
        ((8, 9, 3), {"scale": "1/0"}, "--scale takes numbers"),
        ((8, 9, 3), {"scale": 1, "std": 0}, "--std cannot be 0"),
        ((8, 9, 3), {"scale": {"y": 1}}, "no input 'y'"),
        ((8, 9, 3), {"scale": 1, "axes": "YX"}, "names 2 axes"),
        ((8, 9, 3), {"scale": 1, "argmax": True}, "two or more classes"),
        ((8, 9, 3), {"scale": 1, "dtype": "float32"}, "PNG holds uint8, uint16"),
    ],
)
def test_what_is_unclear_names_its_flag(shape, keywords, words, graph_of, noise, tmp_path):
    with pytest.raises(InputError, match=words):
        run(graph_of(nn.Conv2d(3, 1, 1), 1, 3, 8, 9), noise(*shape), "out.png", **keywords)
    assert not list(tmp_path.iterdir())


class Positions(nn.Module):
    def forward(self, x):
        return x + torch.arange(16.0)


@pytest.mark.parametrize(
    "layer", [Positions(), nn.AdaptiveAvgPool2d(2), nn.Upsample(8), nn.Flatten(1)], ids=repr
)
def test_a_model_that_holds_its_size_says_how_to_export(layer, graph_of, noise):
    graph = graph_of(nn.Sequential(nn.Conv2d(1, 1, 1), layer), 1, 1, 16, 16)
    with pytest.raises(ModelError, match=r"exported for .*16x16.*dynamic_shapes"):
        run(graph, noise(32, 32, dtype=np.float32), "out.npy")


def test_a_classifier_of_one_size_takes_another(graph_of, noise, same):
    layers = nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
    net, pixels = nn.Sequential(*layers), noise(20, 31, 3)
    run(graph_of(net, 1, 3, 8, 8), pixels, "out.npy", scale=1)
    same(np.load("out.npy"), net(planes(pixels))[0])


def holed(values, nodata):
    geo = Geo(as_matrix(np.eye(4)))
    with create_sink(
        "in.tif", values.shape, values.dtype, "YX", Meta(geo=geo, nodata=nodata)
    ) as sink:
        sink.write((), values)


def written(path):
    with open_source(path) as source:
        return source.read(), source.meta.nodata


class Labels(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(1)


def test_nodata_marks_what_it_reaches_and_no_more(unet, graph_of, noise, same):
    net, values = unet(1, 3), noise(32, 36, dtype=np.int16)
    values[9, 20] = values[31, 0] = -9999
    holed(values, -9999)
    want = pixels_of(net(planes(np.where(values < 0, np.nan, values / 255))))
    reached, graph = np.isnan(want).any(2), graph_of(net, 1, 1, 32, 36)
    run(graph, "in.tif", "scores.tif", scale="1/255")
    got, nodata = written("scores.tif")
    assert np.isnan(nodata) and np.array_equal(np.isnan(got).any(2), reached)
    same(got[~reached], want[~reached])
    run(graph, "in.tif", "a.tif", scale="1/255", argmax=True)
    run(graph_of(Labels(net), 1, 1, 32, 36), "in.tif", "b.tif", scale="1/255")
    run(graph, "in.tif", "c.zarr", scale="1/255", argmax=True)
    assert zarr.open("c.zarr").fill_value == 255
    for got, nodata in map(written, ("a.tif", "b.tif", "c.zarr")):
        assert nodata == 255 and np.array_equal(got, np.where(reached, 255, want.argmax(2)))


class Gated(nn.GroupNorm):
    def forward(self, x):
        y = super().forward(x)
        return (
            y * x.mean((2, 3), keepdim=True)
            + x.amax((2, 3), keepdim=True)
            + x.std((2, 3), keepdim=True, correction=0)
        )


def test_statistics_leave_nodata_out(graph_of, noise, same):
    net, values = nn.Sequential(nn.Conv2d(1, 4, 1), Gated(2, 4)), noise(40, 30, dtype=np.float32)
    values[25:] = -1
    holed(values, -1)
    run(graph_of(net, 1, 1, 40, 30), "in.tif", "out.tif", std=100)
    got, _ = written("out.tif")
    assert np.isnan(got[25:]).all()
    same(got[:25], pixels_of(net(planes(values[:25] / 100))))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "u4", "i4", "u8"])
def test_nodata_is_found_in_every_integer_type(dtype, graph_of, noise, same):
    net, values = nn.Conv2d(1, 1, 3), noise(9, 10, dtype=dtype) // 2 | 1
    values[4, 4] = 0
    holed(values, 0)
    run(graph_of(net, 1, 1, 9, 10), "in.tif", "out.tif", scale=1)
    got, want = written("out.tif")[0], net(planes(np.where(values, values, np.nan)))[0, 0].numpy()
    assert np.array_equal(np.isnan(got), np.isnan(want))
    same(np.nan_to_num(got), np.nan_to_num(want))


def test_slices_reach_the_model_in_the_order_given(graph_of, noise, same):
    net, values = nn.Conv2d(1, 1, (3, 5)), noise(9, 10, 4, dtype=np.float32)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "in.nii")
    run(graph_of(net, 1, 1, 8, 8), "in.nii", "out.nii", axes="YXN")
    got = nibabel.load("out.nii")
    same(got.dataobj, net(torch.from_numpy(values.T.copy())[:, None])[:, 0].numpy().T)
    assert got.affine[:3, 3].tolist() == [2, 1, 0]


def test_an_array_saved_as_pages_is_told_its_flag(graph_of, noise):
    tifffile.imwrite("in.tif", noise(9, 10, 5, dtype=np.float32))
    with pytest.raises(InputError, match="pass --axes YXC"):
        run(graph_of(nn.Conv2d(5, 1, 3), 1, 5, 8, 8), "in.tif", "out.tif")


def test_a_folder_gives_the_true_causes(graph_of, noise, tmp_path):
    graph = graph_of(nn.Conv2d(3, 3, 1), 1, 3, 32, 32)
    with pytest.raises(InputError, match="cannot read in: there is no such"):
        run(graph, "in", "out")
    (tmp_path / "in/inner").mkdir(parents=True)
    Image.fromarray(noise(32, 32, 3)).save("in/a.jpg")
    (tmp_path / "in/b.jpg").write_bytes((tmp_path / "in/a.jpg").read_bytes()[:-300])
    with pytest.raises(InputError) as caught:
        run(graph, "in", "out")
    assert "truncated" in caught.value.failed["in/b.jpg"]
    assert "inner, since folders are not entered" in caught.value.ran.assumed[0]


class Pair(nn.Module):
    """Each input must be a multiple of 4. They are `tied` by a factor, or not at all."""

    def __init__(self, unet, tied):
        super().__init__()
        self.net, self.tied = unet(1, 1), tied

    def forward(self, a, b):
        a, b = self.net(a), self.net(b)
        return a + (F.interpolate(b, scale_factor=self.tied) if self.tied else b.mean())


@pytest.mark.parametrize(
    ("tied", "rows", "padded"),
    [(1, 20, None), (1, 1, None), (2, 9, None), (2, 11, 12), (0, 22, 24)],
)
def test_padding_does_not_hide_inputs_of_different_sizes(tied, rows, padded, unet, noise, same):
    net, width = Pair(unet, tied).eval(), 16 // (tied or 1)
    a, b = noise(21, 16, dtype=np.float32), noise(rows, width, dtype=np.float32)
    graph = anfopt.from_torch(net, (torch.zeros(1, 1, 16, 16), torch.zeros(1, 1, width, width)))
    if padded is None:
        with pytest.raises(InputError, match=r"sizes do not go together: .*x21x16"):
            run(graph, {"a": a, "b": b}, "out.npy")
        return
    run(graph, {"a": a, "b": b}, "out.npy")
    a, b = np.pad(a, ((0, 3), (0, 0)), "edge"), np.pad(b, ((0, padded - rows), (0, 0)), "edge")
    same(np.load("out.npy"), net(planes(a), planes(b))[0, 0, :21])


class Sign(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).sign()


def test_nodata_passes_a_function_that_drops_nan(graph_of, noise):
    values = noise(6, 7) | 1
    values[2, 3] = 0
    holed(values, 0)
    run(graph_of(Sign(1, 1, 1), 1, 1, 6, 7), "in.tif", "out.tif", scale=1)
    assert np.array_equal(np.isnan(written("out.tif")[0]), values == 0)


def test_a_folder_of_jpegs_takes_labels_in_other_formats(graph_of, noise, tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(noise(8, 8, 3)).save("in/a.jpg")
    conv, x = nn.Conv2d(3, 4, 1), planes(np.array(Image.open("in/a.jpg"))) / 255
    run(graph_of(Labels(conv), 1, 3, 8, 8), "in", "out")
    assert np.array_equal(Image.open("out/a.png"), conv(x)[0].argmax(0))
    net = nn.Sequential(conv, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    run(graph_of(net, 1, 3, 8, 8), "in", "out", argmax=True)
    assert np.load("out/a.jpg.npy") == net(x).argmax()
    ran = run(graph_of(conv, 1, 3, 8, 8), "in/a.jpg", "scores.png")
    assert "written as alpha" in ran.assumed[-1]
