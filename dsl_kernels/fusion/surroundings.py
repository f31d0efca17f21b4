"""What a function depends on or changes besides its arguments and its module, unseen by a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from dsl_kernels.fusion import code
from dsl_kernels.fusion.attributes import ABSENT, is_constant


def settings(function: Any, owner: type | None) -> list[Callable[[], Any]]:
    """A getter for each constant that `function` may read: a global, or a global's attribute."""
    return [read for read in _readers(function, owner) if is_constant(read())]


def side_effect(function: Any, owner: type | None) -> str | None:
    """Why `function` may have side effects and so must not be traced, or None."""
    words = code.words(function, owner)
    if code.ASSIGNS_VARIABLE in words:
        return "it assigns to a variable outside itself"
    if found := words.intersection(["print", "random"]):
        return f"it uses {min(found)}"
    for read in _readers(function, owner):
        if isinstance(value := read(), (list, dict, set)):
            return f"it uses a {type(value).__name__} from outside itself"
    return None


def blind_spot(function: Any, owner: type | None) -> str | None:
    """Why a trace of `function` may take a branch that no real call takes, or None."""
    if owner and code.ASKS_TYPE in code.words(function, owner):
        return "it asks for an exact type, which a stand-in does not have"
    return None


def _readers(function: Any, owner: type | None) -> Iterator[Callable[[], Any]]:
    for each in code.reached(function, owner):
        for read in code.variables(each):
            yield read
            value = read()
            if not (isinstance(value, ModuleType) and code.is_library(value.__name__)):
                names = code.own_words(each).intersection(getattr(value, "__dict__", ()))
                yield from (functools.partial(getattr, value, n, ABSENT) for n in sorted(names))
