import attrs
import pytest
import torch
from torch import nn

from anfopt.cli import main


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Conv2d(8, 2, 3, padding=1)

    def forward(self, image):
        return self.head(self.stem(image))


@attrs.frozen
class Ran:
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The one error message of a command that refused its input."""
        assert self.status == 2, self
        assert "Traceback" not in self.err
        assert self.err.lower().count("error:") == 1, self.err
        return self.err[self.err.lower().index("error:") :]


@pytest.fixture
def anfopt(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANFOPT_TRACEBACK", raising=False)

    def run(*args):
        return Ran(main([str(arg) for arg in args]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def net():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    def save(module, *args, **options):
        path = tmp_path_factory.mktemp("models") / "model.pt2"
        torch.export.save(torch.export.export(module, args, **options), path)
        return path

    return save


@pytest.fixture(scope="session")
def model(net, export):
    return export(net, torch.randn(1, 3, 24, 20))


@pytest.fixture(scope="session")
def dynamic_model(net, export):
    height = torch.export.Dim("height", min=4, max=1 << 20)
    return export(net, torch.randn(1, 3, 24, 20), dynamic_shapes={"image": {2: height}})


@pytest.fixture
def strategy(tmp_path_factory):
    def write(text="ops: {Conv2D: {axis: H, parts: 2}}"):
        path = tmp_path_factory.mktemp("strategy") / "strategy.yaml"
        path.write_text(f"version: 1\n{text}\n")
        return path

    return write
