"""Copies a matrix of 16-bit elements into a dense one of another size, which pads or crops it.

    target[row, column] = source[row, column] if the source has that element, else 0

Each thread stores one aligned vector of the target, which may span two rows. It loads the elements
one by one, because a row of the source can start anywhere. L1 merges those loads.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint16, cute

from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.memory import as_array, global_pointer, store_vector
from dsl_kernels.policy.mm.arguments import VECTOR, Resizing
from dsl_kernels.policy.spec import Spec

THREADS = 256


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    name_kernel(resize, "Resize")
    return launch, (Int64(0), Int64(0), placeholder(Resizing), cute.runtime.make_fake_stream())


@cute.jit
def launch(source: Int64, target: Int64, sizes: Resizing, stream: CUstream) -> None:
    blocks = tile_count(sizes.target_rows * sizes.target_columns, THREADS * VECTOR)
    resize(source, target, sizes).launch(grid=blocks, block=THREADS, stream=stream)


@cute.kernel
def resize(source: Int64, target: Int64, sizes: Resizing) -> None:
    first = (cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]) * VECTOR
    elements = load_elements(global_pointer(Uint16, source), first, sizes)
    own = global_pointer(Uint16, target) + first
    left = sizes.target_rows * sizes.target_columns - first
    if left >= VECTOR:
        store_vector(own, elements)
    else:
        for i in cutlass.range_constexpr(VECTOR - 1):
            if i < left:
                as_array(own)[i] = elements[i]


@cute.jit
def load_elements(source: cute.Pointer, first: Int32, sizes: Resizing) -> list[Uint16]:
    """The target's `VECTOR` elements from the flat index `first` on."""
    column, row = split_index(first, sizes.target_columns)
    shared_columns = cutlass.min(sizes.source_columns, sizes.target_columns)
    elements = [Uint16(0)] * VECTOR
    if (row < sizes.source_rows) & (column + VECTOR <= shared_columns):
        run = as_array(source + (Int64(row) * sizes.source_pitch + Int64(column)))
        elements = [Uint16(run[i]) for i in range(VECTOR)]
    else:
        elements = [element_or_zero(source, row, column + i, sizes) for i in range(VECTOR)]
    return elements


def element_or_zero(source: cute.Pointer, row: Int32, column: Int32, sizes: Resizing) -> Uint16:
    """A column past the end of the target's row continues in the next row."""
    wraps = column >= sizes.target_columns
    row, column = row + Int32(wraps), choose(wraps, column - sizes.target_columns, column)
    exists = (row < sizes.source_rows) & (column < sizes.source_columns)
    offset = choose(exists, Int64(row) * sizes.source_pitch + Int64(column), 0)
    return choose(exists, Uint16(as_array(source + offset)[0]), 0)
