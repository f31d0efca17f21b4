"""Makes unchanged PyTorch code faster with GPU kernels written in the CuTe DSL."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import log, registry
from dsl_kernels.runtime.op import CallerError, Op
from dsl_kernels.runtime.registry import register

if TYPE_CHECKING:
    from dsl_kernels import cutedsl
    from dsl_kernels.ops.attention.function import attention
    from dsl_kernels.ops.copy_into.function import copy_into
    from dsl_kernels.ops.flex_attention.function import flex_attention
    from dsl_kernels.ops.flex_attention.trace import UnsupportedMod
    from dsl_kernels.ops.minmax.function import maximum_backward, minimum_backward
    from dsl_kernels.ops.topk.function import topk
    from dsl_kernels.runtime.direct import direct
    from dsl_kernels.runtime.tensors import address, stream

__all__ = [
    "CallerError",
    "Decline",
    "Op",
    "Spec",
    "UnsupportedMod",
    "address",
    "attention",
    "copy_into",
    "cutedsl",
    "direct",
    "flex_attention",
    "maximum_backward",
    "minimum_backward",
    "register",
    "registered_ops",
    "stream",
    "topk",
]

_GROUP = "dsl_kernels.ops"
_BUILT_IN_OPS = {
    "minimum_backward": "dsl_kernels.ops.minmax.binding:MINIMUM",
    "maximum_backward": "dsl_kernels.ops.minmax.binding:MAXIMUM",
    "topk": "dsl_kernels.ops.topk.binding:OP",
    "attention": "dsl_kernels.ops.attention.binding:OP",
}
# These override nothing, so a switch need not import them. Their functions do.
_DIRECT_ONLY_OPS = {
    "copy_into": "dsl_kernels.ops.copy_into.binding:OP",
    "flex_attention": "dsl_kernels.ops.flex_attention.binding:OP",
}

# These need torch, which a compile worker should not wait for.
_LAZY_NAMES = {
    "UnsupportedMod": "dsl_kernels.ops.flex_attention.trace",
    "address": "dsl_kernels.runtime.tensors",
    "attention": "dsl_kernels.ops.attention.function",
    "copy_into": "dsl_kernels.ops.copy_into.function",
    "direct": "dsl_kernels.runtime.direct",
    "flex_attention": "dsl_kernels.ops.flex_attention.function",
    "maximum_backward": "dsl_kernels.ops.minmax.function",
    "minimum_backward": "dsl_kernels.ops.minmax.function",
    "stream": "dsl_kernels.runtime.tensors",
    "topk": "dsl_kernels.ops.topk.function",
}


def registered_ops() -> dict[str, Op]:
    """Every op by name: built in, in the `dsl_kernels.ops` entry point group, or registered."""
    _load_overriding_ops()
    for name, value in _DIRECT_ONLY_OPS.items():
        if name not in registry.ops:
            _load(name, value)
    return dict(registry.ops)


@functools.cache
def _load_overriding_ops() -> None:
    """Register every op that may have a place in the dispatcher."""
    from importlib.metadata import distributions, entry_points

    for name, value in _BUILT_IN_OPS.items():
        _load(name, value)
    # Most environments have none, and parsing all their entry points takes three times as long.
    if any(_GROUP in (each.read_text("entry_points.txt") or "") for each in distributions()):
        for entry in entry_points(group=_GROUP):
            _load(entry.name, entry.value)


def _load(name: str, value: str) -> None:
    """`value` names an op, or a module that registers its own."""
    from importlib.metadata import EntryPoint

    try:
        if isinstance(loaded := EntryPoint(name, value, _GROUP).load(), Op):
            register(loaded)
    except Exception as error:
        log.warn_once(value, f"Skipping the op {value}: {error!r}")


def __getattr__(name: str) -> Any:
    if name == "cutedsl":
        return importlib.import_module("dsl_kernels.cutedsl")
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'dsl_kernels' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
