"""The device side of `policy.strided`: maps a step's number to offsets, and loads and stores."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Int64, Uint8, Uint16, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import high_word
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.policy.strided import Divisor, Walk

Words = list[Uint32]
"""Raw bytes, as 32-bit words. An item of under four bytes lies in the low bits of one word."""

_NARROW = {1: Uint8, 2: Uint16}


def divide(number: Uint32, by: Divisor) -> Uint32:
    return (number + high_word(Uint64(number) * Uint64(by.multiplier))) >> by.shift


def locate(
    walk: Walk,
    steps: Sequence[Uint32],
    position: Callable[[Any, Uint32], Uint32] = lambda axis, coordinate: coordinate,
) -> list[list[Uint32]]:
    """For each step, its offset in each tensor. A step past the end repeats the last."""
    steps = [Uint32(cutlass.min(step, walk.steps - 1)) for step in steps]
    offsets = [[Uint32(0) for _ in walk.axes[0].strides] for _ in steps]
    return _follow(walk, 0, steps, offsets, position)


def load_bytes(base: Int64, offset: Uint32, size: int) -> Words:
    """Loads item number `offset` from an array of `size`-byte items, in one access."""
    pointer = _pointer(base, offset, size)
    return [Uint32(as_array(pointer)[0])] if size < 4 else load_vector(pointer, size // 4)


def store_bytes(base: Int64, offset: Uint32, size: int, words: Words) -> None:
    pointer = _pointer(base, offset, size)
    if size < 4:
        as_array(pointer)[0] = pointer.dtype(words[0])
    else:
        store_vector(pointer, words)


def _pointer(base: Int64, offset: Uint32, size: int) -> cute.Pointer:
    return global_pointer(_NARROW.get(size, Uint32), base + Int64(offset) * size)


@cute.jit
def _follow(
    walk: Walk,
    number: cutlass.Constexpr,
    steps: list[Uint32],
    offsets: list[list[Uint32]],
    position: cutlass.Constexpr,
) -> list[list[Uint32]]:
    """Applies the axes from `number` on, in one nested branch each, so unused axes are skipped."""
    steps, offsets = _advance(walk.axes[number], steps, offsets, position)
    if cutlass.const_expr(number + 1 < len(walk.axes)):  # noqa: SIM102 (one is compile-time)
        if number + 1 < walk.rank:
            offsets = _follow(walk, number + 1, steps, offsets, position)
    return offsets


def _advance(
    axis: Any, steps: list[Uint32], offsets: list[list[Uint32]], position: Callable[..., Uint32]
) -> tuple[list[Uint32], list[list[Uint32]]]:
    """Divides one axis out of each step's number, and adds that axis's part to its offsets."""
    outer = [divide(step, axis.size) for step in steps]
    moved = []
    for step, rest, before in zip(steps, outer, offsets, strict=True):
        along = position(axis, step - rest * axis.size.value)
        moved.append([at + along * stride for at, stride in zip(before, axis.strides, strict=True)])
    return outer, moved
