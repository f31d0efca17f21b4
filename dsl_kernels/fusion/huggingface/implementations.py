"""The ways in which transformers runs a layer of experts.

The config chooses one. Those that call PyTorch's grouped product also ask about the card, which no
trace can follow, so the batched one, which computes the same, is traced in their place.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from dsl_kernels.fusion import code

OWN = None, "eager"
"""The names that choose the layer's own code."""

_MODULE = "transformers.integrations.moe"
_TRACEABLE = "batched_mm_experts_forward"
_ALIKE = _TRACEABLE, "grouped_mm_experts_forward", "auto_experts_forward"


def traceable(function: Any) -> tuple[dict[str, Any], str] | None:
    """Where to find what is traced in this implementation's place. None for any other function."""
    space = _space()
    return (space, _TRACEABLE) if _is_theirs(function) and function.__name__ in _ALIKE else None


def helpers(function: FunctionType) -> dict[str, Any]:
    """The functions of its module that an implementation may call, by name."""
    space, found, waiting = _space(), dict[str, Any](), [function]
    while waiting:
        for name in sorted(code.own_words(waiting.pop()) & space.keys() - found.keys()):
            if type(space[name]) is FunctionType:
                found[name] = space[name]
                waiting += [space[name]] * _is_theirs(space[name])
    return found


def is_unchanged(helper: FunctionType) -> bool:
    return str(helper.__globals__.get("__name__")).startswith("transformers.")


def is_chooser(function: Any) -> bool:
    """Whether it is `registry.get_interface(name, default)`, which is the registry's `get`."""
    return _is_theirs(function) and function.__name__ == "get_interface"


def _space() -> dict[str, Any]:
    return vars(sys.modules[_MODULE]) if _MODULE in sys.modules else {}


def _is_theirs(function: Any) -> bool:
    return type(function) is FunctionType and function.__globals__ is _space()
