"""Partial results, each over some of a row's keys, and how they are merged.

In memory a part holds its unnormalised output values, then its maximum score and its sum of P.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.attention.kernels.call import Query, Variant, exp2, row_number
from dsl_kernels.ops.attention.kernels.forward.output import write_columns, write_statistics
from dsl_kernels.ops.attention.kernels.forward.softmax import finite_base, normaliser
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import split_index
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.policy.attention.arguments import PART_EXTRA, Call

COLUMNS = 8
"""The number of a part's columns that one thread handles."""

_MERGE_LANES = 8


class Part(NamedTuple):
    maximum: Float32
    total: Float32
    values: list[Float32]


def part_floats(variant: Variant) -> int:
    return variant.width + PART_EXTRA


def parts_of(variant: Variant, call: Call, query: Query) -> cute.Pointer:
    """The first of a row's parts in scratch, one for each split."""
    number = row_number(call.problem, query) * Int64(call.plan.splits)
    start = global_pointer(Float32, call.scratch + call.plan.data_offset)
    return start + number * part_floats(variant)


def read_part(variant: Variant, start: cute.Pointer, column: Int32) -> Part:
    values = [*load_vector(start + column, 4), *load_vector(start + column + 4, 4)]
    maximum, total = load_vector(start + variant.width, 2)
    return Part(maximum, total, values)


@cute.jit
def write_part(
    variant: cutlass.Constexpr[Variant], start: cute.Pointer, column: Int32, part: Part
) -> None:
    store_vector(start + column, part.values[:4])
    store_vector(start + column + 4, part.values[4:])
    if column == 0:
        store_vector(start + variant.width, [part.maximum, part.total])


def merged(first: Part, second: Part, scale_log2: Float32) -> Part:
    maximum = cute.arch.fmax(first.maximum, second.maximum)
    a, b = (exp2((part.maximum - finite_base(maximum)) * scale_log2) for part in (first, second))
    values = [x * a + y * b for x, y in zip(first.values, second.values, strict=True)]
    return Part(maximum, first.total * a + second.total * b, values)


def write_result(scoring: Scoring, query: Query, column: Int32, part: Part) -> None:
    """Normalises and stores a part that covers all of a row's keys."""
    values, factor = cute.make_rmem_tensor(COLUMNS, Float32), normaliser(part.total)
    for i, value in enumerate(part.values):
        values[i] = value * factor
    write_columns(scoring.call, query, column, [fragment.rounded(values, scoring.variant.dtype)])
    write_statistics(scoring, query, part.maximum, part.total, column == 0)


@dataclass(frozen=True)
class Merge:
    """The kernel that merges the parts after a launch that split the keys among blocks.

    Each block takes one row. For every eight columns, eight lanes divide the splits among them.
    """

    variant: Variant

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        rows = call.problem.batch * call.problem.heads * call.problem.q_len
        threads = self.variant.width // COLUMNS * _MERGE_LANES
        self.kernel(call).launch(grid=rows, block=threads, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, call: Call) -> None:
        variant, scoring = self.variant, Scoring(self.variant, call)
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        row, head, batch = split_index(block, call.problem.q_len, call.problem.heads)
        query = Query(batch, head, row)
        lane, run = split_index(thread, _MERGE_LANES)
        parts = parts_of(variant, call, query)
        await_previous_kernel()

        part = Part(Float32(-math.inf), Float32(0), [Float32(0)] * COLUMNS)
        for split in cutlass.range(lane, call.plan.splits, _MERGE_LANES, unroll=4):
            start = parts + split * part_floats(variant)
            part = merged(part, read_part(variant, start, run * COLUMNS), scoring.scale_log2)
        for level in cutlass.range_constexpr(_MERGE_LANES.bit_length() - 1):
            part = merged(part, _from_partner(part, 1 << level), scoring.scale_log2)
        if lane == 0:
            write_result(scoring, query, run * COLUMNS, part)


def _from_partner(part: Part, flip: int) -> Part:
    maximum, total, *values = (
        warp.from_partner(value, flip) for value in (part.maximum, part.total, *part.values)
    )
    return Part(maximum, total, values)
