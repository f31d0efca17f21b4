"""A module's attributes: which of them a function reads, and when one counts as changed."""

from __future__ import annotations

import enum
import functools
import numbers
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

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
        return kind, value.dtype, value.shape, value.stride(), value.get_device()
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

    def enter(self, function: Any, owner: type) -> None:
        """Notes that `function` may run, before it does."""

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
        if isinstance(target, nn.Module):
            # A getter is traced like a method. To guard its result would be to run it once more.
            if is_parametrized(target, name):
                observer.refuse(f"its {'.'.join((*path, name))} is parametrized")
            if isinstance(member := getattr(type(target), name, None), property) and member.fget:
                observer.enter(member.fget, type(target))
                with suppress(AttributeError):  # `Module.__getattr__` is asked next.
                    return member.fget(self)
        value = unpatched(observer.attribute(target, (*path, name)))
        if value is ABSENT:
            raise AttributeError(name)
        if isinstance(value, Tensor):
            return value
        if getattr(value, "__self__", None) is target:
            if not hasattr(value, "__func__"):  # Such as a list's `append`.
                observer.refuse(f"it calls {'.'.join((*path, name))}")
            return MethodType(value.__func__, self)
        if is_constant(value):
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


class Blank(Tensor):
    """A tensor of zeros that has the class and the Python attributes of one that a module holds."""

    __torch_function__ = nn.Parameter.__torch_function__  # Its results are plain tensors.
    _spy: Spy

    @classmethod
    def of(cls, real: Tensor, device: torch.device | str, spy: Spy) -> Blank:
        zeros = torch.zeros((), dtype=real.dtype, device=device).expand(real.shape)
        blank = zeros.as_subclass(cls)
        blank._spy = spy
        return blank

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._spy.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._spy, name)


def _state(spy: Spy) -> tuple[Any, Path, Observer]:
    return object.__getattribute__(spy, "state")
