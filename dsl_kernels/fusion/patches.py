"""The patches that fusion puts in a module's `__dict__`. The module's class is never changed.

Under `torch.compile` each patch calls the original, so Inductor sees the unfused graph.
"""

from __future__ import annotations

import functools
import operator
import re
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling


class _Patch:
    added_as: str | None = None
    """The `__dict__` key that this patch added, or None if the patch replaced an existing value."""

    @property
    def original(self) -> Any:
        raise NotImplementedError


class FunctionPatch(_Patch):
    """Replaces a plain function, which still runs if `serve(None, args, kwargs)` returns None."""

    def __init__(self, function: Callable[..., Any], serve: Callable[..., Any]) -> None:
        self.__wrapped__, self._serve = function, serve

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None if is_dynamo_compiling() else self._serve(None, args, kwargs)
        return self.__wrapped__(*args, **kwargs) if result is None else result

    @property
    def original(self) -> Any:
        return self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced_to(self.__wrapped__)


class _Handle(_Patch):
    """A patched method's `self`. It holds the module weakly, so no cycle keeps a model alive."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = weakref.ref(module), name

    @property
    def original(self) -> Any:
        return original_method(self.module(), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced_to(self.module())


def method_patch(module: nn.Module, name: str, replacement: Callable[..., Any]) -> MethodType:
    """Returns a bound method that runs `replacement` in place of the module's method `name`.

    It is a real method, since Dynamo would recompile for each instance of any other callable.
    `replacement` must be a plain function, since Dynamo cannot take a method from a closure.
    """
    replaced = getattr(type(module), name)

    def method(this: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may have bound this function to the module itself.
        if (module := this.module() if type(this) is _Handle else this) is None:
            raise ReferenceError(f"the fused module that had this {name} has been deleted")
        function = getattr(type(module), name)
        # A wrapper's closure may have kept this patch when `remove` took the module's others.
        if is_dynamo_compiling() or function is not replaced or _MARK not in module.__dict__:
            return function(module, *args, **kwargs)
        return replacement(module, *args, **kwargs)

    method.__code__ = _code_for(method.__code__, f"{type(module).__qualname__}.{name}")
    functools.update_wrapper(method, replaced).__name__ = name  # Unpickling goes by the name.
    return MethodType(method, _Handle(module, name))


def original_method(module: Any, name: str) -> MethodType:
    return MethodType(getattr(type(module), name), module)


def unpatched(value: Any) -> Any:
    patch = _patch_in(value)
    return value if patch is None else patch.original


def current_method(module: nn.Module, name: str) -> Any:
    """The patch of that method, wherever a wrapper has put it, or else the original."""
    method = original_method(module, name)
    patches = (each for each in vars(module).values() if _patch_in(each))
    return next((each for each in patches if unpatched(each) == method), method)


def slot_for(module: nn.Module, name: str) -> str | None:
    """The `__dict__` key for a patch of the method `name`, or None if other code replaced it.

    A wrapper, such as accelerate's, may have moved the original method to another key.
    """
    if name not in vars(module):
        return name
    method = original_method(module, name)
    slots = (k for k, v in vars(module).items() if type(v) is MethodType and v == method)
    return next(slots, None)


def install(module: nn.Module, slot: str, value: Any) -> None:
    if slot not in vars(module) and (patch := _patch_in(value)):
        patch.added_as = slot
    vars(module)[slot] = value
    for name, replacement in _COPYING.items():
        if name not in vars(module) and hasattr(type(module), name):
            install(module, name, method_patch(module, name, replacement))


def remove(state: dict[str, Any]) -> None:
    """Leaves a module's `__dict__`, or a copy of it, as it would be without patches."""
    for slot, value in list(state.items()):
        if patch := _patch_in(value):
            if slot == patch.added_as:
                del state[slot]
            else:
                state[slot] = patch.original


def _patch_in(value: Any) -> _Patch | None:
    inner = value.__self__ if type(value) is MethodType else value
    return inner if type(inner) in (FunctionPatch, _Handle) else None  # type: ignore[return-value]


def _reduced_to(value: Any) -> tuple[Any, ...]:
    """A `__reduce__` result with which a pickle or a copy holds `value`, and nothing of ours."""
    return operator.itemgetter(0), ([value],)


@functools.cache
def _code_for(code: CodeType, method: str) -> CodeType:
    """A separate code object for each method, since Dynamo limits recompiles per code object."""
    return code.replace(co_name="fused_" + re.sub(r"\W", "_", method))


def _state(module: nn.Module) -> Any:
    if isinstance(state := type(module).__getstate__(module), dict):
        remove(state := state.copy())
    return state


def _replica(module: nn.Module) -> Any:
    replica = getattr(type(module), _REPLICATE)(module)
    remove(vars(replica))
    return replica


_REPLICATE = "_replicate_for_data_parallel"
_MARK = "__getstate__"
"""Every module that has a patch has one under this key."""
_COPYING = {"__getstate__": _state, _REPLICATE: _replica}
"""The methods that copy a module's `__dict__`.

Their replacements drop the patches from the copy, since those would still serve the original.
"""
