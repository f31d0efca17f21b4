"""Whether a function could tell a proxy from a tensor, as `isinstance` or `type` would.

One that could ask whether it is being compiled counts too.

Most functions name only tensors, numbers, operations and each other. Those run on proxies, which
take a fraction of the time that real tensors do.
"""

from __future__ import annotations

import dis
import functools
import math
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from dsl_kernels.ops.flex_attention.trace import compiling
from dsl_kernels.ops.flex_attention.trace.replay import RULES
from dsl_kernels.ops.flex_attention.trace.values import STORED

_DATA = {torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, int, float, bool, type(None)}
_MODULES = (torch, torch.nn.functional, math)
_BUILTINS = {"abs", "enumerate", "float", "int", "len", "max", "min", "range", "sum", "zip"}
_ATTRIBUTES = {
    *RULES,
    *(str(dtype).removeprefix("torch.") for dtype in STORED),
    *("device", "dtype", "finfo", "functional", "inf", "nn", "pi", "shape", "size"),
}
_MOST_NESTED = 8


def may_pry(value: Any, depth: int = _MOST_NESTED) -> bool:
    """False only if neither `value` nor anything that it names can examine an object's class."""
    kind = type(value)
    if kind is FunctionType and depth:
        names = _globals_of(value.__code__)
        scope = value.__globals__
        if names is None or value.__kwdefaults__ or scope is compiling.SCOPE:
            return True
        try:
            named = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable of the enclosing function has no value yet.
            return True
        for name in names:
            if name in scope:
                named.append(scope[name])
            elif name not in _BUILTINS:
                return True
        named += value.__defaults__ or ()
    elif kind is functools.partial and depth:
        named = [value.func, *value.args, *value.keywords.values()]
    elif kind is tuple and depth:
        named = value
    else:
        return not (kind is ModuleType and value in _MODULES)
    for each in named:  # noqa: SIM110 - a generator would double the cost
        if type(each) not in _DATA and may_pry(each, depth - 1):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """The globals that the code reads, or None if it names an attribute that might pry."""
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.add(instruction.argval)
        elif instruction.opcode in dis.hasname and instruction.argval not in _ATTRIBUTES:
            return None
        elif isinstance(instruction.argval, CodeType):
            if (inner := _globals_of(instruction.argval)) is None:
                return None
            names.update(inner)
    return tuple(names)
