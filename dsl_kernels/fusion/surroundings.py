"""What a function depends on or changes besides its arguments and its module, unseen by a trace."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from dsl_kernels.fusion import attributes, code
from dsl_kernels.fusion.attributes import ABSENT, Path

Reader = Callable[[], Any]

_DEPTH = 3


class Surroundings:
    """The outer variables that `function`, and whatever it calls, may use."""

    def __init__(self, function: Any, owner: type | None) -> None:
        self.functions = code.reached(code.function_of(function), owner)
        self.settings: list[Reader] = []
        """A getter for each constant or layer in a global, a closure or an attribute of either."""
        self.side_effect: str | None = None
        """Why the function may have side effects and so must not be traced, or None."""
        self.blind_spot: str | None = None
        """Why a trace may take a branch that no real call takes, or None."""
        self._callees: dict[FunctionType, None] = {}
        self.words = frozenset(code.words(code.function_of(function), owner))
        if owner and code.ASKS_TYPE in self.words:
            self.blind_spot = "it asks for an exact type, which a stand-in does not have"
        for each in self.functions:
            self._scan(each)
        for each in [*self._callees]:
            if each not in self.functions:
                self._scan(each)

    def settings_of(self, kind: type) -> list[Reader]:
        """A getter for each attribute of a class that the function may use."""
        paths = (path for path, _, _ in _attributes(kind, (), self.words) if path)
        return [functools.partial(_read, lambda: kind, path) for path in paths]

    def _scan(self, function: FunctionType) -> None:
        words = code.own_words(function)
        if code.ASSIGNS_VARIABLE in words:
            self._refuse("it assigns to a variable outside itself")
        if found := words.intersection(["print", "random"]):
            self._refuse(f"it uses {min(found)}")
        for root in code.variables(function):
            for path, value, used in _attributes(root(), (), words):
                self._note(functools.partial(_read, root, path) if path else root, value)
                if path and code.assigns(path[-1]) in used:
                    self._refuse(f"it sets the attribute {path[-1]} of a variable outside itself")

    def _note(self, read: Reader, value: Any) -> None:
        if isinstance(value, (list, dict, set)):
            self._refuse(f"it uses a {type(value).__name__} from outside itself")
        if isinstance(value, nn.Module) or attributes.is_constant(value):
            self.settings.append(read)
        self._callees |= dict.fromkeys(code.reached(code.function_of(value)))

    def _refuse(self, reason: str) -> None:
        self.side_effect = self.side_effect or reason


def _attributes(
    value: Any, path: Path, words: frozenset[str]
) -> Iterator[tuple[Path, Any, frozenset[str]]]:
    """`value` and what `words` may name in it, each with its path and the words that may use it."""
    yield path, value, words
    if len(path) == _DEPTH or _is_opaque(value):
        return
    own = (inspect.getattr_static(value, name, None) for name in (*words, "forward", "__call__"))
    if not isinstance(value, ModuleType):  # An object's methods use its attributes too.
        words = words.union(*(code.own_words(each) for each in own if code.is_users(each)))
    if isinstance(value, nn.Module):
        words |= code.own_words(type(value).forward)
    for name in sorted(words):
        found = inspect.getattr_static(value, name, ABSENT)
        if not (found is ABSENT or name.startswith("__") or type(found) is MethodDescriptorType):
            yield from _attributes(getattr(value, name, ABSENT), (*path, name), words)


def _is_opaque(value: Any) -> bool:
    """Whether none of the value's attributes is a user's setting."""
    if isinstance(value, ModuleType):
        return code.is_library(value.__name__)
    if isinstance(value, type):
        return code.is_library(value.__module__)
    is_plain = attributes.is_constant(value) and not isinstance(value, FunctionType)
    return is_plain or isinstance(value, (Tensor, MethodType, list, dict, set))


def _read(root: Reader, path: Path) -> Any:
    value = root()
    for name in path:
        value = getattr(value, name, ABSENT)
    return value
