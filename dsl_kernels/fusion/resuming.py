"""Lets a module's original code finish a call whose first children have run already."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import nn

Done = list[tuple[str, Any]]
"""The name and the result of each child that has been called, in order."""


class Resumed:
    """A proxy for the module, whose children in `done` return their saved results.

    No child runs twice, so no hook fires twice and no random numbers are drawn twice.
    """

    def __init__(self, module: nn.Module, done: Done) -> None:
        object.__setattr__(self, "state", (module, done))

    def __getattribute__(self, name: str) -> Any:
        module, done = object.__getattribute__(self, "state")
        value = getattr(module, name)
        if any(child == name for child, _ in done):
            return _Answered(value, name, done)
        if type(value) is MethodType and value.__self__ is module:
            return MethodType(value.__func__, self)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "state")[0], name, value)


class _Answered:
    def __init__(self, child: nn.Module, name: str, done: Done) -> None:
        self.state = child, name, done

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "state")[0], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        child, name, done = object.__getattribute__(self, "state")
        for place, (each, _) in enumerate(done):
            if each == name:
                return done.pop(place)[1]
        return child(*args, **kwargs)
