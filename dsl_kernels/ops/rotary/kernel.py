"""Rotates q and k in one launch. For each pair (a, b) of a head's elements:

    forward     a' = a cos_a - b sin_a      b' = b cos_b + a sin_b
    backward    a' = a cos_a + b sin_b      b' = b cos_b - a sin_a

If interleaved, a pair is two adjacent elements. Otherwise it has one element in each half of the
rotated part. In both cases a thread takes one vector from each half, and does so for a few heads,
which reuse the same cos and sin values. Threads past the rotated part copy the rest of the head in
the same manner.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import (
    await_previous_kernel,
    can_start_early,
    name_kernel,
    placeholder,
)
from dsl_kernels.ops.device.rows.vectors import to_values, to_words
from dsl_kernels.ops.device.walk import load_bytes, store_bytes
from dsl_kernels.policy.rotary.arguments import HEADS_PER_THREAD, HeadStrides, Problem
from dsl_kernels.policy.spec import Spec

THREADS = 128

Dtype = type[cutlass.Numeric]
Values = list[Float32]


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung: dict[str, Any] = dict(spec.rung)
    kernel = Rotary(
        source=FLOATS[spec.dtype],
        table=FLOATS[rung["table"]],
        result=FLOATS[rung["out"]],
        vector=rung["vector"],
        interleaved=rung["interleaved"],
        per_pair=rung["per_pair"],
        is_backward=spec.op.endswith("backward"),
        early=can_start_early(spec.arch),
    )
    name_kernel(Rotary.kernel, "RotaryBackward" if kernel.is_backward else "Rotary", spec.dtype)
    return kernel, (*[Int64(0)] * 6, placeholder(Problem), cute.runtime.make_fake_stream())


class Heads(NamedTuple):
    """A token's heads in one tensor: the first head's address, and the bytes between heads."""

    start: Int64
    step: Int64

    @classmethod
    def of(
        cls, base: Int64, strides: HeadStrides, batch: Int32, position: Int32, dtype: Dtype
    ) -> "Heads":
        size = dtype.width // 8
        offset = Int64(batch) * strides.batch + Int64(position) * strides.position
        return cls(base + offset * size, strides.head * size)

    def at(self, head: Int32) -> Int64:
        return self.start + Int64(head) * self.step


@dataclass(frozen=True)
class Rotary:
    source: Dtype
    table: Dtype
    result: Dtype
    vector: int
    interleaved: bool
    per_pair: bool
    is_backward: bool
    early: bool

    @cute.jit
    def __call__(
        self,
        q: Int64,
        k: Int64,
        cos: Int64,
        sin: Int64,
        q_out: Int64,
        k_out: Int64,
        problem: Problem,
        stream: CUstream,
    ) -> None:
        self.kernel((q, k), (cos, sin), (q_out, k_out), problem).launch(
            grid=(problem.threads - 1) // THREADS + 1,
            block=THREADS,
            stream=stream,
            use_pdl=self.early,
        )

    @cute.kernel
    def kernel(self, sources: Any, tables: Any, results: Any, problem: Problem) -> None:
        thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        await_previous_kernel(self.early)
        if thread < problem.threads:
            self.serve(thread, sources, tables, results, problem)

    def serve(
        self, thread: Int32, sources: Any, tables: Any, results: Any, problem: Problem
    ) -> None:
        q, k = problem.q, problem.k
        q_groups, k_groups = (cute.ceil_div(each.heads, HEADS_PER_THREAD) for each in (q, k))
        lanes = problem.width // (2 * self.vector)
        lane, group, position, batch = split_index(
            thread, lanes, q_groups + k_groups, problem.positions
        )
        is_q = group < q_groups

        def own(bases: Any, strides: tuple[HeadStrides, HeadStrides], dtype: Dtype) -> Heads:
            chosen = HeadStrides(*(choose(is_q, *pair) for pair in zip(*strides, strict=True)))
            return Heads.of(choose(is_q, *bases), chosen, batch, position, dtype)

        source = own(sources, (q.source, k.source), self.source)
        result = own(results, (q.result, k.result), self.result)
        first_head = choose(is_q, group, group - q_groups) * HEADS_PER_THREAD
        last_head = choose(is_q, q.heads, k.heads) - 1
        heads = [first_head + i for i in range(HEADS_PER_THREAD)]

        # Columns are in units of vectors.
        half = problem.rotated // (2 * self.vector)
        rotates = lane < half
        columns = choose(rotates, lane, lane + half), lane + choose(rotates, half, lanes)

        # Every load is issued before the first is waited for.
        loaded = [
            self.load(source.at(cutlass.min(head, last_head)), columns, self.source, self.vector)
            for head in heads
        ]
        table_columns = [choose(rotates, column, 0) for column in columns]
        cos, sin = (
            self.load_table(Heads.of(base, each, batch, position, self.table).start, table_columns)
            for base, each in zip(tables, (problem.cos, problem.sin), strict=True)
        )
        for head, values in zip(heads, loaded, strict=True):
            pairs = zip(self.rotate(values, cos, sin), values, strict=True)
            rotated = [choose(rotates, new, old) for new, old in pairs]
            self.store_if(head <= last_head, result.at(head), columns, rotated)

    def rotate(self, x: Values, cos: Values, sin: Values) -> Values:
        out = list(x)
        for i in range(self.vector):
            a, b = (2 * i, 2 * i + 1) if self.interleaved else (i, i + self.vector)
            sin_a, sin_b = (-sin[b], -sin[a]) if self.is_backward else (sin[a], sin[b])
            out[a] = x[a] * cos[a] - x[b] * sin_a
            out[b] = x[b] * cos[b] + x[a] * sin_b
        return out

    def load_table(self, row: Int64, columns: list[Int32]) -> Values:
        """Loads a cos or sin value for each element of the thread's two vectors."""
        if not self.per_pair:
            return self.load(row, columns, self.table, self.vector)
        if not self.interleaved:
            return self.load(row, columns[:1], self.table, self.vector) * 2
        values = self.load(row, columns, self.table, self.vector // 2)
        return [value for value in values for _ in range(2)]

    def load(self, row: Int64, columns: Any, dtype: Dtype, count: int) -> Values:
        vectors = [load_bytes(row, column, count * dtype.width // 8) for column in columns]
        return [value for words in vectors for value in to_values(words, dtype)[:count]]

    @cute.jit
    def store_if(self, condition: Boolean, row: Int64, columns: Any, values: Values) -> None:
        size = self.vector * self.result.width // 8
        first = to_words(values[: self.vector], self.result)
        second = to_words(values[self.vector :], self.result)
        if condition:
            store_bytes(row, columns[0], size, first)
            store_bytes(row, columns[1], size, second)
