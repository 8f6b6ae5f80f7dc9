import pytest

from anfopt.errors import InputError
from anfopt.ir import parse
from anfopt.target import CPU, PLAIN_TORCH, Target


@pytest.mark.parametrize(
    ("attrs", "device", "runtime", "expected"),
    [
        ("{}", "cpu", None, "torch"),
        ('{"onnx": {}}', "cpu", None, "onnxruntime"),
        ('{"onnx": {}}', "cuda:0", None, "torch"),
        ('{"onnx": {}}', "cpu", "torch", "torch"),
        ("{}", "cuda:0", "onnxruntime", "onnxruntime"),
    ],
)
def test_the_runtime_follows_the_format_unless_it_is_named(attrs, device, runtime, expected):
    graph = parse(f"graph $main(%x: f32[1]) {{\nattrs {attrs}\nreturn %x\n}}")
    assert Target.of(graph, device, runtime) == Target(device, expected)
    with pytest.raises(InputError, match="runtime must be"):
        Target.of(graph, device, "tensorrt")


def test_a_placed_node_has_the_target_of_its_device():
    gpu = Target("cuda:1")
    assert CPU.on("cuda:1") == gpu and gpu.on("cpu") == CPU
    assert gpu.on(None) == gpu.on("rank:3") == gpu
    assert PLAIN_TORCH.on("cuda:1") == PLAIN_TORCH
    assert gpu.cost.host_bandwidth and not CPU.cost.host_bandwidth
