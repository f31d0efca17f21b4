"""Collectives within a team: an aligned group of 2 to 32 lanes. The whole warp must call them."""

from typing import TypeVar

import cutlass
from cutlass import Int32, cute

T = TypeVar("T")

WARP = 32


def from_lane(value: T, lane: Int32 | int, lanes: int = WARP) -> T:
    """The value that the team's lane number `lane` holds."""
    return cute.arch.shuffle_sync(value, lane, mask_and_clamp=(WARP - lanes) << 8 | (WARP - 1))


def from_partner(value: T, flip: Int32 | int) -> T:
    """The value of the lane whose number differs from this one's in the bits of `flip`."""
    return cute.arch.shuffle_sync_bfly(value, flip)


def from_earlier(value: T, distance: Int32) -> T:
    """The value of the lane `distance` before this one, or this lane's own if there is none."""
    return cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)


def running_sum(value: Int32, lanes: int = WARP) -> Int32:
    """The sum over this lane and those before it in the team."""
    for step in range(lanes.bit_length() - 1):
        value = cute.arch.inline_ptx(
            "{ .reg .pred inside; .reg .s32 before;"
            f"shfl.sync.up.b32 before|inside, {{$r0}}, {1 << step}, {(WARP - lanes) << 8}, -1;"
            "mov.s32 {$w0}, {$r0}; @inside add.s32 {$w0}, {$w0}, before; }",
            write_only_types=[Int32],
            read_only_args=[value],
        )
    return value


def sort(value: T, lane: Int32, lanes: int) -> T:
    """Sorts the team's values ascending by lane, with a bitonic network."""
    for level in range(lanes.bit_length() - 1):
        half = 1 << level
        value = _exchange(value, lane, flip=2 * half - 1, upper=half)
        value = _sort_bitonic(value, lane, half)
    return value


def merge_least(first: T, second: T, lane: Int32, lanes: int) -> T:
    """Merges two sequences that are sorted by lane, and returns the lower half, sorted."""
    return _sort_bitonic(cutlass.min(first, from_partner(second, lanes - 1)), lane, lanes)


def _sort_bitonic(value: T, lane: Int32, lanes: int) -> T:
    for level in reversed(range(lanes.bit_length() - 1)):
        value = _exchange(value, lane, flip=1 << level, upper=1 << level)
    return value


def _exchange(value: cutlass.Numeric, lane: Int32, flip: int, upper: int) -> cutlass.Numeric:
    """Of two partners, the one with bit `upper` in its lane number keeps the greater value."""
    other = from_partner(value, flip)
    keeps_greater = (lane & upper) != 0
    if value.width == 64:
        return type(value)(cutlass.select_((other < value) ^ keeps_greater, other, value))
    greater, lesser = cutlass.max(value, other), cutlass.min(value, other)
    return type(value)(cutlass.select_(keeps_greater, greater, lesser))
