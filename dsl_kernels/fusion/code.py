"""Scans a function's bytecode for the names and operators (*words*) that it uses.

Words choose which functions are worth tracing, and rule out the few statements that a sandbox
cannot watch. They never prove a match.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from dsl_kernels.fusion.slots import original_of

ASSIGNS_VARIABLE, COMPARES_IDENTITIES = "variable =", "a is b"
HAS_TRY, HAS_MATCH, READS_ATTRIBUTE = "try:", "match:", "a.b"
"""Markers for kinds of statement. They are unlike any identifier."""
SHAPES_PAIRS = "-1, 1, 2"
"""The marker for a shape that ends so, which readies pairs for a product with 2 x 2 matrices."""

_DEPTH = 3
_READS = "LOAD_ATTR", "LOAD_METHOD"
_MARKERS = {
    "BINARY_MULTIPLY": "*",
    "INPLACE_MULTIPLY": "*",
    "BINARY_SUBTRACT": "-",
    "INPLACE_SUBTRACT": "-",
    "BINARY_POWER": "**",
    "BINARY_MATRIX_MULTIPLY": "@",
    "UNARY_NEGATIVE": "-",
    "STORE_GLOBAL": ASSIGNS_VARIABLE,
    "DELETE_GLOBAL": ASSIGNS_VARIABLE,
    "SETUP_FINALLY": HAS_TRY,
    "MATCH_CLASS": HAS_MATCH,
    "MATCH_MAPPING": HAS_MATCH,
    "MATCH_SEQUENCE": HAS_MATCH,
    "LOAD_ATTR": READS_ATTRIBUTE,
}


def is_users(function: Any) -> bool:
    is_python = isinstance(function, FunctionType)
    return is_python and not is_library(str(inspect.unwrap(function).__module__))


def is_library(module: str) -> bool:
    """Whether `module` is a part of PyTorch or of the standard library."""
    package = module.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def has_users_forward(module: nn.Module) -> bool:
    return is_users(getattr(type(module), "forward", None))


def own_words(function: Any) -> frozenset[str]:
    """The globals and attributes that `function` names, and the operators that it uses."""
    return words_in(getattr(inspect.unwrap(function), "__code__", None))


def words(function: Any, owner: type | None = None) -> set[str]:
    """The words of `function`, and of the functions that it may call."""
    return {word for each in reached(function, owner) for word in own_words(each)}


def reached(function: Any, owner: type | None = None) -> list[FunctionType]:
    """`function`, and the user functions and methods of `owner` that it may reach in two calls."""
    found: dict[FunctionType, None] = {}
    frontier = [function]
    if isinstance(function, nn.Module):  # A decorator may have wrapped a function in a module.
        frontier = [type(function).forward, *_callees(type(function).forward, None)]
    for _ in range(_DEPTH):
        new = [inspect.unwrap(each) for each in frontier if is_users(each)]
        new = [each for each in new if isinstance(each, FunctionType) and each not in found]
        found |= dict.fromkeys(new)
        frontier = [callee for each in new for callee in _callees(each, owner)]
    return list(found)


def required_arguments(function: Any) -> int:
    target = function.forward if isinstance(function, nn.Module) else function
    return sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(target).parameters.values()
    )


def processors(method: Any) -> tuple[str, ...]:
    """The attributes that a method seems to call with its module first: `self.name(self, ...)`."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return _processors(code) if code and code.co_argcount else ()


def has_other_meaning(code: CodeType, name: str) -> bool:
    """Whether a global's name is also that of an attribute or an import in the code."""
    uses = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return any(each.argval == name and each.opname != "LOAD_GLOBAL" for each in uses)


def compares_identity(code: CodeType, name: str) -> bool:
    """Whether a line of the code reads this global, and has an `is` with more than a constant."""
    starts, lines = dict(dis.findlinestarts(code)), dict[Any, set[str]]()
    words: set[str] = set()
    instructions = list(dis.get_instructions(code))
    for last, each in itertools.pairwise([instructions[-1], *instructions]):
        words = lines.setdefault(starts[each.offset], set()) if each.offset in starts else words
        if each.opname == "LOAD_GLOBAL":
            words.add(each.argval)
        if each.opname == "IS_OP" and last.opname != "LOAD_CONST":
            words.add(COMPARES_IDENTITIES)
    return any({name, COMPARES_IDENTITIES} <= each for each in lines.values())


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The cell is empty.
        return None


@functools.lru_cache(maxsize=4096)
def words_in(code: CodeType | None) -> frozenset[str]:
    return frozenset(_words(code, code.co_freevars)) if code else frozenset()


def _words(code: CodeType, outer: tuple[str, ...]) -> Iterator[str]:
    yield from (*code.co_names, *(name.rstrip("_") for name in code.co_names))
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for last, each in itertools.pairwise([instructions[-1], *instructions]):
        is_binary = each.opname == "BINARY_OP"
        yield each.argrepr.rstrip("=") if is_binary else _MARKERS.get(each.opname, "")
        if each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in outer:
            yield ASSIGNS_VARIABLE
        if last.opname == "PUSH_EXC_INFO" and each.opname != "WITH_EXCEPT_START":
            yield HAS_TRY
        if each.opname == "IS_OP" and last.opname != "LOAD_CONST":
            yield COMPARES_IDENTITIES
    loaded = (x.argval for x in instructions if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    numbers = [x for each in loaded for x in (each if type(each) is tuple else [each])]
    if (-1, 1, 2) in zip(numbers, numbers[1:], numbers[2:], strict=False):
        yield SHAPES_PAIRS
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _words(inner, tuple(set(outer).intersection(inner.co_freevars)))


@functools.lru_cache(maxsize=4096)
def _processors(code: CodeType) -> tuple[str, ...]:
    steps: list[tuple[str, Any]] = []
    for each in dis.get_instructions(code):
        if "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":  # It may name two variables.
            names = each.argval if type(each.argval) is tuple else [each.argval]
            steps += (("variable", name) for name in names)
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            steps.append(("attribute" if each.opname in _READS else "", each.argval))
    module = "variable", code.co_varnames[0]
    runs = zip(steps, steps[1:], steps[2:], steps[3:], strict=False)
    found = (b[1] for a, b, c, d in runs if a == c == module and b[0] == "attribute" != d[0])
    return tuple(dict.fromkeys(found))


def _callees(function: Any, owner: type | None) -> Iterator[Any]:
    names = sorted(own_words(function))
    variables = [function.__globals__[name] for name in names if name in function.__globals__]
    variables += map(contents, function.__closure__ or ())
    spaces = [each for each in variables if type(each) is ModuleType or isinstance(each, type)]
    yield from variables
    for space in *(owner.__mro__ if owner else ()), *spaces:
        for name in filter(vars(space).__contains__, names):
            member = original_of(space, name) if isinstance(space, type) else vars(space)[name]
            yield member.__func__ if type(member) in (staticmethod, classmethod) else member
