import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from anfopt import load
from anfopt.cli.inputs import read_inputs
from anfopt.cli.options import Data


def image(height=24):
    return np.random.default_rng(0).standard_normal((1, 3, height, 20), dtype=np.float32)


def assert_answer(got, net, x):
    torch.testing.assert_close(torch.from_numpy(got), net(torch.from_numpy(x)))


@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_any_layout_of_an_npy_gives_the_models_answer(anfopt, model, net, stored):
    np.save("x.npy", stored(image()))
    ran = anfopt("run", model, "--input", "image=x.npy", "-o", "y.NPY")
    assert ran.status == 0, ran.err
    assert_answer(np.load("y.NPY"), net, image())


@pytest.mark.parametrize("planned", [False, True])
def test_dynamic_extents_come_from_the_input(anfopt, dynamic_model, net, strategy, planned):
    np.save("x.npy", image(37))
    plan = ["--strategy", strategy("nodes: {head: {axis: H, parts: 3}}")] if planned else []
    ran = anfopt("run", dynamic_model, "--input", "image=x.npy", "-o", "y.npz", *plan)
    assert ran.status == 0, ran.err
    assert_answer(np.load("y.npz")["output"], net, image(37))


@pytest.mark.parametrize("plan", [[], ["--max-memory", "1MiB"]])
def test_a_model_that_writes_to_its_input_leaves_the_file_alone(anfopt, export, plan):
    net = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Conv2d(3, 3, 1))
    model = export(net.requires_grad_(False), torch.from_numpy(image(200)))
    np.save("x.npy", image(200))
    ran = anfopt("run", model, "--input", "input=x.npy", "-o", "y.npy", *plan)
    assert ran.status == 0, ran.err
    assert_answer(np.load("y.npy"), net, image(200))
    assert np.array_equal(np.load("x.npy"), image(200))


def test_named_outputs_constants_and_bfloat16(anfopt, export):
    class Scaled(torch.nn.Module):
        def forward(self, x, *, gain):
            return {"file": x * gain, "allow_pickle": x + 1}

    model = export(Scaled(), torch.ones(4, dtype=torch.bfloat16), kwargs={"gain": 3})
    np.save("x.npy", np.arange(4, dtype=np.float32))
    assert "2 outputs" in anfopt("run", model, "--input", "x=x.npy", "-o", "y.npy").error
    assert anfopt("run", model, "--input", "x=x.npy", "-o", "y.npz").status == 0
    found = {name: array.tolist() for name, array in np.load("y.npz").items()}
    assert found == {"file": [0, 3, 6, 9], "allow_pickle": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--input image=FILE"),
        (["--input", "imag=x.npy"], "did you mean 'image'"),
        (["--input", "image=absent.npy"], "absent.npy: No such file"),
        (["--input", "image=bytes.npy"], "--scale 1 or --scale 1/255"),
        (["--input", "image=last.npy"], "name them with --axes"),
        (["--input", "image=x.npy", "-o", "scores=z.npy"], "name each one"),
        (["--input", "image=objects.npy"], "objects.npy: it is not a whole .npy file"),
        (["--input", "image=cut.npy"], "cut.npy: it is not a whole .npy file"),
        (["--input", "image=empty.npy"], "empty.npy: it is not a whole .npy file"),
        (["--input", "image=x.npy", "--device", "cuda:63"], "no cuda:63"),
    ],
)
def test_bad_inputs_are_named_and_write_nothing(anfopt, model, flags, words):
    np.save("x.npy", image())
    np.save("bytes.npy", image().astype(np.uint8))
    np.save("last.npy", image().transpose(0, 2, 3, 1))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:200])
    Path("empty.npy").touch()
    assert words in anfopt("run", model, "-o", "y.npy", *flags).error
    assert not os.path.exists("y.npy")


def photo(path, height=24):
    pixels = np.random.default_rng(height).integers(256, size=(height, 20, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def test_a_folder_is_done_but_for_its_bad_file(anfopt, model, net):
    os.mkdir("photos")
    given = {
        name: photo(f"photos/{name}", height) for name, height in [("a.png", 9), ("c.png", 30)]
    }
    Path("photos/b.png").write_bytes(Path("photos/c.png").read_bytes()[:200])
    flags = "--argmax", "--any-size", "--mean", ".5,.4,.3"
    ran = anfopt("run", model, "--input", "photos", "-o", "out", *flags)
    assert "1 of 3 files were skipped: photos/b.png" in ran.error
    assert sorted(os.listdir("out")) == sorted(given)
    for name, x in given.items():
        want = net(x - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1))[0].argmax(0)
        assert np.array_equal(Image.open(f"out/{name}"), want)


def test_optimize_and_verify_scale_a_picture_as_run_does(anfopt, model, tmp_path):
    x, flags = photo("a.png"), ["--input", "a.png", "--mean", "0.5", "--std", "1/4"]
    settings = Data(mean=["0.5"], std=["1/4"]).settings()
    torch.testing.assert_close(read_inputs(load(model), ["a.png"], tmp_path, settings), [x * 4 - 2])
    assert anfopt("optimize", model, "-o", "o.anf", *flags).status == 0
    ran = anfopt("verify", model, "o.anf", *flags)
    assert ran.status == 0 and "a.png: its uint8 values are read as 0..1" in ran.err
    assert "files of --input" in anfopt("verify", model, "o.anf", "--std", "2").error
