"""Telling a user which line of their function cannot be compiled."""

from __future__ import annotations

import inspect
import linecache
import os
from typing import NamedTuple

import torch

# Our own tracer, and PyTorch's helpers such as and_masks.
_NOT_THE_USERS = (
    os.path.join(os.path.dirname(__file__), ""),
    os.path.join(os.path.dirname(torch.__file__), ""),
)


class Place(NamedTuple):
    file: str
    line: int

    @staticmethod
    def current() -> Place:
        """The innermost line of the user's code that is running."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            frame = frame.f_back
        return Place(frame.f_code.co_filename, frame.f_lineno) if frame else UNKNOWN

    @staticmethod
    def of(function: object) -> Place:
        """Where a function, a method, a partial or a callable object is defined."""
        while hasattr(function, "func"):
            function = function.func
        for candidate in (function, getattr(function, "forward", None), type(function).__call__):
            if code := getattr(candidate, "__code__", None):
                return Place(code.co_filename, code.co_firstlineno)
        return UNKNOWN


UNKNOWN = Place("<unknown>", 0)


class UnsupportedMod(NotImplementedError):
    """A score_mod or mask_mod does something that cannot be compiled into a kernel."""

    def __init__(self, operation: str, reason: str, place: Place) -> None:
        super().__init__(operation, reason, place)
        self.operation, self.reason = operation, reason
        self.file, self.line = place

    @property
    def reason_in_one_line(self) -> str:
        return f"cannot compile {self.operation} at {self.file}:{self.line}: {self.reason}"

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return (
            f"cannot compile {self.operation}: {self.reason}\n"
            f'  File "{self.file}", line {self.line}\n    {source}'
        ).rstrip()
