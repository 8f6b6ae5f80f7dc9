import pytest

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
