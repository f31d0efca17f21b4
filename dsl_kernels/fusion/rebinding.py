"""Copies a method with some of its globals patched, so that only one module sees the change."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from dsl_kernels.fusion import code
from dsl_kernels.fusion.guards import DECLINED, Guarded, Guards
from dsl_kernels.fusion.patches import FunctionPatch, Patch
from dsl_kernels.fusion.tape import Mismatch


class Rebinder:
    """Makes the copies of one method. A copy runs only while the method is what was copied."""

    def __init__(self, method: FunctionType, functions: dict[str, Any]) -> None:
        self._layers = list(_layers(method))
        innermost = self._layers[-1][0]
        if code.ASSIGNS_VARIABLE in code.own_words(innermost) or "globals" in code.own_words(
            innermost
        ):
            raise Mismatch("its caller assigns to a variable outside itself")
        # Every other name is looked up afresh, so a later change to the real globals is followed.
        space = innermost.__globals__
        self._globals = type("Globals", (dict,), {"__missing__": staticmethod(space.__getitem__)})
        guards = Guards()
        for function, cell in self._layers:
            for name in "__code__", "__defaults__", "__kwdefaults__":
                guards.identical(f"{guards.constant(function)}.{name}", getattr(function, name))
            if cell:
                guards.identical(f"{guards.constant(cell)}.cell_contents", cell.cell_contents)
        for name, function in functions.items():
            guards.identical(f"{guards.constant(space)}[{name!r}]", function)
        self._guards: Guarded = guards.compile(["return None"])

    def patch(self, functions: dict[str, FunctionPatch]) -> Patch:
        copy, guards = self._copy(functions), self._guards

        def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return DECLINED if guards(module, args, kwargs) else copy(module, *args, **kwargs)

        patch = Patch(self._layers[0][0], lambda *call: DECLINED)
        patch.run = run
        return patch

    def _copy(self, functions: dict[str, FunctionPatch]) -> Any:
        copy = None
        for function, inner in reversed(self._layers):
            space = function.__globals__
            if inner is None:
                space = self._globals({k: v for k, v in space.items() if k[:2] == "__"} | functions)
            cells = tuple(CellType(copy) if c is inner else c for c in function.__closure__ or ())
            # Copy the code too, since the interpreter specialises it for one set of globals.
            copy = FunctionType(
                function.__code__.replace(), space, None, function.__defaults__, cells
            )
            copy.__kwdefaults__ = function.__kwdefaults__
            functools.update_wrapper(copy, function)
        return copy


def _layers(function: FunctionType) -> Iterator[tuple[FunctionType, CellType | None]]:
    """Each decorator's wrapper with the cell that holds what it wraps, and then the method."""
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        cells = [each for each in function.__closure__ or () if code.contents(each) is inner]
        if not (cells and isinstance(inner, FunctionType)):
            raise Mismatch("a decorator hides its caller")
        yield function, cells[0]
        function = inner
    yield function, None
