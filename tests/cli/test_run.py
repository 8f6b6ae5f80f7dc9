import os
from pathlib import Path

import numpy as np
import pytest
import torch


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
        ([], "--input image=FILE.npy"),
        (["--input", "imag=x.npy"], "did you mean 'image'"),
        (["--input", "image=absent.npy"], "absent.npy: No such file"),
        (["--input", "image=double.npy"], "float32, not torch.float64"),
        (["--input", "image=tall.npy"], "(1, 3, 24, 20), not (1, 3, 25, 20)"),
        (["--input", "image=objects.npy"], "objects.npy: it is not a whole .npy file"),
        (["--input", "image=cut.npy"], "cut.npy: it is not a whole .npy file"),
        (["--input", "image=empty.npy"], "empty.npy: it is not a whole .npy file"),
        (["--input", "image=x.npy", "--device", "cuda:63"], "no cuda:63"),
    ],
)
def test_bad_inputs_are_named_and_write_nothing(anfopt, model, flags, words):
    np.save("x.npy", image())
    np.save("double.npy", image().astype(np.float64))
    np.save("tall.npy", image(25))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:200])
    Path("empty.npy").touch()
    assert words in anfopt("run", model, "-o", "y.npy", *flags).error
    assert not os.path.exists("y.npy")
