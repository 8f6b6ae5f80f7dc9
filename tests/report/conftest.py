import shutil

import pytest
import torch
from torch import nn

import anfopt


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Net(nn.Module):
    """Has a fold, a barrier, a skip, and an operator that no region can pass through."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = Block()
        self.head = nn.Conv2d(8, 2, 3, padding=1)

    def forward(self, image):
        return self.head(self.block(self.stem(image)).cumsum(2))


@pytest.fixture(scope="session")
def net():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


@pytest.fixture(scope="session")
def graph(net):
    return anfopt.from_torch(net, (torch.randn(1, 3, 64, 48),))


@pytest.fixture(scope="session")
def streamed(graph):
    region = {"axis": "H", "parts": 4, "halo": "recompute", "barriers": "keep"}
    return anfopt.optimize(graph, strategy={"version": 1, "regions": [region]}, max_memory="1MiB")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report's page. It must load nothing else, and log no error."""
    troubles, contexts = [], []

    def open_page(report, *, outputs=(None, None), **settings):
        path = tmp_path / "report.html"
        anfopt.save_report(report, path, got=outputs[0], want=outputs[1])
        contexts.append(browser.new_context(offline=True, **settings))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda r: r.url == path.as_uri() or troubles.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not troubles
