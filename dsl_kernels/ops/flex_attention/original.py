"""PyTorch's `flex_attention` as PyTorch wrote it, whatever has since been put in its place."""

from __future__ import annotations

import functools
import importlib
from types import CodeType, FunctionType, ModuleType
from typing import Any


def is_intact(module: ModuleType) -> bool:
    function = module.flex_attention
    return isinstance(function, FunctionType) and function.__code__.co_filename == module.__file__


def copy_of(function: FunctionType) -> FunctionType:
    """With a code object of its own, since that is where `torch.compile` keeps its graphs."""
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


@functools.cache
def keep(module: ModuleType) -> FunctionType:
    """To be called before the function's code is replaced."""
    if is_intact(module):
        return copy_of(module.flex_attention)
    # The job replaced it before importing us, so its code is left only in the module's file.
    loader: Any = module.__loader__
    definitions = [
        each
        for each in loader.get_code(module.__name__).co_consts
        if isinstance(each, CodeType) and each.co_name == "flex_attention"
    ]
    return FunctionType(definitions[-1], vars(module))


# With routing on, this import installs our override, which calls the functions above.
flex_attention = keep(importlib.import_module("torch.nn.attention.flex_attention"))
