"""Copies a function with some of its globals patched, so that only one model sees the change."""

from __future__ import annotations

import functools
from types import CellType, FunctionType
from typing import Any

from dsl_kernels.fusion import code
from dsl_kernels.fusion.patches import FunctionPatch
from dsl_kernels.fusion.tape import Mismatch


class _Globals(dict[str, Any]):
    """Every name is looked up afresh, so that a later change to the real globals is followed."""

    def __init__(self, real: dict[str, Any], patches: dict[str, FunctionPatch]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real, self._patches = real, patches

    def __missing__(self, name: str) -> Any:
        value, patch = self._real[name], self._patches.get(name)
        return patch if patch is not None and patch.original is value else value


def rebound(function: FunctionType, patches: dict[str, FunctionPatch]) -> FunctionType:
    """Copies `function` with patched globals. A decorator's wrapper is copied to call the copy."""
    cells = function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        if code.ASSIGNS_VARIABLE in code.own_words(function):
            raise Mismatch("its caller assigns to a variable outside itself")
        return _copy(function, _Globals(function.__globals__, patches), cells)
    holds = [code.contents(cell) is inner for cell in cells]
    if not (any(holds) and isinstance(inner, FunctionType)):
        raise Mismatch("a decorator hides its caller")
    new = CellType(rebound(inner, patches))
    closure = tuple(new if is_held else cell for cell, is_held in zip(cells, holds, strict=True))
    return _copy(function, function.__globals__, closure)


def _copy(function: FunctionType, space: dict[str, Any], cells: tuple[CellType, ...]) -> Any:
    # Copy the code object too, since the interpreter specialises code for one set of globals.
    copy = FunctionType(function.__code__.replace(), space, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
