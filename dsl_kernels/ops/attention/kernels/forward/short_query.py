"""Attention for short queries, which is bound by reading keys and values.

The query heads that share a key head are packed into one tile of rows. Key tiles are dealt out
round-robin to the warps of several blocks, so any stretch of visible keys spreads evenly. Each warp
reads its part of the mask first, and then loads only the tiles that have a visible key.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Uint16, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import (
    ITEM_SIZE,
    Query,
    Variant,
    keys_in_reach,
    offset_of,
)
from dsl_kernels.ops.attention.kernels.forward import parts
from dsl_kernels.ops.attention.kernels.forward.key_tiles import STAGES, KeyTiles, warp_bytes
from dsl_kernels.ops.attention.kernels.forward.softmax import Softmax
from dsl_kernels.ops.attention.kernels.prepare import Prepare
from dsl_kernels.ops.attention.kernels.scores import Scoring, first_bits, hide
from dsl_kernels.ops.device.bits import choose, lowest_bit, split_index
from dsl_kernels.ops.device.launch import await_previous_kernel, release_next_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import (
    SHORT_KEYS,
    SHORT_MOST_TILES,
    SHORT_ROWS,
    SHORT_WARPS,
    Call,
)


@dataclass(frozen=True)
class ShortQuery:
    variant: Variant

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        if cutlass.const_expr(self.variant.rung.mask == "blocks"):
            Prepare(self.variant).launch(call, stream)
        self.kernel(call).launch(
            grid=call.plan.blocks,
            block=call.plan.warps * WARP,
            smem=call.plan.warps * warp_bytes(self.variant),
            stream=stream,
            use_pdl=self.variant.uses_pdl,
        )
        if call.plan.splits > 1:
            parts.Merge(self.variant).launch(call, stream)

    @cute.kernel
    def kernel(self, call: Call) -> None:
        block = Block.of(Scoring(self.variant, call))
        await_previous_kernel()
        if call.plan.splits > 1:
            release_next_kernel()
        queries = block.load_queries()
        acc_o, softmax = fragment.empty(self.variant.width), Softmax.start(block.scoring.scale_log2)
        acc_o.fill(0.0)
        block.attend(queries, block.scan_mask(), acc_o, softmax)
        cute.arch.sync_threads()
        block.post_part(acc_o, softmax)
        cute.arch.sync_threads()
        block.merge_warps()


@dataclass(frozen=True)
class Block:
    """A block's share: up to 16 packed rows, and one split of their keys."""

    scoring: Scoring
    batch: Int32
    key_head: Int32
    first_row: Int32
    rows: Int32
    split: Int32
    warp: Int32
    lane: Int32
    shared: cute.Pointer
    """Shared memory that holds the warps' key tiles, and afterwards their partial results."""
    visible: cute.Tensor
    """This warp's bits of the mask, for each of its tiles and rows."""

    @classmethod
    def of(cls, scoring: Scoring) -> "Block":
        problem, splits = scoring.call.problem, scoring.call.plan.splits
        rows = problem.group * problem.q_len
        key_heads = split_index(problem.heads, problem.group)[1]
        row_tiles = Int32(Uint32(rows - 1) // SHORT_ROWS) + 1
        block = cute.arch.block_idx()[0]
        row_tile, key_head, split, batch = split_index(block, row_tiles, key_heads, splits)
        first_row = row_tile * SHORT_ROWS
        warp, words = cute.arch.warp_idx(), SHORT_MOST_TILES * SHORT_ROWS
        return cls(
            scoring,
            batch,
            key_head,
            first_row,
            cutlass.min(rows - first_row, SHORT_ROWS),
            split,
            warp,
            cute.arch.thread_idx()[0] & (WARP - 1),
            cute.arch.get_dyn_smem(Float32, alignment=16),
            as_array(cute.arch.alloc_smem(Uint16, SHORT_WARPS * words) + warp * words),
        )

    @property
    def own_rows(self) -> list[Int32]:
        """The rows of this thread's fragments. Padding repeats the last real one."""
        return [cutlass.min((self.lane >> 2) + down, self.rows - 1) for down in (0, 8)]

    @property
    def mask_rows(self) -> Int32:
        """The number of mask rows to read. In decoding, a group's heads can share a single row."""
        is_shared = self.scoring.mask.is_one_row() & (self.scoring.call.problem.causal == 0)
        return choose(is_shared, Int32(1), self.rows)

    def query_of(self, row: Int32) -> Query:
        group = self.scoring.call.problem.group
        member, position = split_index(self.first_row + row, group)
        return Query(self.batch, self.key_head * group + member, position)

    def key_of(self, tile: Int32) -> Int32:
        """The first key of one of this warp's tiles."""
        number = tile * self.scoring.call.plan.splits + self.split
        return (number * self.scoring.call.plan.warps + self.warp) * SHORT_KEYS

    def load_queries(self) -> list[Uint32]:
        """Loads the queries in the register layout of `mma.sync`'s A operand."""
        call, words = self.scoring.call, []
        starts = [offset_of(call.problem.query, *self.query_of(row)) for row in self.own_rows]
        rows = [
            as_array(global_pointer(Uint32, call.query + start * ITEM_SIZE)) for start in starts
        ]
        for column in range(0, self.scoring.variant.width, 8):
            inside = column < call.problem.head_dim
            word = choose(inside, Int32(column // 2), 0) + (self.lane & 3)
            words += [choose(inside, Uint32(row[word]), 0) for row in rows]
        return words

    @cute.jit
    def scan_mask(self) -> Uint32:
        """Fills `visible`. Returns a bit for each of this warp's tiles that has a visible key."""
        call, visible = self.scoring.call, self.visible
        # Lanes take tiles before rows, so rows that share their mask find it in the cache.
        tile = self.lane & ((1 << call.plan.tile_bits) - 1)
        key, row, live = self.key_of(tile), self.lane >> call.plan.tile_bits, Uint32(0)
        while (row < self.mask_rows) & (key < call.problem.kv_len):
            query = self.query_of(row)
            reach = keys_in_reach(call.problem, query.row)
            bits = self.scoring.mask.run_bits(query, key) & first_bits(reach - key)
            visible[tile * SHORT_ROWS + row] = Uint16(bits)
            live |= Uint32(bits != 0) << Uint32(tile)
            row += WARP >> call.plan.tile_bits
        cute.arch.sync_warp()
        return cute.arch.warp_redux_sync(live, "or")

    @cute.jit
    def attend(
        self, queries: list[Uint32], live: Uint32, acc_o: cute.Tensor, softmax: Softmax
    ) -> None:
        """Attends to the tiles in `live`. The copies run two tiles ahead of the products."""
        variant = self.scoring.variant
        shared = Int32(self.shared.toint()) + self.warp * warp_bytes(variant)
        tiles = KeyTiles(variant, self.scoring.call, self.batch, self.key_head, shared, self.lane)
        to_copy, to_use, count = live, live, Uint32(0)
        while to_use != 0:
            if to_copy != 0:
                tiles.start_copy(self.key_of(lowest_bit(to_copy)), Int32(count % STAGES))
                to_copy &= to_copy - Uint32(1)
            cute.arch.cp_async_commit_group()
            count += Uint32(1)
            if count >= STAGES:
                cute.arch.cp_async_wait_group(STAGES - 1)
                cute.arch.sync_warp()
                self.use_tile(
                    tiles, lowest_bit(to_use), Int32(count % STAGES), queries, acc_o, softmax
                )
                to_use &= to_use - Uint32(1)
                cute.arch.sync_warp()

    def use_tile(
        self,
        tiles: KeyTiles,
        tile: Int32,
        stage: Int32,
        queries: list[Uint32],
        acc_o: cute.Tensor,
        softmax: Softmax,
    ) -> None:
        column, rows = fragment.first_column(self.lane), self.own_rows
        key, own = self.key_of(tile) + column, [self.query_of(row) for row in rows]
        scores = tiles.scores(queries, stage)
        self.scoring.modify(scores, own, key)
        self.scoring.mask.add_to(scores, self.scoring.mask.addends(own, key, SHORT_KEYS))
        rows = [cutlass.min(row, self.mask_rows - 1) for row in rows]
        bits = [Uint32(self.visible[tile * SHORT_ROWS + row]) for row in rows]
        hide(scores, [[word >> Uint32(column)] for word in bits])

        p = cute.make_fragment_like(scores, self.scoring.variant.dtype)
        softmax.exponentiate(scores, softmax.raise_maxima(scores), p, acc_o)
        tiles.add_values(acc_o, fragment.words_of(p), stage)

    @cute.jit
    def post_part(self, acc_o: cute.Tensor, softmax: Softmax) -> None:
        width, column = self.scoring.variant.width, fragment.first_column(self.lane)
        for half in cutlass.range_constexpr(2):
            row, total = (self.lane >> 2) + 8 * half, softmax.row_total(half)
            start = self._part(row, self.warp)
            if row < self.rows:
                for i in cutlass.range_constexpr(2 * half, cute.size(acc_o), 4):
                    store_vector(start + column + fragment.column_of(i), [acc_o[i], acc_o[i + 1]])
                if column == 0:
                    store_vector(start + width, [softmax.maximum[half], total])

    @cute.jit
    def merge_warps(self) -> None:
        scoring, variant = self.scoring, self.scoring.variant
        runs = variant.width // parts.COLUMNS
        thread, threads = cute.arch.thread_idx()[0], scoring.call.plan.warps * WARP
        for item in cutlass.range(thread, self.rows * runs, threads, unroll=1):
            run, row = split_index(item, runs)
            column, query = run * parts.COLUMNS, self.query_of(row)
            part = parts.read_part(variant, self._part(row, 0), column)
            if scoring.call.plan.warps == SHORT_WARPS:
                for other in cutlass.range_constexpr(1, SHORT_WARPS):
                    later = parts.read_part(variant, self._part(row, other), column)
                    part = parts.merged(part, later, scoring.scale_log2)
            if scoring.call.plan.splits == 1:
                parts.write_result(scoring, query, column, part)
            else:
                start = parts.parts_of(variant, scoring.call, query)
                parts.write_part(
                    variant, start + self.split * parts.part_floats(variant), column, part
                )

    def _part(self, row: Int32, warp: Int32 | int) -> cute.Pointer:
        return self.shared + (warp * SHORT_ROWS + row) * parts.part_floats(self.scoring.variant)
