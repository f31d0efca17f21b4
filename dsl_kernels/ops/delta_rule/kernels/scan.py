"""The kernel that carries a state through a sequence's chunks.

Value columns never mix, so each strip of 64 has a warpgroup that keeps its state in registers. A
block has one or two strips of a head, one warp that loads for them, and a warp to store for each:

    loader      chunk n + 2              | chunk n + 3
    warpgroup   the products of chunk n  | the products of chunk n + 1
    storer      the result of n - 1      | the result of n

If a backward will follow, one more warp stores each chunk's q, k and v again, as its own copies.

The backward's two scans need nothing from each other, so they run side by side. The replay lets the
reverse scan start once the kernel before them has ended. The reverse scan waits for the replay only
before it ends, for the sake of the next kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels import chunks, gates, recurrences, tiles
from dsl_kernels.ops.delta_rule.kernels.chunks import Span
from dsl_kernels.ops.delta_rule.kernels.pipeline import Layout, Pipeline
from dsl_kernels.ops.delta_rule.kernels.state import StatePlace
from dsl_kernels.ops.delta_rule.kernels.tiles import TensorSink, Variant
from dsl_kernels.ops.device import bulk
from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.launch import await_previous_kernel, release_next_kernel
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.policy.delta_rule.arguments import (
    CHUNK,
    FACTORS,
    MOST_STRIPS,
    STRIP,
    Call,
    Problem,
    Vectors,
)

# Registers per thread. The warps that copy give most of theirs to those that multiply.
_COPYING_REGISTERS, _MULTIPLYING_REGISTERS = 24, 240
_COPIER = 1 + MOST_STRIPS


class VectorMaps(NamedTuple):
    queries: Any
    keys: Any
    values: Any

    @classmethod
    def of(cls, kind: Any, variant: Variant, problem: Problem, rows: Vectors) -> "VectorMaps":
        q, k = (tiles.key_map(variant, problem, each, kind) for each in (rows.q, rows.k))
        return cls(q, k, tiles.value_map(variant, problem, rows.v, kind))


class Maps(NamedTuple):
    sources: VectorMaps
    copies: Any
    matrices: TensorMap
    results: TensorSink
    snapshots: Any


@dataclass(frozen=True)
class Scan:
    variant: Variant
    kind: Literal["forward", "replay", "reverse"]
    """The name of its recurrence."""

    @property
    def layout(self) -> Layout:
        return Layout(self.variant, self.kind != "replay", self.kind != "forward")

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        problem = call.problem
        self.kernel(call, self._maps(call)).launch(
            grid=problem.sequences * problem.heads * _blocks_per_head(call),
            block=(1 + MOST_STRIPS) * WARPGROUP,
            smem=self.layout.size,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    def _maps(self, call: Call) -> Maps:
        variant, problem, is_forward = self.variant, call.problem, self.kind == "forward"
        shape = Int32(CHUNK), Int32(2 * CHUNK), problem.slots * problem.heads
        strides = Int64(2 * CHUNK), Int64(2 * CHUNK * CHUNK)
        return Maps(
            VectorMaps.of(TensorMap, variant, problem, call.vectors),
            VectorMaps.of(TensorSink, variant, problem, call.copies) if is_forward else None,
            TensorMap.of(variant.strips(), call.prepared.matrices, shape, strides),
            tiles.value_map(variant, problem, call.out, TensorSink),
            None if is_forward else tiles.snapshot_map(TensorSink, variant, call),
        )

    @cute.kernel
    def kernel(self, call: Call, maps: Maps) -> None:
        problem, pipeline, warp = call.problem, self.layout.allocate(), cute.arch.warp_idx()
        part, head, number = split_index(
            cute.arch.block_idx()[0], _blocks_per_head(call), problem.heads
        )
        first = part * call.strips
        strips = cutlass.min(call.strips, tile_count(problem.value_size, STRIP) - first)
        if warp == 0:
            with cute.arch.elect_one():
                pipeline.initialise(strips, call.makes_copies)
        cute.arch.sync_threads()
        await_previous_kernel(self.kind != "reverse")
        release_next_kernel(self.kind == "replay")

        sequence = chunks.sequence_at(problem, number)
        block = _Block(self, call, pipeline, sequence, number, head, first, strips)
        if warp < 4:
            cute.arch.setmaxregister_decrease(_COPYING_REGISTERS)
            if warp == 0:
                block.load(maps)
                await_previous_kernel(self.kind == "reverse")
            elif warp <= strips:
                block.store(maps, warp - 1)
            elif cutlass.const_expr(self.kind == "forward"):  # noqa: SIM102 (one is compile-time)
                if (warp == _COPIER) & (call.makes_copies != 0):
                    block.copy(maps.copies)
        else:
            cute.arch.setmaxregister_increase(_MULTIPLYING_REGISTERS)
            if (warp >> 2) <= strips:
                block.multiply((warp >> 2) - 1)


def _blocks_per_head(call: Call) -> Int32:
    return (tile_count(call.problem.value_size, STRIP) + call.strips - 1) // call.strips


@dataclass(frozen=True)
class _Block:
    scan: Scan
    call: Call
    pipeline: Pipeline
    sequence: Span
    number: Int32
    """The sequence's."""
    head: Int32
    first_strip: Int32
    strips: Int32

    def _chunk(self, count: Uint32) -> Span:
        is_reversed = self.scan.kind == "reverse"
        turn = Int32(count)
        return self.sequence.chunk(self.sequence.chunks - 1 - turn if is_reversed else turn)

    @cute.jit
    def load(self, maps: Maps) -> None:
        key_head = chunks.key_head(self.call.problem, self.head)
        for turn in cutlass.range(self.sequence.chunks, unroll=1):
            self._load_common(maps, Uint32(turn), key_head)
            for strip in cutlass.range(self.strips, unroll=1):
                self._load_values(maps, Uint32(turn), strip)

    def _load_common(self, maps: Maps, count: Uint32, key_head: Int32) -> None:
        pipeline, chunk = self.pipeline, self._chunk(count)
        record = chunk.record(self.call.problem, self.head)
        pipeline.keys.await_empty(count)
        tiles.load_chunk(maps.sources.keys, pipeline.keys, count, chunk, key_head)
        if pipeline.queries:
            tiles.load_chunk(maps.sources.queries, pipeline.queries, count, chunk, key_head)
            maps.matrices.load(pipeline.p, count, (0, 1, record))
        maps.matrices.load(pipeline.t, count, (0, 0, record), extra_bytes=4 * FACTORS)
        factors = gates.factors_of(self.call.prepared.factors, record)
        with cute.arch.elect_one():
            bulk.load(pipeline.factors_at(count), factors, 4 * FACTORS, pipeline.t.full(count))

    def _load_values(self, maps: Maps, count: Uint32, strip: Int32) -> None:
        ring, chunk = self.pipeline.of_strip(strip).values, self._chunk(count)
        column = self.first_strip + strip
        tiles.load_chunk(maps.sources.values, ring, count, chunk, self.head, column)

    @cute.jit
    def store(self, maps: Maps, strip: Int32) -> None:
        for turn in cutlass.range(self.sequence.chunks, unroll=1):
            self._store(maps, self.pipeline.of_strip(strip), Uint32(turn), self.first_strip + strip)
        cute.arch.cp_async_bulk_wait_group(0)

    def _store(self, maps: Maps, own: Pipeline, count: Uint32, strip: Int32) -> None:
        chunk = self._chunk(count)
        if own.snapshots:
            with _storing(own.snapshots, count) as tile:
                record = chunk.record(self.call.problem, self.head)
                maps.snapshots.store(tile, (0, 0, strip, record))
        with _storing(own.results, count) as tile:
            tiles.store_chunk(maps.results, tile, chunk, self.head, strip)

    @cute.jit
    def copy(self, sinks: VectorMaps) -> None:
        """The first block to load a key head copies its keys, and the last its queries."""
        problem = self.call.problem
        within, key_head = split_index(self.head, problem.heads // problem.key_heads)
        has_keys = (within == 0) & (self.first_strip == 0)
        has_end = (self.first_strip + self.strips) * STRIP >= problem.value_size
        has_queries = has_end & (within + 1 == problem.heads // problem.key_heads)
        for turn in cutlass.range(self.sequence.chunks, unroll=1):
            self._copy(sinks, Uint32(turn), key_head, has_queries, has_keys)
        cute.arch.cp_async_bulk_wait_group(0)

    @cute.jit
    def _copy(
        self, sinks: VectorMaps, count: Uint32, key_head: Int32, queries: Boolean, keys: Boolean
    ) -> None:
        chunk = self._chunk(count)
        with _storing(self.pipeline.keys, count) as tile:
            if keys:
                tiles.store_chunk(sinks.keys, tile, chunk, key_head)
            if queries:
                tiles.store_chunk(sinks.queries, self.pipeline.queries.tile(count), chunk, key_head)
            for strip in cutlass.range(self.strips, unroll=1):
                values = self.pipeline.of_strip(strip).values.tile(count)
                tiles.store_chunk(sinks.values, values, chunk, self.head, self.first_strip + strip)

    @cute.jit
    def multiply(self, strip: Int32) -> None:
        problem, thread = self.call.problem, cute.arch.thread_idx()[0] & (WARPGROUP - 1)
        number = self.number * problem.heads + self.head
        place = StatePlace(problem, number, self.first_strip + strip, thread)
        state = fragment.empty(self.scan.variant.width)
        place.load(state, self.call.states.first)
        for turn in cutlass.range(self.sequence.chunks, unroll=1):
            self._advance(state, strip, thread, Uint32(turn))
        place.store(state, self.call.states.last)

    def _advance(self, state: cute.Tensor, strip: Int32, thread: Int32, count: Uint32) -> None:
        turn = recurrences.Turn(self.scan.variant, self.pipeline.of_strip(strip), thread, count)
        self.pipeline.keys.await_full(count)
        getattr(recurrences, self.scan.kind)(turn, state)
        self.pipeline.keys.release(count)


@contextmanager
def _storing(ring: Ring, count: Uint32) -> Iterator[cute.Tensor]:
    """Gives a tile once it is full, and releases it once the stores have read it."""
    ring.await_full(count)
    yield ring.tile(count)
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    ring.release(count)
