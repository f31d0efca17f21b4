"""What stands in one module's `__dict__` while it is fused. Its class is never touched.

Under `torch.compile` each patch calls the original, so Inductor gets the graph that it always got.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling


class Patch:
    """Attributes such as `__name__` are the original's, and a pickle or a copy is the original."""

    __wrapped__: Any
    added_as: str | None = None
    """The key that the module's `__dict__` did not have before, if there is one."""

    def __getattr__(self, name: str) -> Any:
        if name not in _INTROSPECTED:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"<fused {self.__qualname__}>"


_INTROSPECTED = {"__name__", "__qualname__", "__code__", "__defaults__", "__globals__"}


class FunctionPatch(Patch):
    def __init__(self, function: Callable[..., Any], serve: Callable[..., Any]) -> None:
        self.__wrapped__, self._serve = function, serve

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None if is_dynamo_compiling() else self._serve(None, args, kwargs)
        return self.__wrapped__(*args, **kwargs) if result is None else result

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self.__wrapped__],)


class MethodPatch(Patch):
    """It holds its module weakly, so that deleting a model still frees its memory at once."""

    def __init__(self, module: nn.Module, name: str, replacement: Callable[..., Any]) -> None:
        self._module, self._name, self._replacement = weakref.ref(module), name, replacement
        self._function = getattr(type(module), name)

    @classmethod
    def of(cls, module: nn.Module, name: str, replacement: Callable[..., Any]) -> MethodPatch:
        return _own_class(type(module).__qualname__, name)(module, name, replacement)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self._module()) is None:
            raise ReferenceError(f"the fused module that had this {self._name} has been deleted")
        function = getattr(type(module), self._name)
        if is_dynamo_compiling() or function is not self._function:
            return function(module, *args, **kwargs)
        return self._replacement(module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:  # type: ignore[override]
        return original(self._module(), self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__.__func__, self._module())


@functools.cache
def _own_class(*method: str) -> type[MethodPatch]:
    """Dynamo allows each code object only a few compiles, so unlike methods must not share one."""
    call = FunctionType(MethodPatch.__call__.__code__.replace(), globals())
    return type(MethodPatch.__name__, (MethodPatch,), {"__call__": call})


def original(module: Any, name: str) -> MethodType:
    return MethodType(getattr(type(module), name), module)


def slot_for(module: nn.Module, name: str) -> str | None:
    """Where a patch of that method goes. A wrapper, such as accelerate's, may have set it aside."""
    if name not in vars(module):
        return name
    method = original(module, name)
    slots = (k for k, v in vars(module).items() if type(v) is MethodType and v == method)
    return next(slots, None)


def install(module: nn.Module, slot: str, patch: Patch) -> None:
    patch.added_as = None if slot in vars(module) else slot
    vars(module)[slot] = patch
    for name, replacement in _COPYING.items():
        if name not in vars(module) and hasattr(type(module), name):
            install(module, name, MethodPatch(module, name, replacement))


def method_of(module: nn.Module, name: str) -> Any:
    """Its patch of that method, wherever a wrapper has put it, or else its class's."""
    found = (each for each in vars(module).values() if isinstance(each, MethodPatch))
    method = original(module, name)
    return next((each for each in found if each.__wrapped__ == method), method)


def remove(state: dict[str, Any]) -> None:
    """Leaves a module's `__dict__`, or a copy of it, as it would be without patches."""
    for slot, value in list(state.items()):
        if isinstance(value, Patch):
            if slot == value.added_as:
                del state[slot]
            else:
                state[slot] = value.__wrapped__


def _state(module: nn.Module) -> Any:
    if isinstance(state := type(module).__getstate__(module), dict):
        remove(state := state.copy())
    return state


def _replica(module: nn.Module) -> Any:
    replica = getattr(type(module), _REPLICATE)(module)
    remove(vars(replica))
    return replica


_REPLICATE = "_replicate_for_data_parallel"
_COPYING = {"__getstate__": _state, _REPLICATE: _replica}
"""The methods that copy a module's `__dict__`, whose patches would still serve the first module."""
