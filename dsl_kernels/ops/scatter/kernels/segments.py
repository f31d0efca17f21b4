"""Turns the indices into sort keys, and finds the segments of equal keys after the sort."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from dsl_kernels.ops.device.assertions import fail_assertion
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.policy.scatter.arguments import (
    SEGMENT_WORDS,
    THREADS,
    Indices,
    Problem,
    ScatterPlan,
)


class Segment(NamedTuple):
    """The terms at sorted positions `start` to `stop` all add to slice `slice` of the result."""

    slice: Int32
    start: Int32
    stop: Int32


@dataclass(frozen=True)
class Scratch:
    address: Int64
    plan: ScatterPlan

    @property
    def keys(self) -> cute.Tensor:
        """One key per index: the index itself, or `problem.slices` if it is padding or invalid."""
        return as_array(global_pointer(Int32, self.address + self.plan.keys_offset))

    @property
    def sorted_keys(self) -> cute.Tensor:
        return as_array(global_pointer(Int32, self.address + self.plan.sorted_keys_offset))

    @property
    def positions(self) -> cute.Tensor:
        """For each sorted key, which slice of the source it belongs to."""
        return as_array(global_pointer(Int64, self.address + self.plan.positions_offset))

    def segment(self, item: Int32) -> Segment:
        return Segment(*load_vector(self._segment_at(item), SEGMENT_WORDS)[:3])

    def set_segment(self, item: Int32, segment: Segment) -> None:
        store_vector(self._segment_at(item), [*segment, Int32(0)])

    def _segment_at(self, item: Int32) -> cute.Pointer:
        offset = self.plan.segments_offset + Int64(item) * (4 * SEGMENT_WORDS)
        return global_pointer(Int32, self.address + offset)


@dataclass(frozen=True)
class Segmenting:
    early: bool

    @cute.kernel
    def make_keys(
        self, index: Int64, scratch: Int64, indices: Indices, problem: Problem, plan: ScatterPlan
    ) -> None:
        position = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        follow_previous_kernel(self.early)
        if position < problem.terms:
            value = _read_index(index, indices, position)
            value += choose((value < 0) & (indices.wraps != 0), Int64(problem.slices), 0)
            is_valid = (value >= 0) & (value < Int64(problem.slices))
            is_kept = is_valid & (value != indices.padding)
            Scratch(scratch, plan).keys[position] = choose(is_kept, Int32(value), problem.slices)
            if not is_valid:
                fail_assertion("dsl_kernels scatter", "index >= 0 && index < size")

    @cute.kernel
    def list_segments(self, scratch: Int64, problem: Problem, plan: ScatterPlan) -> None:
        """Stores a `Segment` for each item.

        With `plan.by_position` there is an item per sorted index. Only the first item of each
        segment then stores that segment, and the other items store an empty one.
        """
        item = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        space = Scratch(scratch, plan)
        follow_previous_kernel(self.early)
        if item < plan.items:
            key = item
            if plan.by_position != 0:
                key = Int32(space.sorted_keys[item])
            start, stop = _equal_range(space.sorted_keys, problem.terms, key)
            is_listed = (key < problem.slices) & ((plan.by_position == 0) | (start == item))
            space.set_segment(item, Segment(key, start, choose(is_listed, stop, start)))


@cute.jit
def _read_index(index: Int64, indices: Indices, position: Int32) -> Int64:
    offset, value = Int64(position) * indices.step, Int64(0)
    if indices.is_wide != 0:
        value = Int64(as_array(global_pointer(Int64, index))[offset])
    else:
        value = Int64(as_array(global_pointer(Int32, index))[offset])
    return value


@cute.jit
def _equal_range(keys: cute.Tensor, count: Int32, key: Int32) -> tuple[Int32, Int32]:
    """Returns the range that holds `key`. The two binary searches interleave, so loads overlap."""
    start, stop, step = Int32(0), Int32(0), 1 << (31 - Int32(cute.arch.clz(count)))
    while step > 0:
        at_start, at_stop = (keys[cutlass.min(end + step, count) - 1] for end in (start, stop))
        start += choose((start + step <= count) & (at_start < key), step, 0)
        stop += choose((stop + step <= count) & (at_stop <= key), step, 0)
        step >>= 1
    return start, stop
