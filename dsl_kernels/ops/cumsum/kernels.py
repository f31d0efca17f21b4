"""Cumulative sums along any dimension.

A team of threads walks along a row a tile at a time, and carries the sum so far. A row that is
split among blocks is read twice: one launch sums each chunk, and the next starts each chunk from
the sums of those before it. No block waits for another, and the order of the additions follows
from the plan alone, so every run gives the same bits.
"""

import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import (
    can_start_early,
    follow_previous_kernel,
    name_kernel,
    placeholder,
)
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.strided_rows import StridedRow
from dsl_kernels.policy.cumsum.arguments import RUNS, THREADS, ScanPlan
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided import VECTOR_BYTES
from dsl_kernels.policy.strided_rows import Layout

Sum: TypeAlias = Float32 | Int32 | Int64

_DTYPES = {**FLOATS, "bool": Uint8, "int32": Int32, "int64": Int64}


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    out = str(dict(spec.rung)["out"])
    name_kernel(Cumsum.sum_chunks, "Cumsum_chunks", spec.dtype, out)
    name_kernel(Cumsum.scan, "Cumsum_scan", spec.dtype, out)
    arguments = *[Int64(0)] * 3, placeholder(Layout), placeholder(ScanPlan)
    function = Cumsum(spec.dtype, out, can_start_early(spec.arch))
    return function, (*arguments, cute.runtime.make_fake_stream())


@dataclass(frozen=True)
class Team:
    """The threads that scan one row: one from each slice, all in the same column and group.

    `policy.cumsum.arguments.ScanPlan` defines columns, slices and groups.
    """

    thread: Int32
    column_bits: Int32
    slice_bits: Int32
    posts: cute.Pointer

    @classmethod
    def of(cls, plan: ScanPlan, dtype: type[Sum]) -> "Team":
        posts = cute.arch.alloc_smem(dtype, RUNS * THREADS)
        return cls(cute.arch.thread_idx()[0], plan.column_bits, plan.slice_bits, posts)

    @property
    def slices(self) -> Int32:
        return 1 << self.slice_bits

    @property
    def slice(self) -> Int32:
        return self.thread >> self.column_bits & (self.slices - 1)

    def row_number(self, row_block: Int32) -> Int32:
        group = self.thread >> (self.column_bits + self.slice_bits)
        column = self.thread & ((1 << self.column_bits) - 1)
        return row_block * (THREADS >> self.slice_bits) + (group << self.column_bits) + column

    @cute.jit
    def scan(self, values: list[Sum]) -> tuple[list[Sum], list[Sum]]:
        """Returns each value's sum over the earlier slices, and its sum over all slices.

        Every thread of the block must call this.
        """
        columns, zero = 1 << self.column_bits, type(values[0])(0)
        group_size = columns << self.slice_bits
        # A *part* is the threads of a group that lie in one warp.
        part_size = cutlass.min(group_size, warp.WARP)
        in_part, distance = self.thread & (part_size - 1), columns
        while distance < part_size:
            earlier = [warp.from_earlier(value, distance) for value in values]
            values = _add(values, _zero_unless(in_part >= distance, earlier))
            distance *= 2
        in_own_part = [warp.from_earlier(value, columns) for value in values]

        posts, count = as_array(self.posts), len(values)
        for i in cutlass.range_constexpr(count):
            posts[i * THREADS + self.thread] = values[i]
        cute.arch.sync_threads()
        before, totals = [zero] * count, [zero] * count
        group = self.thread & -group_size
        last_slice = part_size - columns + (self.thread & (columns - 1))
        for part in cutlass.range(group, group + group_size, part_size, unroll=1):
            posted = [type(zero)(posts[i * THREADS + part + last_slice]) for i in range(count)]
            totals = _add(totals, posted)
            before = _add(before, _zero_unless(part + part_size <= self.thread, posted))
        cute.arch.sync_threads()
        return _add(before, _zero_unless(in_part >= columns, in_own_part)), totals


def _add(first: list[Sum], second: list[Sum]) -> list[Sum]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _zero_unless(condition: cutlass.Boolean, values: list[Sum]) -> list[Sum]:
    return [choose(condition, value, 0) for value in values]


@dataclass(frozen=True)
class Cumsum:
    dtype: str
    out_dtype: str
    early: bool

    @property
    def sum_type(self) -> type[Sum]:
        return Float32 if self.out_dtype in FLOATS else _DTYPES[self.out_dtype]

    @property
    def width(self) -> int:
        """The number of elements in a run, which is what one vector access moves."""
        return VECTOR_BYTES * 8 // max(_DTYPES[self.dtype].width, _DTYPES[self.out_dtype].width)

    @cute.jit
    def __call__(
        self,
        source: Int64,
        out: Int64,
        sums: Int64,
        layout: Layout,
        plan: ScanPlan,
        stream: CUstream,
    ) -> None:
        if plan.chunks > 1:
            # Nothing needs the sum of a row's last chunk, which is the only one that may be short.
            self.sum_chunks(source, sums, layout, plan).launch(
                grid=plan.row_blocks * (plan.chunks - 1),
                block=THREADS,
                stream=stream,
                use_pdl=self.early,
            )
        self.scan(source, out, sums, layout, plan).launch(
            grid=plan.row_blocks * plan.chunks, block=THREADS, stream=stream, use_pdl=self.early
        )

    @cute.kernel
    def sum_chunks(self, source: Int64, sums: Int64, layout: Layout, plan: ScanPlan) -> None:
        team = Team.of(plan, self.sum_type)
        row_block, chunk = split_index(cute.arch.block_idx()[0], plan.row_blocks)
        wanted = team.row_number(row_block)
        row = self.input_row(source, layout, wanted)
        follow_previous_kernel(self.early)

        own, start = self.sum_type(0), chunk * plan.chunk_size
        for tile in cutlass.range(start, start + plan.chunk_size, self.tile_size(team), unroll=1):
            own += sum(run[-1] for run in self.running_sums(row, self.run_starts(team, tile)))
        total = team.scan([own])[1][0]
        by_row = as_array(global_pointer(self.sum_type, sums) + chunk * layout.rows)
        if (team.slice == 0) & (wanted < layout.rows):
            by_row[wanted] = total

    @cute.kernel
    def scan(self, source: Int64, out: Int64, sums: Int64, layout: Layout, plan: ScanPlan) -> None:
        team = Team.of(plan, self.sum_type)
        row_block, chunk = split_index(cute.arch.block_idx()[0], plan.row_blocks)
        wanted = team.row_number(row_block)
        row = self.input_row(source, layout, wanted)
        out_row = StridedRow.of_output(_DTYPES[self.out_dtype], out, layout, wanted)
        follow_previous_kernel(self.early)

        carry = self.sum_type(0)
        if chunk > 0:
            carry = self.sum_before(chunk, sums, layout, wanted, team)
        start = chunk * plan.chunk_size
        stop = cutlass.min(start + plan.chunk_size, layout.n)
        for tile in cutlass.range(start, stop, self.tile_size(team), unroll=1):
            starts = self.run_starts(team, tile)
            runs = self.running_sums(row, starts)
            before, totals = team.scan([run[-1] for run in runs])
            runs, carry = _continued(runs, before, totals, carry)
            if wanted < layout.rows:
                out_row.store_runs(starts, runs)

    def input_row(self, source: Int64, layout: Layout, wanted: Int32) -> StridedRow:
        """A team past the last row repeats that row, because it must take part in the barriers."""
        number = cutlass.min(wanted, layout.rows - 1)
        return StridedRow.of_input(_DTYPES[self.dtype], source, layout, number)

    def tile_size(self, team: Team) -> Int32:
        return team.slices * (RUNS * self.width)

    def run_starts(self, team: Team, tile: Int32) -> list[Int32]:
        return [tile + (i * team.slices + team.slice) * self.width for i in range(RUNS)]

    def running_sums(self, row: StridedRow, starts: list[Int32]) -> list[list[Sum]]:
        """Loads the runs, and returns the inclusive prefix sums within each.

        Values loaded past the row's end affect only sums that are never stored.
        """
        runs = row.load_runs(starts, self.width)
        if self.dtype == "bool":
            runs = [[Int32(each != 0) for each in run] for run in runs]
        return [list(itertools.accumulate(map(self.sum_type, run))) for run in runs]

    @cute.jit
    def sum_before(
        self, chunk: Int32, sums: Int64, layout: Layout, wanted: Int32, team: Team
    ) -> Sum:
        of_row = as_array(
            global_pointer(self.sum_type, sums) + cutlass.min(wanted, layout.rows - 1)
        )
        own = self.sum_type(0)
        for earlier in cutlass.range(team.slice, chunk, team.slices):
            own += of_row[earlier * layout.rows]
        return team.scan([own])[1][0]


def _continued(
    runs: list[list[Sum]], before: list[Sum], totals: list[Sum], carry: Sum
) -> tuple[list[list[Sum]], Sum]:
    """Returns the runs' prefix sums from the start of the row, and the carry for the next tile."""
    *carries, after = itertools.accumulate(totals, initial=carry)
    return [
        [offset + each for each in run]
        for run, offset in zip(runs, _add(carries, before), strict=True)
    ], after
