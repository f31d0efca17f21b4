"""Sizes, and their rounding."""

from typing import Annotated

Wide = Annotated[int, "64 bits"]
"""Marks a 64-bit field in a tuple of kernel arguments. A plain `int` field has 32 bits."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def next_power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
