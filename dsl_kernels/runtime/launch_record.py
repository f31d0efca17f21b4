"""A launch as data, which the native hook can run with no Python."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor that each launch allocates on the call's device. It is uninitialised."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class _Stream(enum.Enum):
    CURRENT = enum.auto()


@dataclass(frozen=True, kw_only=True)
class LaunchRecord:
    arguments: Sequence[Any]
    """The kernel's arguments: numbers, `STREAM`, tuples, buffers and input tensors.

    A buffer or a tensor is passed as its address. A buffer that is not in `results` is scratch
    memory. The kernel must not write to an input.
    """

    results: Sequence[Buffer | None]
    """What the call returns, in the order of its overload's schema. An absent tensor is None."""

    STREAM = _Stream.CURRENT
    """Stands for the handle of the device's current stream."""
