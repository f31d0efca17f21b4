"""Finds the functions of a module that the patterns apply to, and what to patch for each match."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from torch import nn

from dsl_kernels.fusion import code, huggingface, local_functions, patches
from dsl_kernels.fusion.experts import site as experts
from dsl_kernels.fusion.experts.site import ExpertsSite
from dsl_kernels.fusion.matching import PatternSite
from dsl_kernels.fusion.patches import FunctionPatch, Patch
from dsl_kernels.fusion.patterns import Pattern, Where, registered
from dsl_kernels.fusion.rebinding import Rebinder
from dsl_kernels.fusion.report import Layer
from dsl_kernels.fusion.routines import ROUTINES
from dsl_kernels.fusion.routines.routine import Routine
from dsl_kernels.fusion.routines.site import RoutineSite
from dsl_kernels.fusion.sites import Site, is_ordinary_thread, unwarned
from dsl_kernels.fusion.slots import original_of
from dsl_kernels.fusion.tape import Mismatch
from dsl_kernels.runtime import signals

Install = Callable[[nn.Module, str, Any], None]
Callees = dict[str, FunctionPatch]


@dataclass
class Finding:
    layers: list[Layer] = field(default_factory=list)
    edits: dict[str, tuple[Install, Patch]] = field(default_factory=dict)
    """For each attribute that is to be patched, how and with what."""
    is_part: bool = False
    """Whether the method that is patched may call other formulas too."""

    def __or__(self, other: Finding) -> Finding:
        """Where both patch one method, `other` gets the calls that this one declines."""
        edits = self.edits | other.edits
        for name in self.edits.keys() & other.edits.keys():
            (install, first), (_, second) = self.edits[name], other.edits[name]
            edits[name] = install, patches.either(first, second)
        return Finding(self.layers + other.layers, edits)

    def or_within(self, find: Callable[[], Finding]) -> Finding:
        """This finding for a whole method, or else what there is in the code that it calls."""
        if self.edits and not self.is_part:
            return self
        inner = find()
        if self.edits:
            return self | Finding([each for each in inner.layers if each.is_fused], inner.edits)
        return inner if _is_as_telling(inner.layers, self.layers) else self


class Finder:
    """Examines modules, and changes none. All that one finder examines share their traces."""

    def __init__(self) -> None:
        self._sites: dict[tuple[Any, ...], Site] = {}
        self._words: Callable[..., set[str]] = functools.cache(code.words)
        self._members: Callable[..., list[str]] = functools.cache(_members)
        self._defined: Callable[..., Any] = functools.cache(local_functions.defined_in)
        self._rebinders: dict[Any, Rebinder] = {}
        self._functions: dict[Any, FunctionPatch] = {}
        """Patches for the calls that a fused method makes."""

    def examine(self, module: nn.Module) -> Finding:
        """What can be fused in the module's own code, and not in its children's."""
        parts = (self._member(module, name) for name in self._members(type(module)))
        whole = self._method(module, "forward", Where.FORWARD)
        found = whole.or_within(lambda: functools.reduce(operator.or_, parts, Finding()))
        for name in code.processors(original_of(type(module), "forward")):
            inner = self._processor(module, name)
            found |= inner | self._setter(module, name) if inner.edits else inner
        return found

    def is_hinted(self, module: nn.Module) -> bool:
        """Whether `examine` might find anything. It traces nothing."""
        kind = type(module)
        members = (original_of(kind, name) for name in self._members(kind))
        if any(isinstance(each, property) for each in members) or code.processors(kind.forward):
            return True
        words = self._words(kind.forward, kind)
        formulas: list[Pattern | Routine] = [*registered(), *ROUTINES]
        return experts.is_hinted(module) or any(each.is_hinted(words) for each in formulas)

    def _member(self, module: nn.Module, name: str) -> Finding:
        """A member that `forward` uses, or else the global functions that it calls."""
        member = original_of(type(module), name)
        if isinstance(member, property):
            return self._property(module, name, member)
        if isinstance(member, staticmethod):
            return self._function(
                module, member.__func__, Where.FUNCTION, name, patches.patch_static_method
            )
        own = Finding() if name == "forward" else self._method(module, name, Where.METHOD)
        return own.or_within(lambda: self._globals(module, name, member))

    def _method(self, module: nn.Module, name: str, where: Where) -> Finding:
        function = original_of(type(module), name)
        hub = next(huggingface.hub_forwards(module), None) if name == "forward" else None
        site, layers = self._judge(where, function, module, type(module), hub)
        if site is None:
            return Finding(layers)
        found = _method_finding(module, name, patch := Patch(hub or function, site.find), layers)
        patch.traced = site.in_graph(module)
        if isinstance(site, PatternSite) and site.pattern.is_part:
            site.callees, found.is_part = self._functions, True
        return found

    def _function(
        self, module: nn.Module, function: Any, where: Where, name: str, install: Install
    ) -> Finding:
        site, layers = self._judge(where, function, module)
        return Finding(
            layers, {name: (install, FunctionPatch(function, site.find))} if site else {}
        )

    def _globals(self, module: nn.Module, name: str, method: FunctionType) -> Finding:
        found, layers = self._callees(module, method, is_helper=False)
        if not found:
            return Finding(layers)
        fused, missed = ([x for x in layers if x.is_fused is each] for each in (True, False))
        try:
            patch = self._rebinder(method, found).method(found)
        except Mismatch as error:
            return Finding(_missed(fused, str(error)) + missed)
        return _method_finding(module, name, patch, fused) | Finding(missed)

    def _processor(self, module: nn.Module, name: str) -> Finding:
        """The functions that an object calls when `forward` hands it the module."""
        processor = vars(module).get(name, dict(module.named_children()).get(name))
        call = original_of(type(processor), "__call__")
        if not (code.is_users(call) and call.__code__.co_argcount > 1):
            return Finding()
        defined = self._defined(inner := inspect.unwrap(call), inner.__code__)
        found, layers = self._callees(module, call, is_helper=False, defined=defined)
        layers = layers or _written_out(type(processor), call)
        try:
            patch = self._rebinder(call, found).helper(found) if found else None
        except Mismatch as error:
            return Finding(_missed(layers, str(error)))
        return Finding(layers, {name: (patches.patch_processor, patch)} if patch else {})

    def _setter(self, module: nn.Module, name: str) -> Finding:
        """Has a method such as diffusers' `set_processor` fuse the processor that it sets."""
        method = original_of(type(module), setter := f"set_{name}")
        if not code.is_users(method):
            return Finding()

        def set_and_fuse(patch: Patch, module: nn.Module, args: Any, kwargs: Any) -> Any:
            result = method(module, *args, **kwargs)
            try:
                finding = self._processor(module, name) if is_ordinary_thread() else Finding()
            except Exception as error:  # The processor then runs its own code.
                signals.reraise_if_from_handler(error)
                return result
            for install, found in finding.edits.values():
                install(module, name, found)
            return result

        return Finding([], {setter: (patches.patch_method, Patch(method, set_and_fuse))})

    def _callees(
        self, module: nn.Module, caller: Any, *, is_helper: bool, defined: Any = ()
    ) -> tuple[Callees, list[Layer]]:
        """Patches for the global functions that `caller` calls, and for those it has `defined`."""
        space, found, layers = inspect.unwrap(caller).__globals__, Callees(), list[Layer]()
        named = {word: space[word] for word in sorted(code.own_words(caller).intersection(space))}
        named.update(defined)
        for word, function in huggingface.in_use(module, named).items():
            site, own = self._judge(Where.HELPER if is_helper else Where.FUNCTION, function, module)
            if function is not named[word]:
                if site:
                    patch = FunctionPatch(function, site.find)
                    found[word] = huggingface.RegistryPatch(named[word], patch)
            elif site:
                found[word] = FunctionPatch(function, site.find)
                self._functions.setdefault(function, FunctionPatch(function, site.find))
                found[word].traced = site.in_graph(module)
            elif not is_helper and code.is_users(helper := huggingface.function_in(function)):
                inner, within = self._callees(module, helper, is_helper=True)
                try:
                    found |= {word: self._rebinder(function, inner).helper(inner)} if inner else {}
                except Mismatch as error:
                    within = _missed(within, str(error))
                own = within if _is_as_telling(within, own) else own
            layers += own
        return found, layers

    def _rebinder(self, caller: Any, found: Callees) -> Rebinder:
        functions = {word: patch.__wrapped__ for word, patch in found.items()}
        key = caller, *map(id, functions.values())
        if not (key in self._rebinders and self._rebinders[key].is_fresh()):
            self._rebinders[key] = Rebinder(caller, functions)
        return self._rebinders[key]

    def _property(self, module: nn.Module, name: str, accessor: property) -> Finding:
        """A function that a settable property gives, such as a transformers model's loss."""
        function = patches.unpatched(getattr(module, name, None))
        found = self._function(module, function, Where.PROPERTY, name, patches.patch_property)
        if found.edits and code.READS_ATTRIBUTE in code.own_words(accessor.fset):
            return Finding(_missed(found.layers, "it is kept outside the module"))
        return found

    def _judge(
        self,
        where: Where,
        function: Any,
        module: nn.Module,
        owner: type | None = None,
        hub: Any = None,
    ) -> tuple[Site | None, list[Layer]]:
        """The site of the first pattern or routine that matches, and what there is to report.

        `function` is a method of `owner`, or else one that `module` calls.
        """
        if not isinstance(function, (FunctionType, nn.Module)):
            return None, []
        missed = list[Layer]()
        for formula, site in self._hinted_sites(where, function, module, owner, hub):
            with unwarned():
                verdict = site.guess(module)
            layer = Layer("", _title(function, owner), formula, verdict.is_match, verdict.detail)
            if verdict.is_match:
                return site, [layer]
            if verdict.is_near and (isinstance(site, ExpertsSite) or not _any_near(missed)):
                missed = [layer]
            missed = missed or [replace(layer, is_near=False)]
        return None, missed

    def _hinted_sites(
        self, where: Where, function: Any, module: nn.Module, owner: type | None, hub: Any
    ) -> Iterator[tuple[str, Site]]:
        """Each with its formula's title."""
        for pattern in (each for each in registered() if where in each.where):
            is_own = owner and pattern.is_part
            words = set(code.own_words(function)) if is_own else self._words(function, owner)
            if pattern.is_hinted(words):
                yield pattern.title, self._site(PatternSite, pattern, function, owner, hub)
        if owner and not hub and experts.is_hinted(module):
            yield experts.TITLE, self._site(ExpertsSite, function)
        for routine in ROUTINES if where in (Where.FUNCTION, Where.HELPER) else ():
            if routine.is_hinted(self._words(function, owner)):
                yield routine.title, self._site(RoutineSite, routine, function)

    def _site(self, kind: Callable[..., Site], *arguments: Any) -> Site:
        if (key := (kind, *arguments)) not in self._sites:
            self._sites[key] = kind(*arguments)
        return self._sites[key]


def _method_finding(module: nn.Module, name: str, patch: Patch, layers: list[Layer]) -> Finding:
    if patches.is_replaced(module, name, patch.__wrapped__):
        return Finding(_missed(layers, f"other code has replaced its {name}"))
    return Finding(layers, {name: (patches.patch_method, patch)})


def _written_out(kind: type, call: FunctionType) -> list[Layer]:
    """A processor's own code is not traced, though it may have the words of a formula."""
    words = set(code.own_words(call))
    titles = [x.title for x in registered() if Where.FUNCTION in x.where and x.is_hinted(words)]
    reason = "it is not in a plain function of its own"
    return [Layer("", kind.__name__, title, False, reason, is_near=False) for title in titles[:1]]


def _any_near(layers: list[Layer]) -> bool:
    return any(each.is_near for each in layers)


def _is_as_telling(inner: list[Layer], outer: list[Layer]) -> bool:
    """Whether the report is to name the functions that are called, in place of their caller."""
    return _any_near(inner) or (bool(inner) and not _any_near(outer))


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
