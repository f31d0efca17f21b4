"""Floating-point elements, and how their bits lie in the 32-bit words that kernels move."""

from collections.abc import Sequence
from typing import TypeAlias

from cutlass import BFloat16, Float16, Float32, Float64, Numeric, Uint16, Uint32, Uint64

from dsl_kernels.ops.device.bits import high_word, join

FLOATS = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32, "float64": Float64}

Bits: TypeAlias = Uint16 | Uint32 | Uint64


def unpack(words: list[Uint32], width: int) -> list[Bits]:
    """The bits of each element, in the order of their addresses."""
    if width == 16:
        return [Uint16(word >> Uint32(shift)) for word in words for shift in (0, 16)]
    if width == 64:
        return list(map(join, words[1::2], words[::2]))
    return words


def to_float32(words: list[Uint32], dtype: type[Numeric]) -> list[Float32]:
    return [Float32(bits.bitcast(dtype)) for bits in unpack(words, dtype.width)]


def pack(elements: Sequence[Bits], width: int) -> list[Uint32]:
    if width == 16:
        pairs = zip(elements[::2], elements[1::2], strict=True)
        return [Uint32(low) | Uint32(high) << Uint32(16) for low, high in pairs]
    if width == 64:
        return [word for bits in elements for word in (Uint32(bits), high_word(bits))]
    return list(elements)
