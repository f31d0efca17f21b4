"""Tells from its stack which modules this thread is in. Hooks would cost some their fast paths."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from dsl_kernels.runtime import compat

_CALL = compat.MODULE_CALLS[compat.PLAIN_CALL].__code__
_WITH_HOOKS = {id(each) for each in _CALL.co_consts if inspect.iscode(each)}


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def frames() -> Iterator[FrameType]:
    """Those above the frame that iterates, innermost first. That one would come to hold itself."""
    frame = sys._getframe(1).f_back
    while frame:
        yield frame
        frame = frame.f_back


def module_calls() -> list[ModuleCall]:
    """Innermost first."""
    found = [each.f_locals for each in frames() if each.f_code is _CALL]
    return [ModuleCall(each["self"], each["args"], each["kwargs"]) for each in found]


def hooked_module(frame: FrameType) -> nn.Module | None:
    """The module whose hooks this frame runs round its `forward`, if it is such a frame."""
    return frame.f_locals["self"] if id(frame.f_code) in _WITH_HOOKS else None
