"""PyTorch's `flex_attention` as PyTorch wrote it, whatever has since been put in its place."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any

from torch.nn.attention import flex_attention as module


def is_pytorchs(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename == module.__file__


def copy_of(function: FunctionType) -> FunctionType:
    """With a code object of its own, since that is where `torch.compile` keeps its graphs."""
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def _find() -> FunctionType:
    function: Any = module.flex_attention
    if is_pytorchs(function):
        return copy_of(function)
    # The job replaced it before importing us, so its code is left only in the module's file.
    loader: Any = module.__loader__
    definitions = [
        each
        for each in loader.get_code(module.__name__).co_consts
        if isinstance(each, CodeType) and each.co_name == "flex_attention"
    ]
    return FunctionType(definitions[-1], vars(module))


flex_attention = _find()
