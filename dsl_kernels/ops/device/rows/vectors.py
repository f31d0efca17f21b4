"""A row in global memory, read and written a vector at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.elements import to_float32
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.policy.rows.arguments import RowPlan, Rows
from dsl_kernels.policy.strided import VECTOR_BYTES

Dtype: TypeAlias = type[cutlass.Numeric]
Values: TypeAlias = list[Float32]


def width_of(dtype: Dtype) -> int:
    """The number of columns in a vector. A kernel uses its first input's width for every tensor."""
    return VECTOR_BYTES * 8 // dtype.width


def array_at(address: Int64, dtype: Dtype = Float32) -> cute.Tensor:
    return as_array(global_pointer(dtype, address))


def read(address: Int64, index: Int32 | Int64, dtype: Dtype = Float32) -> Float32:
    return Float32(array_at(address, dtype)[Int64(index)])


def write(address: Int64, index: Int32 | Int64, value: Float32, dtype: Dtype = Float32) -> None:
    array_at(address, dtype)[Int64(index)] = dtype(value)


def to_values(words: list[Uint32], dtype: Dtype) -> Values:
    # A shift or a mask is one instruction. Converting the upper half would take two.
    if dtype is BFloat16:
        halves = [(word << Uint32(16), word & Uint32(0xFFFF0000)) for word in words]
        return [half.bitcast(Float32) for pair in halves for half in pair]
    return to_float32(words, dtype)


def to_words(values: Sequence[Float32], dtype: Dtype) -> list[Uint32]:
    """Rounds to nearest."""
    if dtype is Float32:
        return [value.bitcast(Uint32) for value in values]
    convert = f"cvt.rn.{'bf16' if dtype is BFloat16 else 'f16'}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return [
        cute.arch.inline_ptx(convert, write_only_types=[Uint32], read_only_args=list(pair))
        for pair in zip(values[::2], values[1::2], strict=True)
    ]


@cute.jit
def offset_of(rows: Rows, number: Int32) -> Int64:
    offset = Int64(number) * rows.stride0
    if number >= rows.size0:
        first, second, third = split_index(number, rows.size0, rows.size1)
        offset = Int64(first) * rows.stride0 + Int64(second) * rows.stride1
        offset += Int64(third) * rows.stride2
    return offset


@dataclass(frozen=True)
class Row:
    """One row of a tensor, accessed in vectors of `width` columns.

    A vector that is unaligned, or that extends past an end of the row, is moved element by element.
    """

    dtype: Dtype
    width: int
    address: Int64
    length: Int32
    lead: Int32
    """The first vector starts this many columns before the start of the row."""

    @classmethod
    def at(cls, dtype: Dtype, width: int, base: Int64, offset: Int64 | int, length: Int32) -> "Row":
        return cls(dtype, width, base + offset * (dtype.width // 8), length, Int32(0))

    def aligned(self, plan: RowPlan) -> "Row":
        """The same row, with `lead` chosen so that its vectors start at aligned addresses."""
        lead = Int32(self.address >> (self.item_size // 2)) & (plan.alignment - 1)
        return Row(self.dtype, self.width, self.address, self.length, lead)

    def beside(self, dtype: Dtype, base: Int64, offset: Int64 | int = 0) -> "Row":
        """A row of another tensor, with the same columns in each vector."""
        address = base + offset * (dtype.width // 8)
        return Row(dtype, self.width, address, self.length, self.lead)

    @property
    def item_size(self) -> int:
        return self.dtype.width // 8

    @property
    def access_bytes(self) -> int:
        return min(self.width * self.item_size, VECTOR_BYTES)

    @property
    def accesses(self) -> int:
        """The memory accesses per vector: two for float32 in a vector of 8 columns, else one."""
        return self.width * self.item_size // self.access_bytes

    def address_of(self, column: Int32) -> Int64:
        return self.address + Int64(column) * self.item_size

    def has(self, column: Int32) -> Boolean:
        return Uint32(column) < Uint32(self.length)

    def is_whole(self, column: Int32) -> Boolean:
        """Whether the vector that starts at `column` is aligned and lies wholly within the row."""
        misalignment = (Int32(self.address) - self.lead * self.item_size) & (self.access_bytes - 1)
        starts = cutlass.max(self.length - (self.width - 1), 0)
        return Uint32(column) < Uint32(choose(misalignment == 0, starts, 0))

    @cute.jit
    def load(self, column: Int32) -> Values:
        """Columns outside the row read as 0."""
        words = [Uint32(0)] * (self.width * self.item_size // 4)
        if self.is_whole(column):
            words = self._load_whole(column)
        else:
            words = self.load_elements(column, 0.0)
        return to_values(words, self.dtype)

    @cute.jit
    def store(self, column: Int32, values: Values) -> None:
        words = to_words(values, self.dtype)
        if self.is_whole(column):
            self._store_whole(column, words)
        else:
            self._store_elements(column, words)

    def load_elements(self, column: Int32, fill: float) -> list[Uint32]:
        filler = to_words([Float32(fill)] * 2, self.dtype)[0] >> Uint32(32 - self.dtype.width)
        bits = [
            cute.arch.inline_ptx(
                "{ .reg .pred inside; setp.lt.u32 inside, {$r1}, {$r2}; mov.b32 {$w0}, {$r3};"
                f"@inside ld.global.u{self.dtype.width} {{$w0}}, {self._element(j)}; }}",
                write_only_types=[Uint32],
                read_only_args=[self.address_of(column), column + j, self.length, filler],
            )
            for j in range(self.width)
        ]
        if self.item_size == 4:
            return bits
        return [low | high << Uint32(16) for low, high in zip(bits[::2], bits[1::2], strict=True)]

    def split(self, words: list[Uint32]) -> list[list[Uint32]]:
        """Splits a vector's words into one list per memory access."""
        step = self.access_bytes // 4
        return [words[start : start + step] for start in range(0, len(words), step)]

    def _element(self, number: int) -> str:
        """The PTX address of element `number`, given that operand 0 is the vector's address."""
        return f"[{{$r0}}+{number * self.item_size}]"

    def _pointers(self, column: Int32) -> list[cute.Pointer]:
        start = self.address_of(column)
        return [global_pointer(Uint32, start + i * VECTOR_BYTES) for i in range(self.accesses)]

    def _load_whole(self, column: Int32) -> list[Uint32]:
        count = self.access_bytes // 4
        return [word for each in self._pointers(column) for word in load_vector(each, count)]

    def _store_whole(self, column: Int32, words: list[Uint32]) -> None:
        for pointer, part in zip(self._pointers(column), self.split(words), strict=True):
            store_vector(pointer, part)

    def _store_elements(self, column: Int32, words: list[Uint32]) -> None:
        for j in range(self.width):
            word, byte = divmod(j * self.item_size, 4)
            bits = words[word] >> Uint32(8 * byte)
            cute.arch.inline_ptx(
                "{ .reg .pred inside; setp.lt.u32 inside, {$r1}, {$r2};"
                f"@inside st.global.u{self.dtype.width} {self._element(j)}, {{$r3}}; }}",
                read_only_args=[self.address_of(column), column + j, self.length, bits],
            )
