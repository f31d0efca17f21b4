"""Looks up names that PyTorch may have dropped, and keeps account of those that are missing.

`compat.py` lists the names, and is what the rest of the package imports.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from dsl_kernels.policy.spec import Decline

found: dict[str, bool] = {}
"""Whether this PyTorch has each of the names."""

features: list[Feature] = []


class Feature:
    """A group of private names that are needed together.

    An op lists the features that are specific to it in `Op.needs`.
    """

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.missing: list[str] = []
        features.append(self)

    def need(self, path: str) -> Any:
        """The object at `path`. If it is missing, a stub that raises, so importing still works."""

        def absent(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"PyTorch {torch.__version__} has no {path}")

        value = prefer(path, absent)
        if value is absent:
            self.missing.append(path)
        return value

    def need_parameters(self, path: str, names: str) -> None:
        """The function or class at `path` must take parameters of these names."""
        value = self.need(path)
        if found[path] and not inspect.signature(value).parameters.keys() >= set(names.split(", ")):
            self.missing.append(f"{path}({names})")

    def need_variables(self, path: str, names: str) -> None:
        """The class at `path` must set attributes, or close over variables, of these names."""
        code = getattr(self.need(path).__init__, "__code__", None)
        known = {*code.co_names, *code.co_cellvars} if code else set()
        if found[path] and not known >= set(names.split(", ")):
            self.missing.append(f"{path} with {names}")

    def obstacle(self) -> Decline | None:
        if not self.missing:
            return None
        names = ", ".join(dict.fromkeys(self.missing))
        return Decline(
            f"PyTorch {torch.__version__} has no {names}, which dsl-kernels needs {self.purpose}"
        )


def intercept(path: str, wrapper: Callable[..., Any]) -> None:
    """Redirect calls of the function at `path` to `wrapper(function, ...)`, if it exists."""
    if found.get(path):
        owner, _, name = path.rpartition(".")
        function = look_up(path)
        replacement = functools.update_wrapper(functools.partial(wrapper, function), function)
        setattr(look_up(owner), name, replacement)


@contextmanager
def intercepted(path: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`intercept`, for one block."""
    owner, _, name = path.rpartition(".")
    function = prefer(path, None)
    intercept(path, wrapper)
    try:
        yield
    finally:
        if function is not None:
            setattr(look_up(owner), name, function)


def prefer(path: str, substitute: Any) -> Any:
    """The object at `path`, or `substitute` if it is missing."""
    try:
        value = look_up(path)
    except (ImportError, AttributeError):
        found[path] = False
        return substitute
    found[path] = True
    return value


def look_up(path: str) -> Any:
    """Resolve `path`: either `torch.a.b`, or `module:attribute` for a module to import first."""
    module, _, attributes = path.partition(":" if ":" in path else ".")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
