"""A module's attributes: which of them a function reads, and when one counts as changed."""

from __future__ import annotations

import enum
import functools
import numbers
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.patches import unpatched
from dsl_kernels.runtime import compat

Path = tuple[str, ...]
"""`("config", "eps")` for `self.config.eps`."""

ABSENT: Any = object()

_CONSTANTS = (type(None), numbers.Number, str, enum.Enum, torch.dtype, torch.device, type)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_COMMONEST = frozenset([float, int, bool, str, type(None), FunctionType])


def read(owner: Any, path: Path) -> Any:
    for name in path:
        owner = compat.attribute_of(owner, name, ABSENT)
    return owner


def facts(value: Any) -> Any:
    """Everything about `value` that a trace can depend on. A trace is valid while this is equal."""
    if (kind := type(value)) in _COMMONEST:
        return value
    if issubclass(kind, nn.Module):
        return kind, is_wrapped(value)
    if kind is Tensor or isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.get_device()
    if isinstance(value, MethodType):
        return unpatched(value).__func__
    if isinstance(value, functools.partial) and is_constant(value):
        return value.func, value.args, *value.keywords.items()
    return value if is_constant(value) else type(value)


def is_constant(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return is_constant((value.func, *value.args, *value.keywords.values()))
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is ABSENT or isinstance(value, (*_CONSTANTS, *_FUNCTIONS))


def is_wrapped(module: nn.Module) -> bool:
    """Whether the module has hooks, or an instance `forward` that overrides its class's."""
    return compat.has_hooks(module) or "forward" in module.__dict__


class Observer(Protocol):
    def attribute(self, owner: Any, path: Path) -> Any:
        """Notes a read, and returns what the function is to see."""

    def call(
        self, path: Path, child: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...
    def refuse(self, reason: str) -> NoReturn: ...


class Spy:
    """A read-only proxy for a module, or an object in it, that reports each use to `observer`."""

    def __init__(self, target: Any, path: Path, observer: Observer) -> None:
        object.__setattr__(self, "state", (target, path, observer))

    def __getattribute__(self, name: str) -> Any:
        target, path, observer = _state(self)
        if name == "__class__":  # For `isinstance` and `super`.
            return type(target)
        value = unpatched(observer.attribute(target, (*path, name)))
        if value is ABSENT:
            raise AttributeError(name)
        if getattr(value, "__self__", None) is target:
            if not hasattr(value, "__func__"):  # Such as a list's `append`.
                observer.refuse(f"it calls {'.'.join((*path, name))}")
            return MethodType(value.__func__, self)
        if isinstance(value, Tensor) or is_constant(value):
            return value
        return Spy(value, (*path, name), observer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target, path, observer = _state(self)
        return observer.call(path, target, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        _state(self)[2].refuse(f"it sets the attribute {name}")

    def __bool__(self) -> bool:
        target, path, observer = _state(self)
        if not isinstance(target, nn.Module) or hasattr(target, "__len__"):
            observer.refuse(f"it depends on what {'.'.join(path)} holds")
        return True

    def __eq__(self, other: object) -> bool:
        _, path, observer = _state(self)
        observer.refuse(f"it depends on what {'.'.join(path)} holds")


def _state(spy: Spy) -> tuple[Any, Path, Observer]:
    return object.__getattribute__(spy, "state")
