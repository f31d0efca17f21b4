"""`dsl_kernels.fuse` and `dsl_kernels.unfuse`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import nn

from dsl_kernels.fusion import code, patches
from dsl_kernels.fusion.patches import FunctionPatch
from dsl_kernels.fusion.patterns import Pattern, Plan, gated, loss, norm, rotary
from dsl_kernels.fusion.rebinding import rebound
from dsl_kernels.fusion.report import Layer, Report
from dsl_kernels.fusion.sites import Site
from dsl_kernels.fusion.tape import Mismatch
from dsl_kernels.runtime import signals


def fuse(model: nn.Module) -> Report:
    """Runs each of the model's RMS norms, rotary embeddings and gated activations as one kernel.

    Layers are known by what they compute. The model is changed in place, and no other is. The
    report says what was fused, and why each near miss was not.
    """
    return Report.of(Fuser().fuse(_checked(model)))


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`."""
    for module in _checked(model).modules():
        patches.remove(vars(module))


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    return model


class Fuser:
    """Fuses modules. All the modules that one `Fuser` fuses share their traces."""

    def __init__(self) -> None:
        self._sites: dict[tuple[str, Any, type | None], Site | None] = {}

    def fuse(self, model: nn.Module) -> Iterator[Layer]:
        for name, module in model.named_modules():
            yield from (replace(layer, name=name) for layer in self.fuse_module(module))

    def fuse_module(self, module: nn.Module) -> list[Layer]:
        """Fuses the module's own code, and not its children's."""
        if not code.has_users_forward(module):
            return []
        patches.remove(vars(module))
        try:
            return self._fuse(module)
        except Exception as error:  # A lazy module, say, has no shapes yet.
            signals.reraise_if_from_handler(error)
            patches.remove(vars(module))
            reason = f"examining it raised {type(error).__name__}"
            return [Layer("", type(module).__name__, "a layer to fuse", False, reason)]

    def _fuse(self, module: nn.Module) -> list[Layer]:
        missed: list[Layer] = []
        for pattern in norm.PATTERN, gated.PATTERN, rotary.PATTERN:
            layers = self._method(module, "forward", pattern)
            if _any_fused(layers):
                return layers
            missed = missed or layers
        inner = [layer for name in _members(type(module)) for layer in self._member(module, name)]
        return inner or missed

    def _member(self, module: nn.Module, name: str) -> list[Layer]:
        """Fuses a member that `forward` uses, or else the global functions that it calls."""
        member = inspect.getattr_static(type(module), name)
        if isinstance(member, property):
            return self._property(module, name, member)
        if isinstance(member, staticmethod):
            return self._static_method(module, name)
        layers = [] if name == "forward" else self._method(module, name, rotary.PATTERN)
        return layers if _any_fused(layers) else self._globals(module, name, member) or layers

    def _method(self, module: nn.Module, name: str, pattern: Pattern) -> list[Layer]:
        site, layers = self._judge(pattern, getattr(type(module), name), module)
        return _patched(module, name, site.as_method, layers) if site else layers

    def _static_method(self, module: nn.Module, name: str) -> list[Layer]:
        site, layers = self._judge(rotary.PATTERN, getattr(module, name), None)
        if site:
            patches.install(module, name, FunctionPatch(site.function, site.serve))
        return layers

    def _globals(self, module: nn.Module, name: str, method: FunctionType) -> list[Layer]:
        space = inspect.unwrap(method).__globals__
        found, fused, missed = {}, list[Layer](), list[Layer]()
        for word in sorted(code.own_words(method).intersection(space)):
            site, layers = self._judge(rotary.PATTERN, space[word], None)
            (fused if site else missed).extend(layers)
            if site:
                found[word] = FunctionPatch(site.function, site.serve)
        if found:
            fused = _patched(module, name, lambda: rebound(method, found), fused)
        return fused + missed

    def _property(self, module: nn.Module, name: str, accessor: property) -> list[Layer]:
        """Fuses a function held in a settable property, such as a transformers model's loss."""
        site, layers = self._judge(loss.PATTERN, getattr(module, name, None), None)
        if site and accessor.fset:
            before, patch = dict(vars(module)), FunctionPatch(site.function, site.serve)
            accessor.fset(module, patch)
            slots = [slot for slot, value in vars(module).items() if value is patch]
            accessor.fset(module, site.function)  # The setter may have written somewhere else too.
            vars(module).clear()
            vars(module).update(before)
            for slot in slots:
                patches.install(module, slot, patch)
            if not slots:
                return _missed(layers, "it is kept outside the module")
        return layers

    def _judge(
        self, pattern: Pattern, function: Any, module: nn.Module | None
    ) -> tuple[Site | None, list[Layer]]:
        """The site, if the function matches, and what there is to report."""
        if not isinstance(function, (FunctionType, nn.Module)):
            return None, []
        owner = None if module is None else type(module)
        if (key := (pattern.title, function, owner)) not in self._sites:
            is_hinted = pattern.is_hinted(code.words(function, owner))
            self._sites[key] = Site(pattern, function, owner) if is_hinted else None
        if (site := self._sites[key]) is None:
            return None, []
        found, title = site.guess(module), _title(function, owner)
        if isinstance(found, Plan):
            return site, [Layer("", title, pattern.title, True, found.form)]
        return None, [Layer("", title, pattern.title, False, found.reason)] * found.is_near


def _patched(
    module: nn.Module, name: str, replacement: Callable[[], Any], layers: list[Layer]
) -> list[Layer]:
    try:
        if (slot := patches.slot_for(module, name)) is None:
            raise Mismatch(f"other code has replaced its {name}")
        patches.install(module, slot, patches.method_patch(module, name, replacement()))
    except Mismatch as error:
        return _missed(layers, str(error))
    return layers


def _missed(layers: list[Layer], reason: str) -> list[Layer]:
    return [replace(layer, is_fused=False, detail=reason) for layer in layers]


def _members(owner: type[nn.Module]) -> Iterator[str]:
    """`forward`, and the methods and the settable properties that it may use."""
    for name in sorted({"forward", *code.words(owner.forward, owner)}):
        found = inspect.getattr_static(owner, name, None)
        inner = found.fset if isinstance(found, property) else getattr(found, "__func__", found)
        if code.is_users(inner) and not isinstance(found, classmethod):
            yield name


def _title(function: Any, owner: type | None) -> str:
    if owner is None:  # A decorator may have wrapped the function in a module.
        wrapped = (each.__name__ for each in code.reached(function) if each.__name__ != "forward")
        return next(wrapped, type(function).__name__)
    method = "" if function.__name__ == "forward" else f".{function.__name__}"
    return owner.__name__ + method


def _any_fused(layers: list[Layer]) -> bool:
    return any(layer.is_fused for layer in layers)
