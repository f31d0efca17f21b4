"""An epilogue's unit of work: a *run* of eight neighbouring 16-bit values in a row."""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import global_pointer, load_vector, prefetch, store_vector
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.walk import Words

RUN = 8
SPACING = 32
"""The columns from one of a thread's runs to its next."""


class Row(NamedTuple):
    """A row in global memory. Past its end, stores are dropped and loads give other values."""

    address: Int64
    length: Int32

    @classmethod
    def of(cls, matrix: Int64, number: Int32 | Int64, length: Int32) -> "Row":
        """In a contiguous matrix. If its address is 0, the row has no length."""
        start = matrix + Int64(number) * Int64(length * ITEM_SIZE)
        return cls(start, choose(matrix != 0, length, 0))

    def part(self, first: Int32, length: Int32) -> "Row":
        return Row(self.address + Int64(first * ITEM_SIZE), choose(self.length > 0, length, 0))

    def load(self, column: Int32) -> Words:
        return load_vector(self._at(choose(column < self.length, column, 0)), RUN // 2)

    def prefetch(self, column: Int32) -> None:
        prefetch(self._at(choose(column < self.length, column, 0)))

    @cute.jit
    def store(self, column: Int32, words: Words) -> None:
        if column < self.length:
            store_vector(self._at(column), words)

    def _at(self, column: Int32) -> cute.Pointer:
        return global_pointer(Uint32, self.address + Int64(column * ITEM_SIZE))
