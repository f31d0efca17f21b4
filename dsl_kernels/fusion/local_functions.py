"""The functions that a function defines for itself, and a way to have it call others instead."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

_UNUSUAL = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
_MAKES_FUNCTION = {"LOAD_CONST", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "EXTENDED_ARG"}


def defined_in(function: FunctionType, code: CodeType) -> dict[str, FunctionType]:
    """Those in the function's code that could be global, each under a name that no global has."""
    return {_name(place): FunctionType(x, function.__globals__) for place, x in _plain(code)}


def redirected(code: CodeType, names: Collection[str]) -> CodeType:
    """A copy of the code, whose local functions pass their calls to the globals of these names."""
    constants = [
        _relay(each, _name(place)) if _name(place) in names else each
        for place, each in enumerate(code.co_consts)
    ]
    return code.replace(co_consts=tuple(constants))


def _plain(code: CodeType) -> Iterator[tuple[Any, CodeType]]:
    """The local functions with no decorator, no closure and only positional parameters."""
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if isinstance(inner := step.argval, CodeType):
            use = next(each.opname for each in steps[at:] if each.opname not in _MAKES_FUNCTION)
            is_unusual = inner.co_freevars or inner.co_kwonlyargcount or inner.co_flags & _UNUSUAL
            if use.startswith("STORE_FAST") and not is_unusual:
                yield step.arg, inner


def _name(place: int) -> str:
    return f"<local {place}>"


def _relay(code: CodeType, name: str) -> CodeType:
    parameters = ", ".join(code.co_varnames[: code.co_argcount])
    target = "_".join(["not", *code.co_varnames, ""])  # It is longer than any parameter's name.
    outer = compile(f"lambda {parameters}: {target}({parameters})", "<fused function>", "eval")
    relay = next(each for each in outer.co_consts if isinstance(each, CodeType))
    return relay.replace(co_name=code.co_name, co_names=(name,))
