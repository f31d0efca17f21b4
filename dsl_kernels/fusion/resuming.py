"""Lets a module's original code finish a call whose first children have run already."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from dsl_kernels.fusion.patches import unpatched
from dsl_kernels.fusion.slots import original_of
from dsl_kernels.runtime import compat

Done = list[tuple[nn.Module, Any]]
"""Each child that has been called and its result, in order."""


def resume(
    function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, done: Done
) -> Any:
    """No child runs twice, so no hook fires twice and no random numbers are drawn twice."""
    return function(_Resumed(module, done), *args, **kwargs)


class _Resumed:
    """A proxy for a module that is in `done`, or holds one that is."""

    def __init__(self, module: nn.Module, done: Done) -> None:
        object.__setattr__(self, "state", (module, done))

    def __getattribute__(self, name: str) -> Any:
        module, done = _state(self)
        if type(member := original_of(type(module), name)) is property and member.fget:
            return member.fget(self)
        value = getattr(module, name)
        if type(value) is MethodType and value.__self__ is module:
            return MethodType(unpatched(value.__func__), self)
        if name in compat.MODULE_STORES:  # `ModuleList` and `ModuleDict` index their children's.
            return {key: _within(child, done) for key, child in value.items()}
        return _within(value, done)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_state(self)[0], name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, done = _state(self)
        if done and done[0][0] is module:
            return done.pop(0)[1]
        return self.forward(*args, **kwargs) if _holds(module, done) else module(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(_state(self)[0])

    def __len__(self) -> int:
        return len(_state(self)[0])

    def __contains__(self, key: Any) -> bool:
        return key in _state(self)[0]

    def __getitem__(self, key: Any) -> Any:
        module, done = _state(self)
        return _within(module[key], done)

    def __iter__(self) -> Any:
        module, done = _state(self)
        return (_within(each, done) for each in module)


def _within(value: Any, done: Done) -> Any:
    is_needed = isinstance(value, nn.Module) and _holds(value, done)
    return _Resumed(value, done) if is_needed else value


def _holds(module: nn.Module, done: Done) -> bool:
    return any(each is child for each in module.modules() for child, _ in done)


def _state(proxy: _Resumed) -> tuple[Any, Done]:
    return object.__getattribute__(proxy, "state")
