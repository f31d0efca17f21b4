"""Copies a function with some of its globals patched, so that only one module sees the change."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from dsl_kernels.fusion import code, huggingface, local_functions
from dsl_kernels.fusion.guards import DECLINED, Guarded, Guards
from dsl_kernels.fusion.patches import FunctionPatch, Patch
from dsl_kernels.fusion.routines import compiled
from dsl_kernels.fusion.tape import Mismatch
from dsl_kernels.runtime import compat

_numbers = itertools.count()
_traceables: dict[Any, Callable[..., Any]] = {}


class Rebinder:
    """Makes the copies of a method, or of a helper that it calls, which may be a Hub function.

    A copy runs only while the function is what was copied.
    """

    def __init__(self, callee: Any, functions: Mapping[str, Any]) -> None:
        self._callee, self._layers = callee, list(_layers(huggingface.function_in(callee)))
        self._find_hub = huggingface.hub_finder(callee)
        innermost = self._layers[-1][0]
        if not code.own_words(innermost).isdisjoint([code.ASSIGNS_VARIABLE, "globals"]):
            raise Mismatch("its caller assigns to a variable outside itself")
        if any(code.compares_identity(innermost.__code__, name) for name in functions):
            raise Mismatch("its caller may ask which function it is")
        # Every other name is looked up afresh, so a later change to the real globals is followed.
        self._space = space = innermost.__globals__
        self._globals = type("Globals", (dict,), {"__missing__": staticmethod(space.__getitem__)})
        guards = Guards()
        for function, cell in self._layers:
            for name in "__code__", "__defaults__", "__kwdefaults__":
                guards.identical(f"{guards.constant(function)}.{name}", getattr(function, name))
            if cell:
                guards.identical(f"{guards.constant(cell)}.cell_contents", cell.cell_contents)
        for name in filter(str.isidentifier, functions):  # A local one is a part of the code.
            guards.identical(f"{guards.constant(space)}[{name!r}]", functions[name])
        if isinstance(callee, nn.Module):  # The copy skips the wrapper, and so would skip these.
            hooks = compat.hook_tables(callee)
            guards.require(" or ".join(map(guards.constant, hooks)), False)
        self._guards: Guarded = guards.compile(["return None"])

    def is_fresh(self) -> bool:
        return self._guards(None, (), {}) is None

    def method(self, functions: Mapping[str, FunctionPatch]) -> Patch:
        copy, guards = self._eager_copy(functions), self._guards

        def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return DECLINED if guards(module, args, kwargs) else copy(module, *args, **kwargs)

        return self._running(Patch(self._callee, lambda *call: DECLINED), run, functions)

    def helper(self, functions: Mapping[str, FunctionPatch]) -> FunctionPatch:
        copy, guards = self._eager_copy(functions), self._guards

        def run(module: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_stale = self._find_hub() or guards(module, args, kwargs)
            return DECLINED if is_stale else copy(*args, **kwargs)

        return self._running(FunctionPatch(self._callee, lambda *call: DECLINED), run, functions)

    def _running(self, patch: Any, run: Guarded, functions: Mapping[str, FunctionPatch]) -> Any:
        body = self._layers[-1][0].__code__
        names = [name for name in functions if not code.has_other_meaning(body, name)]
        traced = tuple((name, functions[name].traced) for name in names if functions[name].traced)
        patch.run, patch.traced = run, self._traceable(traced) if traced else None
        return patch

    def _eager_copy(self, functions: Mapping[str, FunctionPatch]) -> Any:
        space = self._globals(
            {k: v for k, v in self._space.items() if k[:2] == "__"} | {**functions}
        )
        # Copy the code too, since the interpreter specialises it for one set of globals.
        return self._copy(local_functions.redirected(self._layers[-1][0].__code__, space), space)

    def _traceable(self, functions: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
        """Dynamo finds globals only in a real module, so this copy knows ours by other names."""
        callee, find_hub = self._callee, self._find_hub
        original = self._layers[-1][0].__code__
        if (known := _traceables.get(key := (callee, original, functions))) is not None:
            return known
        names = {name: f"_fused_{next(_numbers)}_{name}" for name, _ in functions}
        self._space.update({names[name]: each for name, each in functions})
        renamed = original.replace(co_names=tuple(names.get(x, x) for x in original.co_names))
        copy = self._copy(renamed, self._space)
        condition = compiled.Condition(self.is_fresh).name

        def traced(*args: Any, **kwargs: Any) -> Any:
            is_fresh = is_dynamo_compiling() and find_hub() is None and compiled.holds(condition)
            return (copy if is_fresh else callee)(*args, **kwargs)

        return _traceables.setdefault(key, traced)

    def _copy(self, body: CodeType, space: dict[str, Any]) -> Any:
        copy = None
        for function, inner in reversed(self._layers):
            own = (function.__code__.replace(), function.__globals__) if inner else (body, space)
            cells = tuple(CellType(copy) if c is inner else c for c in function.__closure__ or ())
            copy = FunctionType(*own, None, function.__defaults__, cells)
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
