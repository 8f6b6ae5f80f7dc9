import pytest
import torch

from anfopt.errors import DeviceError
from anfopt.target.devices import parse_device


@pytest.mark.parametrize(
    ("text", "want"),
    [(" CPU ", "cpu"), ("cuda", "cuda:0"), ("CUDA: 01", "cuda:1"), ("rank:2", "rank:2")],
)
def test_spellings(text, want):
    assert parse_device(text) == want


@pytest.mark.parametrize("text", ["", "npu", "cuda:-1", "cuda:", "rank", "cuda:0,1", "cpu:1"])
def test_unknown_devices(text):
    with pytest.raises(DeviceError, match="unknown device"):
        parse_device(text)


def test_the_nearest_device_is_named():
    with pytest.raises(DeviceError, match="did you mean 'cuda:1'"):
        parse_device("gpu1")


def test_plain_cuda_is_the_current_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    for started, want in ((False, "cuda:0"), (True, "cuda:3")):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda started=started: started)
        assert (parse_device("cuda"), parse_device("cuda:1")) == (want, "cuda:1")
