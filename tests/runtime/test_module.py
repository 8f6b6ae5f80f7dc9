import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import anfopt
from anfopt.check.compare import relative_error, tolerance
from anfopt.errors import DeviceError, ModelError
from anfopt.ir import CNode, FuncGraph, MakeTuple, Parameter, Weight
from anfopt.ops import Concat, Pointwise
from anfopt.runtime import devices
from anfopt.runtime.device import Device
from anfopt.runtime.program import Instruction, Program

SHAPE = (1, 3, 48, 20)
FIRST, SECOND = Device("first"), Device("second")


def model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.PReLU(8), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2)).to(dtype).eval()


def placed(places, dtype=torch.float32):
    """The model, split over these devices in each of the ways that a strategy can."""
    graph = anfopt.from_torch(model(dtype), (torch.zeros(SHAPE, dtype=dtype),))
    for entry in (
        {"ops": {"Conv2D": {"axis": "H", "parts": 3}}},
        {"ops": {"Conv2D": {"axis": "CIN", "parts": 2}}},
        {"ops": {"Conv2D": {"axis": "COUT", "parts": 2}}},
        {"regions": [{"axis": "H", "parts": 2}]},
        {"regions": [{"tile": {"H": 4}}]},
    ):
        yield anfopt.optimize(graph, strategy={"version": 1, "devices": places, **entry}).graph


def test_a_missing_device_is_a_clear_error():
    missing = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(DeviceError, match=f"cannot run on {missing}: this machine has"):
        anfopt.to_module(next(placed(["cpu"])), device=missing)
    with pytest.raises(DeviceError, match=f"cannot run on {missing}"):
        anfopt.to_module(next(placed(["cpu", missing])))


def test_a_module_is_not_silently_cast():
    module = anfopt.to_module(next(placed(["cpu"])))
    assert module.to("cpu") is module
    with pytest.raises(DeviceError, match="cannot be moved or cast"):
        module.half()


def test_a_module_is_copied_but_not_pickled():
    module, x = anfopt.to_module(list(placed(["cpu"]))[-1]), torch.randn(SHAPE)
    assert torch.equal(copy.deepcopy(module)(x), module(x))
    with pytest.raises(ModelError, match=r"write its graph with anfopt\.save"):
        pickle.dumps(module)


def test_constants_survive_a_call_and_writes_to_its_outputs():
    weight = Parameter.weight("w", Weight.of(torch.ones(1, 2, 8, 4)))
    x = Parameter("x", weight.tensor.resized(1, 4))
    joined = [CNode(Concat(1), [weight, weight]) for _ in range(2)]
    outputs = [CNode(Pointwise("add"), [joined[0], x]), joined[1], weight]
    module = anfopt.to_module(FuncGraph("main", [x], CNode(MakeTuple(), outputs)))
    for _ in range(2):
        got = module(torch.ones(1, 4, 8, 4))
        assert [y.unique().tolist() for y in got] == [[2], [1], [1]]
        for y in got:
            y.zero_()


def test_devices_run_at_the_same_time():
    both = threading.Barrier(2, timeout=30)
    instructions = [
        Instruction(both.wait, (), 0, (), FIRST),
        Instruction(both.wait, (), 1, (), SECOND),
        Instruction(lambda a, b: {a, b}, (0, 1), 2, (0, 1), FIRST),
    ]
    assert Program([None] * 3, instructions, 2).run([]) == {0, 1}


def test_a_failure_on_one_device_reaches_the_caller():
    instructions = [
        Instruction(lambda: 1 // 0, (), 0, (), SECOND),
        Instruction(abs, (0,), 1, (0,), FIRST),
    ]
    with pytest.raises(ZeroDivisionError):
        Program([None] * 2, instructions, 1).run([])


def test_parts_on_several_threads_give_the_same_answer(monkeypatch):
    class StandIn(Device):
        place = torch.device("cpu")

    monkeypatch.setitem(devices._KINDS, "cuda", StandIn)
    x = torch.randn(SHAPE)
    for graph in placed(["cuda:0", "cpu", "cuda:1"]):
        assert relative_error(anfopt.to_module(graph)(x), model()(x).detach()) < 1e-5


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "conv" in func.name() and "reorder" not in func.name():
            self.devices.add(str(args[0].device))
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(torch.version.cuda is None, reason="needs torch's CUDA build")
@pytest.mark.parametrize("places", [["cuda:0", "cuda:1"], ["cpu", "cuda:0"], ["cuda:1"]])
@pytest.mark.parametrize("default", ["cpu", "cuda:0"])
def test_placement_on_fake_gpus(places, default, monkeypatch):
    """Fake tensors refuse any operator whose operands lie on different devices."""
    graphs = list(placed(places, torch.float64))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for graph in graphs:
        with FakeTensorMode(allow_non_fake_inputs=True), Convolutions() as seen:
            y = anfopt.to_module(graph, default)(torch.empty(SHAPE, dtype=torch.float64))
        assert (str(y.device), seen.devices) == (default, set(places))


@pytest.mark.skipif(torch.version.cuda is None, reason="needs torch's CUDA build")
def test_autocast_on_a_gpu_leaves_the_types_as_they_were_exported(monkeypatch):
    graph = next(placed(["cuda:0"]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        module = anfopt.to_module(graph, "cuda:0")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert module(torch.empty(SHAPE)).dtype == torch.float32
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_one_module_serves_several_threads():
    module, reference = anfopt.to_module(list(placed(["cpu"]))[-1]), model()
    inputs = torch.randn(8, *SHAPE)
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(inputs, list(pool.map(module, inputs)), strict=True):
            assert relative_error(got, reference(x).detach()) < 1e-5


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("places", [["cuda:0"], ["cuda:0", "cpu"], ["cuda:0", "cuda:1"]])
def test_on_a_gpu(places, dtype, monkeypatch):
    if "cuda:1" in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x = torch.randn(SHAPE, dtype=dtype, device="cuda")
    want = model(dtype).cuda()(x).detach()
    for graph in placed(places, dtype):
        assert relative_error(anfopt.to_module(graph, "cuda")(x), want) <= tolerance(dtype)
