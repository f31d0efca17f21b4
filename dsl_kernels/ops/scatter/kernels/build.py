"""Builds the function that the worker compiles, which launches scatter's kernels in order."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, cute

from dsl_kernels.ops.device.bits import tile_count
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import can_start_early, name_kernel, placeholder
from dsl_kernels.ops.device.order import Order
from dsl_kernels.ops.device.sorting.families import sort_of
from dsl_kernels.ops.scatter.kernels.segments import Segmenting
from dsl_kernels.ops.scatter.kernels.sums import Addresses, Summing
from dsl_kernels.policy.scatter.arguments import THREADS, Indices, Problem, ScatterPlan
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided import VECTOR_BYTES
from dsl_kernels.policy.strided_rows import Layout


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    early = can_start_early(spec.arch)
    name_kernel(Segmenting.make_keys, "Scatter_keys")
    name_kernel(Segmenting.list_segments, "Scatter_segments")
    name_kernel(Summing.sum_pieces, "Scatter_pieces", spec.dtype)
    name_kernel(Summing.sum_segments, "Scatter_sums", spec.dtype)
    sort, sort_plan = sort_of(str(dict(spec.rung)["sort"]), Order("int32"), early)
    constants = *map(placeholder, (Indices, Problem, ScatterPlan, Layout)), sort_plan
    arguments = *[Int64(0)] * 5, *constants, cute.runtime.make_fake_stream()
    return Scatter(FLOATS[spec.dtype], sort, early), arguments


@dataclass(frozen=True)
class Scatter:
    dtype: Any
    sort: Any
    early: bool

    @cute.jit
    def __call__(
        self,
        base: Int64,
        index: Int64,
        source: Int64,
        out: Int64,
        scratch: Int64,
        indices: Indices,
        problem: Problem,
        plan: ScatterPlan,
        sort_layout: Layout,
        sort_plan: Any,
        stream: CUstream,
    ) -> None:
        segmenting = Segmenting(self.early)
        segmenting.make_keys(index, scratch, indices, problem, plan).launch(
            grid=tile_count(problem.terms, THREADS),
            block=THREADS,
            stream=stream,
            use_pdl=self.early,
        )
        self.sort(
            scratch + plan.keys_offset,
            scratch + plan.sorted_keys_offset,
            scratch + plan.positions_offset,
            scratch + plan.sorting_offset,
            sort_layout,
            sort_plan,
            stream,
        )
        segmenting.list_segments(scratch, problem, plan).launch(
            grid=tile_count(plan.items, THREADS), block=THREADS, stream=stream, use_pdl=self.early
        )
        at, width = Addresses(base, source, out, scratch), VECTOR_BYTES * 8 // self.dtype.width
        if _has_vectors(at, problem, width):
            Summing(self.dtype, width, self.early).launch(at, problem, plan, stream)
        else:
            Summing(self.dtype, 1, self.early).launch(at, problem, plan, stream)


def _has_vectors(at: Addresses, problem: Problem, width: int) -> Boolean:
    steps = problem.width
    for stride in (*problem.base, *problem.source, *problem.out):
        steps |= Int32(stride)
    addresses = Int32(at.base | at.source | at.out)
    return (steps & (width - 1) == 0) & (addresses & (VECTOR_BYTES - 1) == 0)
