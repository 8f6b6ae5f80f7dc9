"""What still keeps a dynamic model from streaming: `python -m benchmarks.census [NAME...]`.

Each model is exported with dynamic sizes, to `.pt2` and to ONNX. A name may also be the path of
an ONNX file. Listed are the opaque nodes that make or read a map or a sequence of features.
"""

import collections
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import anfopt
from anfopt.ir import AnfNode, CNode, FuncGraph, items_of
from anfopt.ops import Foreign, OnnxOp

from .workloads import SIZES, Features


def _resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[2] * 4, hidden_sizes=[8, 16, 32, 64], layer_type="basic")
    config.return_dict = False
    return ResNetForImageClassification(config)


def _resnet50() -> nn.Module:
    from transformers import ResNetConfig, ResNetModel

    return Features(ResNetModel(ResNetConfig(depths=[1] * 4, hidden_sizes=[16, 32, 64, 128])))


def _vae() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (32, 32), layers_per_block=1)


def _residual_unet() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[int, ...]]] = {
    **SIZES["small"],
    "resnet18": (_resnet18, (1, 3, 96, 128), (2, 3)),
    "resnet50": (_resnet50, (1, 3, 96, 128), (2, 3)),
    "vae": (_vae, (1, 4, 6, 10), (2, 3)),
    "residual_unet": (_residual_unet, (1, 1, 16, 24, 32), (2, 3, 4)),
}


def graphs_of(name: str) -> Iterator[tuple[str, FuncGraph]]:
    """The model by each way of exporting it."""
    if name not in MODELS:
        yield "file", anfopt.load(name)
        return
    factory, shape, spatial = MODELS[name]
    module, x, axes = factory().eval(), torch.randn(2, *shape[1:]), (0, *spatial)
    sizes = (dict.fromkeys(axes, torch.export.Dim.AUTO),)
    yield "pt2", anfopt.from_torch(module, (x,), dynamic_shapes=sizes)
    names = {"x": {axis: f"n{axis}" for axis in axes}}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, (x,), path, input_names=["x"], dynamic_axes=names, dynamo=False)
        yield "onnx, traced", anfopt.load(path)
        torch.onnx.export(module, (x,), path, dynamic_shapes=sizes, verbose=False)
        yield "onnx, exported", anfopt.load(path)


def _is_large(node: AnfNode) -> bool:
    shapes = (getattr(item, "shape", None) or () for item in items_of(node.abstract))
    grows = (len(s) > 2 and not all(isinstance(n, int) for n in s[1:]) for s in shapes)
    return isinstance(node, CNode) and any(grows)


def obstacles(graph: FuncGraph) -> list[CNode]:
    opaque = (node for node in graph.cnodes() if isinstance(node.callee, Foreign | OnnxOp))
    return [node for node in opaque if any(map(_is_large, (node, *node.args)))]


def main(names: list[str]) -> None:
    for name in names or MODELS:
        for way, graph in graphs_of(name):
            found = collections.defaultdict(list)
            for node in obstacles(graph):
                found[node.type_name].append(node.name)
            print(f"{name} ({way}): {sum(map(len, found.values()))} of {len(graph.cnodes())} nodes")
            for kind, nodes in found.items():
                print(f"    {len(nodes)} {kind}, from {nodes[0]} to {nodes[-1]}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
