"""What a fused module has in place of a method or a function.

Under `torch.compile` a patch calls the original, so Inductor sees the unfused graph. Only a method
that calls a routine has another form for Dynamo to trace.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling

from dsl_kernels.fusion import slots, twins
from dsl_kernels.fusion.guards import DECLINED, STALE, Guarded

Find = Callable[["Patch", Any, tuple[Any, ...], dict[str, Any]], Any]
"""`find(patch, module, args, kwargs)` serves a call that `patch.run` found stale."""

_METHOD = """
def outer(patch_, original_, compiling_, id_, stale_, declined_, {closure}):
    def method(module, /, *args, **kwargs):
        if False:
            [{closure}]
        if compiling_():
            traced = module.__dict__.get({key!r})
            if traced is not None and traced.original is original_:
                return traced.function(module, *args, **kwargs)
        elif patch_.owner == id_(module):
            result = patch_.run(module, args, kwargs)
            if result is stale_:
                result = patch_.find(patch_, module, args, kwargs)
            if result is not declined_:
                return result
        return original_(module, *args, **kwargs)
"""

_methods = WeakKeyDictionary[Callable[..., Any], "Patch"]()


class Patch:
    """One module's way to a site. It remembers the generated function that last served it."""

    def __init__(self, original: Callable[..., Any], find: Find) -> None:
        self.__wrapped__, self.find = original, find
        self.run: Guarded = lambda module, args, kwargs: STALE
        self.last: Any = None
        """The site's record of `run`."""
        self.owner: int | None = None
        """The module's `id`, while it is fused."""
        self.traced: Callable[..., Any] | None = None
        """What Dynamo is to trace in the original's place."""


class FunctionPatch(Patch):
    """Takes the place of a plain function."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            result = self.run(None, args, kwargs)
            if result is STALE:
                result = self.find(self, None, args, kwargs)
            if result is not DECLINED:
                return result
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in functools.WRAPPER_ASSIGNMENTS:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == unpatched(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return slots.reduced_to(self.__wrapped__)


def either(first: Patch, second: Patch) -> Patch:
    """A patch of a method that leaves to `second` the calls that `first` declines."""

    def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for patch in first, second:
            if (result := patch.run(module, args, kwargs)) is STALE:
                result = patch.find(patch, module, args, kwargs)
            if result is not DECLINED:
                break
        return result

    both = Patch(first.__wrapped__, first.find)
    both.run, both.traced = run, second.traced
    return both


class _Traced:
    """What Dynamo is to trace in a method's place.

    It is kept on the module, since a look-up by `id` would make Dynamo compile each layer anew.
    """

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        self.original, self.function = original, function

    def __reduce__(self) -> tuple[Any, ...]:
        return slots.reduced_to(None)


def method_for(module: nn.Module, name: str, patch: Patch) -> Callable[..., Any]:
    """A function that calls `patch` for this module, and the original for any other.

    It has the original's globals and closure, since TorchScript takes the source from the original
    and looks its names up here.
    """
    original: Any = patch.__wrapped__
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    code = _code_for(type(module).__qualname__, name, tuple(cells))
    ours = patch, original, is_dynamo_compiling, id, STALE, DECLINED
    names = "patch_", "original_", "compiling_", "id_", "stale_", "declined_"
    cells |= zip(names, map(CellType, ours), strict=True)
    closure = tuple(cells[each] for each in code.co_freevars)
    method = FunctionType(code, original.__globals__, closure=closure)
    functools.update_wrapper(method, original).__name__ = name  # Unpickling goes by the name.
    patch.owner, _methods[method] = id(module), patch
    return method


def patch_method(module: nn.Module, name: str, patch: Patch) -> None:
    """Patches the method in the class, and wherever a wrapper has bound it on the module."""
    method = method_for(module, name, patch)
    for key in keys_of(module, patch.__wrapped__):
        vars(module)[key] = MethodType(method, module)
    if slots.original_of(type(module), name) is patch.__wrapped__:
        slots.assign(module, name, method.__get__)
        if patch.traced:
            vars(module)[twins.key_of(name)] = _Traced(patch.__wrapped__, patch.traced)


def patch_static_method(module: nn.Module, name: str, patch: FunctionPatch) -> None:
    slots.assign(module, name, lambda module: patch)


def patch_property(module: nn.Module, name: str, patch: FunctionPatch) -> None:
    """The getter still runs each time, so a module that is given another function gets that one."""
    getter = slots.original_of(type(module), name).fget

    def give(module: nn.Module) -> Any:
        return patch if (found := getter(module)) is patch.__wrapped__ else found

    slots.assign(module, name, give)


def patch_processor(module: nn.Module, name: str, patch: FunctionPatch) -> None:
    """Patches the calls of the module's attribute `name` that are given this module."""
    give = functools.partial(MethodType, patch)
    slots.assign(module, "__call__", give, processor=getattr(module, name))


def keys_of(module: nn.Module, function: Any) -> list[str]:
    """Where the module's `__dict__` has `function` bound to it, as accelerate's hooks leave it."""
    methods = ((key, each) for key, each in vars(module).items() if type(each) is MethodType)
    return [
        k for k, each in methods if each.__self__ is module and unpatched(each.__func__) is function
    ]


def is_replaced(module: nn.Module, name: str, original: Any) -> bool:
    """Whether other code has put its own method on the module, where no patch can reach it."""
    return name in vars(module) and not keys_of(module, original)


def current(module: nn.Module, original: Any) -> Any:
    """The function that the module has in place of the method `original`, or else that itself."""
    methods = (getattr(give, "__self__", None) for give in slots.assigned(module))
    return next((each for each in methods if each is not original is unpatched(each)), original)


def is_patched(module: nn.Module) -> bool:
    return bool(slots.assigned(module) or any(map(_patch_in, vars(module).values())))


def remove(module: nn.Module) -> None:
    """Undoes every patch. One that a wrapper has kept calls the original from now on."""
    methods = [getattr(give, "__self__", None) for give in slots.assigned(module)]
    slots.release(module)
    for key, value in [*vars(module).items()]:
        if type(value) is _Traced:
            del vars(module)[key]
        elif patch := _patch_in(value):
            methods.append(getattr(value, "__func__", None))
            is_method = type(value) is MethodType
            vars(module)[key] = (
                MethodType(patch.__wrapped__, value.__self__) if is_method else patch.__wrapped__
            )
    for patch in map(_patch_in, methods):
        if patch and patch.owner == id(module):
            patch.owner = None


def unpatched(function: Any) -> Any:
    patch = None if type(function) is MethodType else _patch_in(function)
    return twins.original_of(function) if patch is None else patch.__wrapped__


def _patch_in(value: Any) -> Patch | None:
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is FunctionType:
        return _methods.get(function)
    return value if type(value) is FunctionPatch else None


@functools.cache
def _code_for(owner: str, name: str, closure: tuple[str, ...]) -> CodeType:
    """A separate code object for each method, since Dynamo limits recompiles per code object."""
    code = twins.inner_code(_METHOD.format(closure=", ".join(closure), key=twins.key_of(name)))
    return code.replace(co_name="fused_" + re.sub(r"\W", "_", f"{owner}.{name}"))
