import json
import types

import pytest
import torch

from anfopt.errors import DeviceError
from anfopt.ir import AbstractTensor, CNode, Parameter
from anfopt.ops import Conv, MatMul
from anfopt.target import Target, calibrate, gpus

H100 = types.SimpleNamespace(
    major=9,
    minor=0,
    multi_processor_count=132,
    clock_rate=1_830_000,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    L2_cache_size=50 << 20,
)


def nodes(dtype):
    x = Parameter("x", AbstractTensor(dtype, (8, 8, 3, 3)))
    return CNode(Conv((1, 1), ((0, 0), (0, 0)), (1, 1)), [x, x]), CNode(MatMul(), [x, x])


@pytest.mark.parametrize(
    ("dtype", "sheet"),  # TFLOP/s of a convolution and of a product
    [(torch.float32, (495, 62)), (torch.bfloat16, (989, 989)), (torch.float64, (62, 62))],
)
def test_a_present_gpu_gives_its_own_rates(dtype, sheet, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: H100)
    monkeypatch.setattr(gpus, "cost_of", gpus.cost_of.__wrapped__)
    cost = Target("cuda:0").cost
    assert [2 * cost.rate(node) / 1e12 for node in nodes(dtype)] == pytest.approx(sheet, 0.01)
    assert cost.memory_bandwidth == pytest.approx(0.8 * 3.35e12, 0.01)


def test_an_absent_gpu_has_typical_rates_and_the_cpu_has_one():
    assert Target("cuda:99").cost is gpus.TYPICAL
    assert gpus.TYPICAL.rate(nodes(torch.float16)[0]) == pytest.approx(312e12 / 2, 0.01)
    assert {Target().cost.rate(nodes(d)[0]) for d in (torch.float16, torch.float64)} == {120e9}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_calibration_divides_work_by_time(device, monkeypatch):
    monkeypatch.setattr(calibrate, "_seconds", lambda call, device: (call(), 0.5)[1])
    found = json.loads(json.dumps(calibrate.calibrate(device)))
    assert found["measured"].keys() == found["assumed"].keys()
    side = 512 if device == "cpu" else 4096
    assert found["measured"]["matmul_flops"]["float32"] == 4 * side**3
    assert found["measured"]["call_seconds"] == 0.5


def test_an_absent_device_cannot_be_calibrated():
    with pytest.raises(DeviceError, match="this machine has no cuda:99"):
        calibrate.calibrate("cuda:99")
