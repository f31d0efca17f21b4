"""`dsl_kernels.fuse` and `dsl_kernels.unfuse`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from dsl_kernels.fusion import code, foresight, huggingface, patches
from dsl_kernels.fusion.decoding import loop
from dsl_kernels.fusion.patches import Patch
from dsl_kernels.fusion.places import Finder, Finding
from dsl_kernels.fusion.report import Layer, Report
from dsl_kernels.fusion.slots import original_of
from dsl_kernels.runtime import signals


def fuse(model: nn.Module, *, keep_logits: bool = True) -> Report:
    """Runs each of the model's RMS norms, rotary embeddings and gated activations as one kernel.

    Layers are known by what they compute. The model is changed in place, and no other is. The
    report says what was fused, and why each near miss was not. Linear attention and Mamba-2 get
    kernels too, and a transformers model's `generate` replays its step as a CUDA graph.

    With `keep_logits=False`, a training call that has labels takes its loss without ever holding
    all the logits, and returns none.
    """
    layers = [*Fuser().fuse(_checked(model))]
    if not keep_logits:
        from dsl_kernels.fusion.heads.site import drop_logits  # It imports Dynamo.

        layers += drop_logits(model)
    return Report.of(layers)


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`."""
    for module in _checked(model).modules():
        patches.remove(module)
        loop.leave(module)
        foresight.forget(module)


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    return model


class Fuser:
    """Fuses modules. All the modules that one `Fuser` fuses share their traces."""

    def __init__(self) -> None:
        self.finder = Finder()

    def fuse(self, model: nn.Module) -> Iterator[Layer]:
        for name, module in model.named_modules():
            yield from (replace(layer, name=name) for layer in self.fuse_module(module))
        for module in model.modules():
            self.follow_the_hub(module)
            loop.serve(module)
        foresight.note_model(model)

    def fuse_module(self, module: nn.Module) -> list[Layer]:
        """Fuses the module's own code, and not its children's."""
        patches.remove(module)
        finding = self.examine(module)
        for name, (install, patch) in finding.edits.items():
            install(module, name, patch)
        foresight.note_layers(module, finding.layers)
        return finding.layers

    def examine(self, module: nn.Module) -> Finding:
        if not code.has_users_forward(module):
            return Finding()
        try:
            return self.finder.examine(module)
        except Exception as error:  # A lazy module, say, has no shapes yet.
            signals.reraise_if_from_handler(error)
            reason = f"examining it raised {type(error).__name__}"
            return Finding([Layer("", type(module).__name__, "a layer to fuse", False, reason)])

    def follow_the_hub(self, model: nn.Module) -> None:
        """Has the model's fused layers fused again whenever it gives them other Hub kernels."""
        name = huggingface.kernelizing_method(model)
        if not (name and any(map(patches.is_patched, model.modules()))):
            return
        method = original_of(type(model), name)

        def kernelize(patch: Patch, model: nn.Module, args: Any, kwargs: Any) -> Any:
            layers = filter(huggingface.takes_hub_kernels, model.modules())
            fused = list(filter(patches.is_patched, layers))
            result = method(model, *args, **kwargs)
            for module in fused:
                self.fuse_module(module)
            return result

        patches.patch_method(model, name, Patch(method, kernelize))
