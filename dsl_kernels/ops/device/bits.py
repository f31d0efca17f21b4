"""Integer and bit operations for which the DSL has no typed function."""

from typing import TypeVar

import cutlass
from cutlass import Boolean, Int32, Uint32, Uint64, cute

T = TypeVar("T", bound=cutlass.Numeric)


def choose(condition: Boolean, if_true: T, if_false: T | float) -> T:
    """A branch-free conditional with the type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(condition, if_true, kind(if_false)))


def bit_length(value: Uint32 | Uint64) -> Int32:
    return value.width - Int32(cute.arch.clz(value))


def highest_bit(mask: Uint32) -> Int32:
    return cute.arch.inline_ptx(
        "bfind.u32 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[mask]
    )


def lowest_bit(mask: Uint32) -> Int32:
    return Int32(cute.arch.clz(cute.arch.brev(mask)))


def split_index(index: Int32, *sizes: Int32 | int) -> list[Int32]:
    """Splits a flat index into one coordinate per size, fastest first, then the final quotient."""
    digits, rest = [], Uint32(index)
    for size in sizes:
        quotient = rest // Uint32(size)
        digits.append(Int32(rest - quotient * Uint32(size)))
        rest = quotient
    return [*digits, Int32(rest)]


def join(high: Uint32, low: Uint32) -> Uint64:
    return Uint64(high) << Uint64(32) | Uint64(low)


def high_word(value: Uint64) -> Uint32:
    return Uint32(value >> Uint64(32))


def permute_bytes(low: Uint32, high: Uint32, selector: int) -> Uint32:
    """PTX `prmt`: each hex digit of `selector` picks one of the eight input bytes.

    Adding 8 to a digit fills the result byte with the sign bit of the picked byte.
    """
    return Uint32(cute.arch.prmt(low, high, selector))


def tile_count(size: Int32, tile: int) -> Int32:
    """How many tiles cover a positive size."""
    return Int32(Uint32(size - 1) // tile) + 1


def opaque(value: T) -> T:
    """Hides a value's origin from the compiler, where optimising on it would give worse code."""
    return cute.arch.inline_ptx(
        f"mov.b{value.width} {{$w0}}, {{$r0}};",
        write_only_types=[type(value)],
        read_only_args=[value],
    )
