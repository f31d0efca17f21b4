"""Finds the functions of a module that the patterns apply to, and what to patch for each match."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from torch import nn

from dsl_kernels.fusion import code, huggingface, patches
from dsl_kernels.fusion.patches import FunctionPatch, Patch
from dsl_kernels.fusion.patterns import Where, registered
from dsl_kernels.fusion.rebinding import Rebinder
from dsl_kernels.fusion.report import Layer
from dsl_kernels.fusion.sites import Site
from dsl_kernels.fusion.slots import original_of
from dsl_kernels.fusion.tape import Mismatch

Install = Callable[[nn.Module, str, Any], None]


@dataclass
class Finding:
    layers: list[Layer] = field(default_factory=list)
    edits: dict[str, tuple[Install, Patch]] = field(default_factory=dict)
    """For each attribute that is to be patched, how and with what."""

    def __or__(self, other: Finding) -> Finding:
        return Finding(self.layers + other.layers, self.edits | other.edits)


class Finder:
    """Examines modules, and changes none. All that one finder examines share their traces."""

    def __init__(self) -> None:
        self._sites: dict[tuple[Any, ...], Site] = {}
        self._words: Callable[..., set[str]] = functools.cache(code.words)
        self._members: Callable[..., list[str]] = functools.cache(_members)
        self._rebinders: dict[Any, Rebinder] = {}

    def examine(self, module: nn.Module) -> Finding:
        """What can be fused in the module's own code, and not in its children's."""
        whole = self._method(module, "forward", Where.FORWARD)
        if whole.edits:
            return whole
        parts = Finding()
        for name in self._members(type(module)):
            parts |= self._member(module, name)
        return parts if parts.layers else whole

    def is_hinted(self, module: nn.Module) -> bool:
        """Whether `examine` might find anything. It traces nothing, and reads only the class."""
        kind = type(module)
        members = (original_of(kind, name) for name in self._members(kind))
        if any(isinstance(each, property) for each in members):
            return True
        words = self._words(kind.forward, kind)
        return any(each.is_hinted(words) for each in registered())

    def _member(self, module: nn.Module, name: str) -> Finding:
        """A member that `forward` uses, or else the global functions that it calls."""
        member = original_of(type(module), name)
        if isinstance(member, property):
            return self._property(module, name, member)
        if isinstance(member, staticmethod):
            return self._function(
                member.__func__, Where.FUNCTION, name, patches.patch_static_method
            )
        own = Finding() if name == "forward" else self._method(module, name, Where.METHOD)
        if own.edits:
            return own
        called = self._globals(module, name, member)
        return called if called.layers else own

    def _method(self, module: nn.Module, name: str, where: Where) -> Finding:
        function = original_of(type(module), name)
        hub = next(huggingface.hub_forwards(module), None) if name == "forward" else None
        site, layers = self._judge(where, function, module, hub)
        if site is None:
            return Finding(layers)
        return _method_finding(module, name, Patch(hub or function, site.find), layers)

    def _function(self, function: Any, where: Where, name: str, install: Install) -> Finding:
        site, layers = self._judge(where, function, None)
        return Finding(
            layers, {name: (install, FunctionPatch(function, site.find))} if site else {}
        )

    def _globals(self, module: nn.Module, name: str, method: FunctionType) -> Finding:
        space = inspect.unwrap(method).__globals__
        found, fused, missed = {}, list[Layer](), list[Layer]()
        for word in sorted(code.own_words(method).intersection(space)):
            site, layers = self._judge(Where.FUNCTION, space[word], None)
            (fused if site else missed).extend(layers)
            if site:
                found[word] = FunctionPatch(site.function, site.find)
        if not found:
            return Finding(missed)
        try:
            functions = {word: space[word] for word in found}
            if (key := (method, *functions.values())) not in self._rebinders:
                self._rebinders[key] = Rebinder(method, functions)
        except Mismatch as error:
            return Finding(_missed(fused, str(error)) + missed)
        patch = self._rebinders[key].patch(found)
        return _method_finding(module, name, patch, fused) | Finding(missed)

    def _property(self, module: nn.Module, name: str, accessor: property) -> Finding:
        """A function that a settable property gives, such as a transformers model's loss."""
        function = patches.unpatched(getattr(module, name, None))
        found = self._function(function, Where.PROPERTY, name, patches.patch_property)
        if found.edits and code.READS_ATTRIBUTE in code.own_words(accessor.fset):
            return Finding(_missed(found.layers, "it is kept outside the module"))
        return found

    def _judge(
        self, where: Where, function: Any, module: nn.Module | None, hub: Any = None
    ) -> tuple[Site | None, list[Layer]]:
        """The site of the first pattern that matches, and what there is to report."""
        if not isinstance(function, (FunctionType, nn.Module)):
            return None, []
        owner, missed = None if module is None else type(module), list[Layer]()
        for pattern in registered():
            if where in pattern.where and pattern.is_hinted(self._words(function, owner)):
                site = self._site(pattern, function, owner, hub)
                verdict = site.guess(module)
                title = _title(function, owner)
                layer = Layer("", title, pattern.title, verdict.is_match, verdict.detail)
                if verdict.is_match:
                    return site, [layer]
                missed = missed or [layer] * verdict.is_near
        return None, missed

    def _site(self, *key: Any) -> Site:
        if key not in self._sites:
            self._sites[key] = Site(*key)
        return self._sites[key]


def _method_finding(module: nn.Module, name: str, patch: Patch, layers: list[Layer]) -> Finding:
    if name in vars(module) and not patches.keys_of(module, patch.__wrapped__):
        return Finding(_missed(layers, f"other code has replaced its {name}"))
    return Finding(layers, {name: (patches.patch_method, patch)})


def _missed(layers: list[Layer], reason: str) -> list[Layer]:
    return [replace(layer, is_fused=False, detail=reason) for layer in layers]


def _members(owner: type[nn.Module]) -> list[str]:
    """`forward`, and the methods and the settable properties that it may use."""
    return sorted(
        filter(functools.partial(_is_member, owner), {"forward", *code.words(owner.forward, owner)})
    )


def _is_member(owner: type, name: str) -> bool:
    found = original_of(owner, name)
    if isinstance(found, property):
        return bool(found.fget) and code.is_users(found.fset)
    return code.is_users(found.__func__ if isinstance(found, staticmethod) else found)


def _title(function: Any, owner: type | None) -> str:
    if owner is None:  # A decorator may have wrapped the function in a module.
        wrapped = (each.__name__ for each in code.reached(function) if each.__name__ != "forward")
        return next(wrapped, type(function).__name__)
    method = "" if function.__name__ == "forward" else f".{function.__name__}"
    return owner.__name__ + method
