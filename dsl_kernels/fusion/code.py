"""Scans a function's bytecode for the names and operators (*words*) that it uses.

Words choose which functions are worth tracing and safe to trace. They never prove a match.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

ASSIGNS_VARIABLE, ASKS_TYPE = "variable =", "type()"
"""Markers, unlike any identifier, for code that assigns an outer variable or uses `type`."""

_DEPTH = 3
_BLOCKS = {"PUSH_EXC_INFO", "SETUP_WITH", "SETUP_FINALLY"}
_OPERATORS = {
    "BINARY_MULTIPLY": "*",
    "INPLACE_MULTIPLY": "*",
    "BINARY_SUBTRACT": "-",
    "INPLACE_SUBTRACT": "-",
    "UNARY_NEGATIVE": "-",
}


def assigns(name: str) -> str:
    """The marker for code that assigns an attribute of this name."""
    return f".{name} ="


def function_of(value: Any) -> Any:
    """The function behind a method or a partial. Any other value is returned as it is."""
    if isinstance(value, functools.partial):
        return function_of(value.func)
    return value.__func__ if isinstance(value, MethodType) else value


def is_users(function: Any) -> bool:
    is_python = isinstance(function, FunctionType)
    return is_python and not is_library(str(inspect.unwrap(function).__module__))


def is_library(module: str) -> bool:
    """Whether `module` is a part of PyTorch or of the standard library."""
    package = module.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def has_users_forward(module: nn.Module) -> bool:
    return is_users(inspect.getattr_static(type(module), "forward"))


def own_words(function: Any) -> frozenset[str]:
    """The globals and attributes that `function` names, and the operators that it uses."""
    return _words(getattr(inspect.unwrap(function), "__code__", None))


def words(function: Any, owner: type | None = None) -> set[str]:
    """The words of `function`, and of the functions that it may call."""
    return {word for each in reached(function, owner) for word in own_words(each)}


def reached(function: Any, owner: type | None = None) -> list[FunctionType]:
    """`function`, and the user functions and methods of `owner` that it may reach in two calls."""
    found: dict[FunctionType, None] = {}
    frontier = [type(function).forward if isinstance(function, nn.Module) else function]
    for _ in range(_DEPTH):
        new = [inspect.unwrap(each) for each in frontier if is_users(each)]
        new = [each for each in new if isinstance(each, FunctionType) and each not in found]
        found |= dict.fromkeys(new)
        frontier = [callee for each in new for callee in _callees(each, owner)]
    return list(found)


def variables(function: FunctionType) -> Iterator[Callable[[], Any]]:
    """Yields a getter for each global and each closure variable that `function` may read."""
    words = own_words(function)
    for name in sorted(words.intersection(function.__globals__)):
        if _global(name) in words:  # It is not just an attribute's name.
            yield functools.partial(function.__globals__.get, name)
    for cell in function.__closure__ or ():
        yield functools.partial(contents, cell)


def required_arguments(function: Any) -> int:
    target = function.forward if isinstance(function, nn.Module) else function
    return sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(target).parameters.values()
    )


def _global(name: str) -> str:
    return f"global {name}"


def _callees(function: FunctionType, owner: type | None) -> Iterator[Any]:
    yield from (read() for read in variables(function))
    for base in owner.__mro__ if owner else ():
        for name in own_words(function).intersection(vars(base)):
            yield getattr(vars(base)[name], "__func__", vars(base)[name])


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The cell is empty.
        return None


def is_inside_a_block(outermost: CodeType) -> bool:
    """Whether a function on the stack has a `with` or a `try`, which a tape does not record.

    The search runs from the innermost frame that is not a library's, up to `outermost`.
    """
    has_begun, frame = False, inspect.currentframe()
    while frame is not None and frame.f_code is not outermost:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("dsl_kernels."):
            has_begun = has_begun or not is_library(module)
            if has_begun and _has_a_block(frame.f_code):
                return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _has_a_block(code: CodeType) -> bool:
    return any(each.opname in _BLOCKS for each in dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _words(code: CodeType | None) -> frozenset[str]:
    if code is None:
        return frozenset()
    found = {*code.co_names, *(name.rstrip("_") for name in code.co_names)}
    for each in dis.get_instructions(code):
        is_binary = each.opname == "BINARY_OP"
        found.add(each.argrepr.rstrip("=") if is_binary else _OPERATORS.get(each.opname, ""))
        is_nonlocal = each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        if is_nonlocal or each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.add(ASSIGNS_VARIABLE)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.add(_global(each.argval))
        if each.opname == "STORE_ATTR":
            found.add(assigns(each.argval))
        if (each.opname, each.argval) == ("LOAD_GLOBAL", "type"):
            found.add(ASKS_TYPE)
    return frozenset(found).union(*(_words(c) for c in code.co_consts if isinstance(c, CodeType)))
