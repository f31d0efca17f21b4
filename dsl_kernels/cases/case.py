"""A benchmark case: one call to check and time."""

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
    """The function to time with routing on. It takes the arguments from `inputs`."""
    stock: Callable[..., Any] | None = None
    """The baseline, which is timed with routing off. By default it is `run`."""
    check: Callable[..., bool]
    """`check(result, *arguments)`, with routing off: whether `run`'s result is right."""

    bytes: int | Callable[[], int]
    """The bytes that the op must read and write, counting each once.

    Give a function if counting them is slow or needs a GPU.
    """
    flops: int | Callable[[], int] = 0

    @property
    def floor_us(self) -> float:
        size, flops = (each() if callable(each) else each for each in (self.bytes, self.flops))
        return max(size / _BYTES_PER_US, flops / _FLOPS_PER_US)
