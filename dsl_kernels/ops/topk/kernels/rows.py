"""Where a row's elements are, and where its results go."""

from dataclasses import dataclass

from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector
from dsl_kernels.ops.device.strided_rows import input_offset, output_offset
from dsl_kernels.ops.topk.kernels.order import WordOrder
from dsl_kernels.policy.strided_rows import Layout


@dataclass(frozen=True)
class Row:
    order: WordOrder
    address: Int64
    length: Int32
    step: Int64 | int
    """The row's stride, in elements."""

    def bits(self, index: Int32) -> Uint32:
        pointer = global_pointer(self.order.storage, self._address_of(index))
        return Uint32(as_array(pointer)[0])

    def words(self, index: Int32, count: int) -> list[Uint32]:
        """Loads `count` adjacent elements at once. They must be aligned to their total size."""
        pointer = global_pointer(Uint32, self._address_of(index))
        return load_vector(pointer, count // self.order.per_word)

    def _address_of(self, index: Int32) -> Int64:
        return self.address + Int64(Uint32(index)) * self.step * (self.order.width // 8)


def locate_row(order: WordOrder, source: Int64, layout: Layout, number: Int32, step: Int64) -> Row:
    address = source + input_offset(layout, number) * (order.width // 8)
    return Row(order, address, layout.n, Int64(step))


@dataclass(frozen=True)
class Results:
    """One row's place in the two contiguous outputs."""

    row: Row
    values: Int64
    indices: Int64
    first: Int64
    step: Int32

    @cute.jit
    def write(self, place: Int32, key: Uint32, index: Int32) -> None:
        order = self.row.order
        bits = order.bits(key)
        if order.is_nan(key):
            bits = self.row.bits(index)  # The key has lost the NaN's sign and payload.
        offset = self.first + Int64(place) * Int64(self.step)
        as_array(global_pointer(order.storage, self.values) + offset)[0] = order.storage(bits)
        as_array(global_pointer(Int64, self.indices) + offset)[0] = Int64(Uint32(index))


def locate_results(
    row: Row, values: Int64, indices: Int64, layout: Layout, number: Int32
) -> Results:
    return Results(row, values, indices, output_offset(layout, number), layout.inner)
