"""A plain function that takes a method's place in its class, for `torch.compile`'s sake.

It has the method's parameters, defaults, globals and closure. It therefore still does the right
thing when a notebook gives it other code, or other defaults.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch.compiler import is_dynamo_compiling

_SOURCE = """
def outer({closure}):
    def method({parameters}):
        if False:
            [{closure}]
        if twin_.compiling():
            traced_ = {traced}
            if traced_ is not None and traced_.original is twin_.original:
                return traced_.function({arguments})
        elif give_ := twin_.chosen.get(twin_.id({chooser})):
            return give_({module}){call}
        return twin_.original({arguments})
"""


def twin_of(
    original: FunctionType,
    name: str,
    chosen: Mapping[int, Any],
    *,
    is_getter: bool = False,
    is_processor: bool = False,
) -> FunctionType:
    """A function that calls `original`, unless `chosen` has the module's `id`.

    `chosen[id(module)](module)` is then the method to call, or for a getter its result. A
    processor's method is chosen by the module that it is given.
    """
    bare = FunctionType(original.__code__, {}, closure=original.__closure__)
    parameters = list(inspect.signature(bare).parameters.values())
    arguments = [f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in parameters]
    module, *others = arguments
    if module.startswith("*"):
        module, others = f"{module[1:]}[0]", [f"{module}[1:]", *others]
    parameters.append(inspect.Parameter("twin_", inspect.Parameter.KEYWORD_ONLY))
    source = _SOURCE.format(
        closure=", ".join(original.__code__.co_freevars),
        parameters=str(inspect.Signature(sorted(parameters, key=lambda each: each.kind)))[1:-1],
        module=module,
        chooser=others[0] if is_processor else module,
        traced=None if is_processor else f"{module}.__dict__.get({key_of(name)!r})",
        call="" if is_getter else f"({', '.join(others)})",
        arguments=", ".join(arguments),
    )
    code = inner_code(source).replace(co_name=original.__code__.co_name)
    twin = FunctionType(
        code, original.__globals__, None, original.__defaults__, original.__closure__
    )
    state = SimpleNamespace(
        original=original, chosen=chosen, compiling=is_dynamo_compiling, id=id, code=code
    )
    twin.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "twin_": state}
    functools.update_wrapper(twin, original)
    return twin


def key_of(name: str) -> str:
    """Where a module may keep what Dynamo is to trace in the place of that method."""
    return f"_traced_{name}"


def original_of(function: Any) -> Any:
    """What the function is a twin of, unless it has been changed since. Otherwise itself."""
    keywords = dict(function.__kwdefaults__ or {}) if type(function) is FunctionType else {}
    if not (state := keywords.pop("twin_", None)) or function.__code__ is not state.code:
        return function
    original = state.original
    is_same = function.__defaults__ is original.__defaults__
    return original if is_same and keywords == (original.__kwdefaults__ or {}) else function


def inner_code(source: str) -> CodeType:
    """The code of the one function inside the one function that `source` defines."""
    code = compile(source, "<fused method>", "exec")
    for _ in "outer", "inner":
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code
