"""Every example, link and reference table of README.md and docs/. See conftest.py."""

import inspect
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image

import anfopt
from anfopt import cli

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES)


def text_of(page):
    return (ROOT / page).read_text()


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", text_of(page))


def decoded_as_eager(scope):
    vae = scope["vae"]
    assert_close(scope["image"], vae.decode(scope["latents"] / vae.config.scaling_factor).sample)


def upscaled_as_eager(scope):
    for name in ("40.png", "57.png"):
        x = torch.tensor(np.array(Image.open(f"photos/{name}").convert("RGB"))).permute(2, 0, 1)
        want = scope["net"](x[None] / 255)[0].clamp(0, 1).permute(1, 2, 0) * 255
        assert (torch.tensor(np.array(Image.open(f"large/{name}"))) - want).abs().max() < 0.501


def segmented_as_eager(scope):
    scores = scope["net"]((torch.from_numpy(scope["scan"])[None, None] - 40) / 300)
    labels = torch.from_numpy(scope["nibabel"].load("labels.nii.gz").get_fdata())
    assert_close(scores.gather(1, labels[None, None].long()), scores.amax(1, keepdim=True))


def mapped_as_eager(scope):
    want = scope["net"](torch.from_numpy(scope["bands"] / 1e4).float().permute(2, 0, 1)[None])[0]
    assert_close(torch.from_numpy(scope["scores"][:]), want)
    assert np.array_equal(scope["tifffile"].imread("classes.tif"), want.argmax(0))


def pushed_as_eager(scope):
    want = scope["net"](scope["sound"])
    assert_close(scope["clean"], want)
    assert_close(torch.from_numpy(np.concatenate(scope["parts"], -1)), want)
    assert scope["live"].delay == 6


def shipped_as_eager(scope):
    want = torch.export.load("model.pt2").module()(torch.from_numpy(np.load("x.npy")))
    assert_close(torch.from_numpy(scope["y"]), want)


def assert_close(got, want):
    assert got.shape == want.shape and (got - want).abs().max() <= 1e-4 * want.abs().max()


RESULTS = {
    "docs/guides/vae.md": decoded_as_eager,
    "docs/guides/upscale.md": upscaled_as_eager,
    "docs/guides/volume.md": segmented_as_eager,
    "docs/guides/map.md": mapped_as_eager,
    "docs/guides/live.md": pushed_as_eager,
    "docs/guides/onnx.md": shipped_as_eager,
}


@each_page
def test_the_examples_work(page, reader, samples):
    if page != "README.md":
        shutil.copytree(samples[0], ".", dirs_exist_ok=True)
    reader.follow(text_of(page), page)
    if page in RESULTS:
        RESULTS[page](reader.scope)


@pytest.mark.parametrize(
    ("language", "code", "mark"),
    [
        ("sh", "anfopt show missing.pt2", ""),
        ("sh", "anfopt show m.pt2 --irr", "not run: it is slow"),
        ("sh", "anfopt optimize m.pt2 -o o.pt2 --pass cleanup:max_byte=1", "not run: it is slow"),
        ("sh", "torchrun --nnodes 2 -m anfopt run m.pt2 --out y.npy", "not run: two hosts"),
        ("sh", "python -m benchmarks.training --step 1", ""),
        ("sh", "make tests", ""),
        ("sh", "pip install '.[onxx]'", ""),
        ("sh", "python - <<'PY'\n1 / 0\nPY", ""),
        ("sh", "frobnicate", ""),
        ("python", "def test_it(): assert False", ""),
        ("python", "anfopt.compile(net, budget=1)", "not run: it downloads"),
        ("yaml", "nodes: {nowhere: none}", ""),
        ("anf", "graph $g(%x: f32[1]) { return %y }", ""),
        ("text", "anfopt show MODEL [--text]", ""),
        ("rust", "", ""),
        ("sh", "make test", "skipped: no reason"),
    ],
)
def test_a_wrong_example_is_found(reader, language, code, mark):
    with pytest.raises(Exception) as caught:
        reader.follow(f"<!-- {mark} -->\n" * bool(mark) + f"```{language}\n{code}\n```\n")
    assert caught.value.__notes__[-1] == f"In the block at the page:{1 + bool(mark)}"


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_commands_in_the_text(page, mention):
    for text in re.findall(r"`(anfopt [^`]+)`", prose_of(page)):
        mention(text)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose_of(target))
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@each_page
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:anfopt|passes|tests|benchmarks)/[^`\s]*)`", prose_of(page))
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_lists_every_page():
    pages = [*PAGES[1:], "CHANGELOG.md"]
    assert [page for page in pages if f"]({page})" not in text_of("README.md")] == []


def test_the_reference_has_every_command_and_flag():
    text = text_of("docs/cli.md")
    for name, command in typer.main.get_command(cli.app).commands.items():
        assert f"anfopt {name}" in text
        for flags in (option.opts for option in command.params if option.opts[0][0] == "-"):
            assert any(re.search(rf"{flag}\b", text) for flag in flags), flags


@pytest.mark.parametrize(("package", "page"), [(anfopt, "api"), (anfopt.distributed, "ranks")])
def test_the_reference_has_every_public_name_and_parameter(package, page):
    text = text_of(f"docs/{page}.md")
    for name in package.__all__:
        if inspect.isfunction(function := getattr(package, name)):
            (call,) = re.findall(rf"`{name}(\(.*?\))`", text)
            listed = re.findall(r"(?:\(|, )(\w+)", call)
            assert listed == list(inspect.signature(function).parameters), name
        else:
            assert f"`{name}`" in text


def test_the_list_of_operators_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "operators.py"))["page"]()
    assert text_of("docs/operators.md") == page, "run python docs/operators.py"
