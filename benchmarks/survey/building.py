"""A model from its library's configuration, with seeded weights that carry a signal."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

_PRODUCTS = nn.modules.conv._ConvNd | nn.Linear
_NORMS = nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.LayerNorm


class Main(nn.Module):
    """The first tensor among the results of a model's `method`, which is also given `fixed`."""

    def __init__(self, model: nn.Module, method: str, fixed: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.method, self.fixed = model, method, dict(fixed)

    def forward(self, x: Tensor) -> Tensor:
        result = getattr(self.model, self.method)(x, **self.fixed)
        while not isinstance(result, Tensor):
            result = next(iter(result.values())) if isinstance(result, dict) else result[0]
        return result


@attrs.frozen
class Architecture:
    """`make` is given the module named `library`. The model's `method` takes one `shape`."""

    library: str
    make: Callable[[Any], nn.Module]
    shape: tuple[int, ...]
    method: str = "__call__"
    fixed: Mapping[str, Any] = attrs.field(factory=dict)

    def through(self, method: str, **fixed: Any) -> "Architecture":
        return attrs.evolve(self, method=method, fixed=fixed)

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.make(importlib.import_module(self.library))
        return Main(model, self.method, self.fixed).eval().requires_grad_(False)


@torch.no_grad()
def enliven(module: nn.Module, x: Tensor) -> None:
    """Make every layer matter to the result on `x`, so that a fault in any of them shows there.

    Libraries start whole branches at zero, and untrained layers lose or blow up their signal. So
    nothing is left near zero, and each product is scaled to give a deviation of 1.
    """
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if isinstance(layer, _NORMS) and name == "weight":
                weight.uniform_(0.7, 1.3)
            elif weight.abs().max() < 1e-2:
                weight.normal_(0, 0.1 if name == "bias" else 0.3)
    products = (layer for layer in module.modules() if isinstance(layer, _PRODUCTS))
    hooks = [layer.register_forward_hook(_rescale) for layer in products]
    module(x)
    for hook in hooks:
        hook.remove()


def _rescale(layer: nn.Module, _: Any, y: Tensor) -> None:
    deviation = y.std()
    if deviation > 0:
        # Under weight normalization the magnitude is a parameter of its own, and the first.
        weight = next(p for name, p in layer.named_parameters() if name != "bias")
        for tensor in (y, weight, layer.bias):
            if tensor is not None:
                tensor.div_(deviation)


def named(library: str, name: str, shape: tuple[int, ...], *args: Any, **settings: Any):
    """The class `name` of `library`, called with these arguments."""
    return Architecture(library, lambda found: getattr(found, name)(*args, **settings), shape)


def torchvision(name: str, side: int, **settings: Any) -> Architecture:
    return named("torchvision.models", "get_model", (1, 3, side, side), name, **settings)


def timm(name: str, side: int, **settings: Any) -> Architecture:
    return named("timm", "create_model", (1, 3, side, side), name, **settings)


def smp(name: str, side: int, encoder: str, **settings: Any) -> Architecture:
    settings |= {"encoder_name": encoder, "encoder_weights": None, "classes": 2}
    return named("segmentation_models_pytorch", name, (1, 3, side, side), **settings)


def spandrel(name: str, side: int, **settings: Any) -> Architecture:
    """`name` is that of the architecture's package, and then of the class if that differs."""
    package, kind = name.partition(".")[0], name.rpartition(".")[2]
    return named(f"spandrel.architectures.{package}", kind, (1, 3, side, side), **settings)


def transformers(name: str, shape: tuple[int, ...], **settings: Any) -> Architecture:
    def make(library: Any) -> nn.Module:
        kind = getattr(library, name)
        return kind(kind.config_class(**settings))

    return Architecture("transformers", make, shape)


monai = functools.partial(named, "monai.networks.nets")
diffusers = functools.partial(named, "diffusers")
