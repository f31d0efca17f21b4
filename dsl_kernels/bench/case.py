"""One thing to time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# What an H100 was measured to sustain.
_BYTES_PER_US = 3.0e6
_FLOPS_PER_US = 800e6


@dataclass(frozen=True, kw_only=True)
class Case:
    """An op's `benchmarks` function yields these."""

    name: str
    dtype: str
    shape: str
    """The sizes, for people to read."""

    inputs: Callable[[], tuple[Any, ...]]
    """Makes one set of random arguments on the current GPU."""
    run: Callable[..., Any]
    """Takes those arguments. It is timed with routing on."""
    stock: Callable[..., Any] | None = None
    """Timed with routing off; by default, `run`."""
    check: Callable[..., bool]
    """`check(result, *arguments)`, with routing off: whether `run`'s result is right."""

    bytes: int | Callable[[], int]
    """What must be read and written, once. A function, if counting takes a GPU or time."""
    flops: int | Callable[[], int] = 0

    @property
    def floor_us(self) -> float:
        size, flops = (each() if callable(each) else each for each in (self.bytes, self.flops))
        return max(size / _BYTES_PER_US, flops / _FLOPS_PER_US)
