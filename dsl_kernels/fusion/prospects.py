"""What `fuse` does or would do for a model, for reports. It changes no module."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from dsl_kernels.fusion import patches
from dsl_kernels.fusion.models import Fuser
from dsl_kernels.fusion.report import Layer


def layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Layer]]:
    """Each module's name, the module, and a layer of it that `fuse` would fuse or nearly fuse."""
    fuser = Fuser()
    for name, module in model.named_modules():
        yield from ((name, module, each) for each in fuser.examine(module).layers if each.is_near)


def would_gain(model: nn.Module) -> bool:
    """Whether the model has a layer that can be fused, and is not."""
    return any(each.is_fused and not patches.is_patched(x) for _, x, each in layers(model))


def sentences(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """By name, what there is to say of each module that is like a layer that can be fused."""
    found: dict[str, tuple[str, ...]] = {}
    for name, module, layer in layers(model):
        if not layer.is_fused:
            said = f"it is like {layer.formula}, but is not fused: {layer.detail}"
        elif patches.is_patched(module):
            said = f"its {layer.formula} is fused"
        else:
            said = f"fuse(model) would fuse its {layer.formula}"
        found[name] = (*found.get(name, ()), said)
    return found
