"""PyTorch's original `flex_attention`, even after its code or its name has been replaced."""

from __future__ import annotations

import functools
import importlib
from types import CodeType, FunctionType, ModuleType
from typing import Any


def is_intact(module: ModuleType) -> bool:
    function = module.flex_attention
    return isinstance(function, FunctionType) and function.__code__.co_filename == module.__file__


def copy_of(function: FunctionType) -> FunctionType:
    """Copies a function and its code object, since `torch.compile` caches graphs by code object."""
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


@functools.cache
def keep(module: ModuleType) -> FunctionType:
    """Returns a copy of the original function. Call this before replacing the function's code."""
    if is_intact(module):
        return copy_of(module.flex_attention)
    # The job replaced the function before importing us, so load its code from the module's file.
    loader: Any = module.__loader__
    definitions = [
        each
        for each in loader.get_code(module.__name__).co_consts
        if isinstance(each, CodeType) and each.co_name == "flex_attention"
    ]
    return FunctionType(definitions[-1], vars(module))


# With routing on, this import installs our override, which calls the functions above.
flex_attention = keep(importlib.import_module("torch.nn.attention.flex_attention"))
