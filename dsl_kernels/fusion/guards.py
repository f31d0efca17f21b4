"""The conditions under which a trace holds, written as Python source.

A *source* is an expression that gives a value in a real call, such as `module.eps` or `args[0]`.
"""

from __future__ import annotations

import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from dsl_kernels.runtime import signals

STALE: Any = object()
"""What a generated function returns when one of its guards fails."""
DECLINED: Any = object()
"""What it returns when the original code is to run."""

Guarded = Callable[..., Any]
"""`function(module, args, kwargs)` returns the call's result, `STALE` or `DECLINED`.

A site passes `is_direct=False` once it has dealt with the thread's modes and checkpoints itself.
"""

_SINGLETONS = type(None), bool, type(...), torch.dtype, torch.layout, torch.memory_format
_SCALARS = (*_SINGLETONS, int, float, str, torch.device)


def is_constant(value: Any) -> bool:
    """Whether the value cannot change, and leads to nothing that can."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    is_numpys = type(value).__module__ == "numpy" and isinstance(value, numbers.Real)
    return type(value) in _SCALARS or is_numpys


def is_same(a: Any, b: Any) -> bool:
    """Equality of constants that tells 1 from 1.0 and 0.0 from -0.0, and that NaN has."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return bool(a.hex() == b.hex() if type(a) is float else a == b)


class Guards:
    def __init__(self) -> None:
        self.constants: list[Any] = []
        """Those that `equal` has required."""
        self.exits: list[str] = []
        """Conditions on which the original code is to run, whatever the guards say."""
        self._lines: dict[str, None] = {}
        self._of_modes: set[str] = set()
        self._locals: dict[str, str] = {}
        self._names: dict[int, str] = {}
        self._equals: dict[Any, Any] = {}
        self._globals = {"STALE": STALE, "DECLINED": DECLINED, "is_same": is_same, "stale": _stale}

    def constant(self, value: Any) -> str:
        """A source for this very object, or for an equal device or shape."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if type(value) in (torch.device, torch.Size):  # Equal ones then make one guard.
            value = self._equals.setdefault(value, value)
        if id(value) not in self._names:
            has_name = isinstance(value, (type, ModuleType)) or inspect.isroutine(value)
            word = re.sub(r"\W", "", getattr(value if has_name else type(value), "__name__", ""))
            self._names[id(value)] = f"_{word.strip('_')}_{len(self._names)}"
            self._globals[self._names[id(value)]] = value
        return self._names[id(value)]

    def local(self, source: str) -> str:
        """A variable that holds the source's value, so that it is computed once."""
        if source.isidentifier():
            return source
        if source not in self._locals:
            self._locals[source] = f"v{len(self._locals)}"
            self._lines[f"{self._locals[source]} = {source}"] = None
        return self._locals[source]

    def unpack(self, source: str, count: int) -> list[str]:
        """Variables for the items of a sequence, which must have `count` of them."""
        first = self._locals.setdefault(f"*{source}", f"v{len(self._locals)}")
        names = [f"{first}_{place}" for place in range(count)]
        self._lines[f"[{', '.join(names)}] = {source}"] = None
        return names

    def require(self, condition: str, outcome: bool = True) -> None:
        self._lines[f"if {'not ' * outcome}({condition}): return STALE"] = None

    def identical(self, source: str, value: Any) -> str:
        """Requires this very object, and returns a source for it that costs nothing."""
        if (name := self.constant(value)) != source:
            self.require(f"{source} is {name}")
        return name

    def equal(self, source: str, value: Any) -> None:
        """Requires a constant."""
        self.constants.append(value)
        if type(value) in _SINGLETONS:
            self.identical(source, value)
            return
        found, wanted = self.local(source), self.constant(value)
        if type(value) in (int, str) or (type(value) is float and abs(value) > 0):
            self.require(f"type({found}) is {type(value).__name__} and {found} == {wanted}")
        else:
            self.require(f"{found} is {wanted} or is_same({found}, {wanted})")

    @contextmanager
    def of_modes(self) -> Iterator[None]:
        """The guards that are added inside are on the thread's modes, such as autocast."""
        before = set(self._lines)
        yield
        self._of_modes |= self._lines.keys() - before

    def compile_for_any_mode(self, body: Iterable[str]) -> Guarded:
        """A function that checks all the guards but those on modes, and then runs `body`."""
        lines = [x for x in self._lines if not (x in self._of_modes and x.startswith("if "))]
        return self._function(lines, body)

    def compile(self, body: Iterable[str], first: Iterable[str] = ()) -> Guarded:
        """A function that runs the lines `first`, checks the guards, and then runs `body`."""
        return self._function([*first, *self._lines], body)

    def compile_unchecked(self, body: Iterable[str]) -> Guarded:
        """A function that only reads the variables that `body` needs, and then runs it."""
        return self._function([line for line in self._lines if not line.startswith("if ")], body)

    def _function(self, head: list[str], body: Iterable[str]) -> Guarded:
        lines = [
            "def guarded(module, args, kwargs, is_direct=True):",
            "    try:",
            *(f"        if {each}: return DECLINED" for each in self.exits),
            *(f"        {line}" for line in head),
            "    except Exception as error:",
            "        return stale(error)",
            *(f"    {line}" for line in body),
        ]
        space = dict(self._globals)
        exec(compile(source := "\n".join(lines), "<fused layer>", "exec"), space)
        function = space.pop("guarded")
        function.__doc__ = source
        return function


def _stale(error: Exception) -> Any:
    """A source raises when what it named is gone."""
    signals.reraise_if_from_handler(error)
    return STALE
