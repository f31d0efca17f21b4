"""The functions that traced code may call. None has an effect that its `Kind` does not state."""

from __future__ import annotations

import builtins
import contextlib
import functools
import operator
import typing
from collections.abc import Collection
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsl_kernels.fusion.tape import Kind, Mismatch
from dsl_kernels.runtime import compat

SPLITS = {"chunk", "split", "tensor_split", "unbind"}
CUTS = SPLITS | {"getitem", "narrow", "select"}
JOINS = {"cat", "concat", "concatenate", "stack"}
PRODUCTS = {"mul", "multiply", "addcmul"}
ARITHMETIC = PRODUCTS | {"add", "sub", "subtract", "div", "truediv", "divide", "true_divide"}
REDUCTIONS = {"mean", "sum", "norm", "linalg_norm", "linalg_vector_norm", "var"}
ACTIVATIONS = {"silu", "gelu", "sigmoid", "tanh", "erf", "exp"}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "unflatten", "expand", "expand_as"}
AXES = {"flatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "T", "mT"}
VALUE_READS = {"item", "tolist", "numpy", "any", "all", "isnan", "isinf", "isfinite"}

_WORDS = {
    Kind.CAST: "to type type_as float half bfloat16 double",
    Kind.MOVE: "contiguous clone repeat repeat_interleave roll flip",
    Kind.ANALYTIC: "rsub neg negative reciprocal pow square sqrt rsqrt",
    Kind.OTHER: """abs clamp clamp_min clamp_max clip relu leaky_relu elu mish hardswish softplus
        maximum minimum nan_to_num normalize detach round sign cos sin log pad std view_as_complex
        view_as_real""",
    Kind.MATMUL: "linear matmul",
    Kind.LOSS: "cross_entropy",
    Kind.RANDOM: "dropout",
}
KINDS = (
    {word: kind for kind, words in _WORDS.items() for word in words.split()}
    | dict.fromkeys(CUTS | JOINS | RESHAPES | AXES, Kind.MOVE)
    | dict.fromkeys(ARITHMETIC | REDUCTIONS | ACTIVATIONS, Kind.ANALYTIC)
)

_BUILTINS = """abs all any bool dict divmod enumerate filter float getattr hasattr int iter len list
    map max min next pow range reversed round slice sorted str sum tuple zip"""
_OPERATORS = "add sub mul truediv floordiv neg pow getitem index"
_PURE = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(getattr(operator, name) for name in _OPERATORS.split()),
    functools.partial,
    functools.reduce,
    contextlib.nullcontext,
    typing.cast,
]
_OF_CONSTANTS = torch.finfo, torch.iinfo, torch.promote_types, torch.device
_FLAGS = {
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_autocast_enabled",
    "get_autocast_dtype",
    "get_default_dtype",
    "is_scripting",
    "is_tracing",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
}


def is_pure(function: Any) -> bool:
    """Whether it only uses its arguments, by their operators, which a spy reports."""
    if type(function) is BuiltinFunctionType and function.__module__ == "math":
        return True
    return any(function is each for each in _PURE)


def is_pure_of_constants(function: Any) -> bool:
    return any(function is each for each in _OF_CONSTANTS)


def is_flag(function: Any) -> bool:
    """Whether it reads one of PyTorch's modes, so that a guard can call it again."""
    return compat.is_torchs(function) and function.__name__ in _FLAGS


def name_of(function: Any) -> str:
    """`"mul"` for `torch.mul`, `Tensor.mul_` and `Tensor.__mul__`."""
    return str(function.__name__).strip("_")


def is_in_place(function: Any, kwargs: dict[str, Any]) -> bool:
    name = function.__name__
    return bool(kwargs.get("inplace")) or (name.endswith("_") and not name.endswith("__"))


def check_unreplaced(words: Collection[str]) -> None:
    """Raises `Mismatch` unless a formula with these words still means what it says."""
    for word in sorted(KINDS.keys() & words):
        for owner in torch, F, Tensor:
            found = getattr(owner, word, None)
            if callable(found) and not (compat.is_torchs(found) and name_of(found) == word):
                raise Mismatch(f"other code has replaced {owner.__name__}.{word}")
    for word in "__add__", "__sub__", "__mul__", "__truediv__", "__neg__", "__getitem__":
        found = getattr(Tensor, word)
        if not (compat.is_torchs(found) and name_of(found) == word.strip("_")):
            raise Mismatch(f"other code has replaced Tensor.{word}")
