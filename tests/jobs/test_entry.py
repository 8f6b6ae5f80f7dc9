import functools
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zarr
from PIL import Image
from torch import nn

import anfopt
from anfopt.data import pictures
from anfopt.errors import InputError
from anfopt.formats.pt2 import modules

run = functools.partial(anfopt.run, any_size=True)  # an export at one size is quick


@pytest.fixture(scope="module")
def double(graph_of):
    class Double(nn.Module):
        def forward(self, x):
            return x * 2

    return graph_of(Double(), 1, 3, 4, 4)


@pytest.fixture
def photos(noise):
    os.mkdir("photos")

    def save(name, height=6, width=5):
        pixels = noise(height, width, 3) // 2
        Image.fromarray(pixels).save(f"photos/{name}")
        return pixels

    return save


def test_arrays_of_the_models_rank_are_taken_as_they_are(unet, graph_of, noise, same):
    net, x = unet(norm=True), noise(1, 3, 64, 40, dtype=np.float32)
    np.save("x.npy", x)
    y = zarr.create_array("y.zarr", shape=x.shape, chunks=(1, 3, 16, 16), dtype="f4")
    ran = run(graph_of(net, *x.shape), np.load("x.npy", mmap_mode="r"), y, max_memory="32MiB")
    same(y[:], net(torch.from_numpy(x)))
    assert not ran.assumed


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 2, 3, padding=1)

    def forward(self, image, mask):
        y = self.conv(torch.cat([image, mask], 1))
        return {"scores": y, "small": F.avg_pool2d(y, 2)}


def test_inputs_and_outputs_go_by_name(noise, same):
    net, image, mask = Pair().eval(), noise(6, 8, 3), noise(6, 8, dtype=np.float32)
    x = torch.from_numpy(image).permute(2, 0, 1)[None], torch.from_numpy(mask)[None, None]
    small = np.empty((2, 3, 4), np.float32)
    sinks = {"scores": "scores.npy", "small": small}
    run(net, {"image": image, "mask": mask}, sinks, scale={"image": 1 / 255})
    want = net(x[0] / 255, x[1])
    same(np.load("scores.npy"), want["scores"][0].permute(1, 2, 0))
    same(small, want["small"][0])


def test_a_module_is_captured_once_for_a_folder(unet, photos, monkeypatch):
    net, exports, export = unet(), [], modules.from_torch
    monkeypatch.setattr(modules, "from_torch", lambda *args: exports.append(1) or export(*args))
    given = {f"{size[0]}.png": photos(f"{size[0]}.png", *size) for size in [(16, 16), (22, 33)]}
    run(net, "photos", "out/new")
    assert len(exports) == 1
    for name, pixels in given.items():
        height, width, _ = pixels.shape
        x = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
        y = net(F.pad(x, (0, -width % 4, 0, -height % 4), "replicate"))[0, :, :height, :width]
        want = y.permute(1, 2, 0).clamp(0, 1).numpy() * 255
        assert np.abs(np.array(Image.open(f"out/new/{name}")) - want).max() < 0.501


def test_a_module_keeps_its_own_branch_on_the_size(noise, same):
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (0, 1), value=9.0) if x.shape[-1] % 2 else x)

    net, x = Padded(1, 1, 3).eval(), noise(1, 1, 8, 9, dtype=np.float32)
    run(net, x, "y.npy")
    same(np.load("y.npy"), net(torch.from_numpy(x)))
    with pytest.raises(InputError, match=r"call \.eval"):
        run(nn.BatchNorm2d(1), x, "y.npy")


def test_a_folder_keeps_names_and_passes_over_other_files(double, photos, capsys):
    given = {name: photos(name, height) for height, name in enumerate(["a.PNG", "b.c.png"], 3)}
    for name in ("._a.PNG", "notes.txt", "empty.jpg"):
        Path("photos", name).touch()
    os.mkdir("photos/old")
    with pytest.raises(InputError, match="1 of 3 files") as caught:
        run(double, "photos", "out", max_memory="64MiB")
    assert list(caught.value.failed) == ["photos/empty.jpg"] and len(caught.value.ran.outputs) == 2
    assert sorted(os.listdir("out")) == sorted(given)
    assert all(np.array_equal(Image.open(f"out/{name}"), x * 2) for name, x in given.items())
    said = capsys.readouterr().err
    assert "passed over notes.txt, of" in said and "._a" not in said and said.count("0..1\n") == 1


def test_a_file_is_encoded_while_the_next_is_decoded_and_a_full_disk_skips_it(
    double, photos, monkeypatch
):
    for name in "abc":
        photos(f"{name}.png")
    decoded, read, finish = threading.Event(), pictures.Reader._read, pictures.FileWriter.finish

    def reading(source, box):
        if source.name.endswith("c.png"):
            decoded.set()
        return read(source, box)

    def finishing(writer):
        finish(writer)
        if writer._layout.name == "a.png":
            raise OSError(28, "No space left on device" if decoded.wait(30) else "No overlap")

    monkeypatch.setattr(pictures.Reader, "_read", reading)
    monkeypatch.setattr(pictures.FileWriter, "finish", finishing)
    with pytest.raises(InputError) as caught:
        run(double, "photos", "out")
    assert caught.value.failed == {
        "photos/a.png": "cannot write out/a.png: No space left on device"
    }
    assert sorted(os.listdir("out")) == ["b.png", "c.png"]


def test_outputs_that_would_collide_are_refused_before_any_work(double, photos):
    photos("a.png"), photos("a.jpg")
    with pytest.raises(InputError, match=r"both photos/a.jpg and photos/a.png would be"):
        run(double, "photos", "out", argmax=True)
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    ("source", "sink"),
    [
        ("photos/a.png", "photos/../photos/a.png"),
        ("photos/a.png", "links/b.png"),
        ("links/b.png", "photos/a.png"),
        ("photos/a.png", "hard.png"),
        ("photos", "photos/."),
        ("photos", "alias"),
        ("photos", "links"),
        ("x.zarr", "x.zarr/y.zarr"),
        ("x.zarr/in.png", "x.zarr"),
    ],
)
def test_an_input_is_never_overwritten(source, sink, double, photos):
    photos("a.png"), photos("b.png")
    zarr.create_array("x.zarr", data=np.ones((1, 3, 4, 4), np.float32))
    os.mkdir("links")
    os.symlink("../photos/a.png", "links/b.png"), os.symlink("photos", "alias")
    os.link("photos/a.png", "hard.png"), os.link("photos/b.png", "x.zarr/in.png")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="the input"):
        run(double, source, sink)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_nor_is_an_array(double):
    x = np.ones((1, 3, 4, 4), np.float32)
    np.save("x.npy", x)
    zarr.create_array("x.zarr", data=x)
    pairs = [
        (x, x[...]),
        (np.load("x.npy", mmap_mode="r"), "x.npy"),
        ("x.zarr", zarr.open("x.zarr")),
    ]
    for source, sink in pairs:
        with pytest.raises(InputError, match="the input"):
            run(double, source, sink)


def test_modules_send_a_mapped_file_to_run(graph_of):
    net = nn.Conv2d(1, 1, 1).eval()
    x = np.lib.format.open_memmap("x.npy", "w+", np.float32, (1, 1, 4, 4))
    for module in (anfopt.compile(net), anfopt.to_module(graph_of(net, 1, 1, 4, 4))):
        with pytest.raises(InputError, match=r"memmap: anfopt\.run"):
            module(x)


def test_scores_that_no_picture_holds_go_to_arrays(graph_of, photos, same):
    net, pixels = nn.Conv2d(3, 5, 1), photos("a.png")
    run(graph_of(net, 1, 3, 4, 4), "photos", "out")
    want = net(torch.from_numpy(pixels).permute(2, 0, 1) / 255).permute(1, 2, 0)
    assert os.listdir("out") == ["a.png.npy"]
    same(np.load("out/a.png.npy"), want)
