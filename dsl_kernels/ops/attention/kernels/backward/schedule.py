"""Which pairs of tiles are computed, and in what order blocks take them."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from dsl_kernels.ops.attention.kernels.backward.pipeline import CUT, FLAG_BITS, Item, QueryStep
from dsl_kernels.ops.attention.kernels.call import Query, keys_in_reach
from dsl_kernels.ops.attention.kernels.masks.base import SHOWS, Mask
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.memory import global_pointer

# The counters at the start of scratch.
ITEM_COUNTER, SHARE_COUNTER = 0, 1


class Work(NamedTuple):
    """An item, and the queries that may see it."""

    item: Item
    key_head: Int32
    first_head: Int32
    heads: Int32
    first_tile: Int32
    tiles: Int32


@dataclass(frozen=True)
class Schedule:
    mask: Mask

    @property
    def query_tiles(self) -> Int32:
        return tile_count(self.mask.call.problem.q_len, self.mask.variant.query_tile)

    @property
    def key_tiles(self) -> Int32:
        return tile_count(self.mask.call.problem.kv_len, self.mask.variant.key_tile)

    @property
    def all_query_tiles(self) -> Int32:
        return self.mask.call.problem.batch * self.mask.call.problem.heads * self.query_tiles

    @property
    def units_a_batch(self) -> Int32:
        problem, plan = self.mask.call.problem, self.mask.call.plan
        return split_index(problem.heads, problem.group)[1] * plan.head_parts * plan.query_parts

    @property
    def items(self) -> Int32:
        return self.mask.call.problem.batch * self.units_a_batch * self.key_tiles

    def tile_number(self, batch: Int32, head: Int32, query_tile: Int32) -> Int64:
        """Returns the tile's index among the query tiles of all batches and heads."""
        return Int64((batch * self.mask.call.problem.heads + head) * self.query_tiles + query_tile)

    @cute.jit
    def take_ticket(self, counter: cutlass.Constexpr[int]) -> Int32:
        """Takes the next number from a global counter, and broadcasts it to the warp."""
        taken = Int32(0)
        if cute.arch.lane_idx() == 0:
            pointer = global_pointer(Int32, self.mask.call.scratch) + counter
            taken = cute.arch.atomic_add(pointer, Int32(1), sem="relaxed", scope="gpu")
        return warp.from_lane(taken, 0)

    def locate(self, ticket: Int32) -> Work:
        """Returns the work that a ticket stands for.

        Within a section the first key tiles come first, since they have the most steps under a
        causal mask. A deterministic call takes the last key tiles first, which is the order in
        which it adds dQ. Under causal and window masks those tiles also reach each query tile
        soonest, so few additions have to wait.
        """
        problem, plan, variant = self.mask.call.problem, self.mask.call.plan, self.mask.variant
        within, sections = split_index(ticket, plan.section * self.key_tiles)
        units_left = problem.batch * self.units_a_batch - sections * plan.section
        member, rank = split_index(within, cutlass.min(plan.section, units_left))
        key_tile = choose(plan.deterministic != 0, self.key_tiles - 1 - rank, rank)

        unit, batch = split_index(sections * plan.section + member, self.units_a_batch)
        query_part, head_part = split_index(unit, plan.query_parts)
        heads = split_index(problem.group, plan.head_parts)[1]
        tiles = split_index(self.query_tiles - 1, plan.query_parts)[1] + 1
        diagonal = key_tile * (variant.key_tile // variant.query_tile)
        first_tile = cutlass.max(query_part * tiles, choose(problem.causal != 0, diagonal, 0))
        return Work(
            Item(key_tile, batch, unit, Int32(1)),
            key_head=split_index(head_part, plan.head_parts)[1],
            first_head=head_part * heads,
            heads=heads,
            first_tile=first_tile,
            tiles=cutlass.min((query_part + 1) * tiles, self.query_tiles) - first_tile,
        )

    def candidate(self, work: Work, number: Int32) -> QueryStep:
        """Returns the item's candidate step `number`, out of `heads * tiles`, in execution order.

        If query tiles are visited in ascending order, neighbouring key tiles reach the same query
        tile two steps apart per head, so they seldom wait for each other. With several heads, that
        gap is too long for the tile to stay in L2. In descending order they reach the tile at the
        same time, which is too slow for a deterministic call, whose additions are ordered.
        """
        member, tile = split_index(number, work.heads)
        goes_down = (work.heads > 1) & (self.mask.call.plan.deterministic == 0)
        tile = choose(goes_down, work.tiles - 1 - tile, tile)
        head, item = work.first_head + member, work.item
        return QueryStep(
            self.word_for(item.batch, head, work.first_tile + tile, item.key_tile), head
        )

    def word_for(self, batch: Int32, head: Int32, query_tile: Int32, key_tile: Int32) -> Int32:
        """A `QueryStep`'s word. It has `SHOWS` set if the pair of tiles is to be computed."""
        problem, variant = self.mask.call.problem, self.mask.variant
        row, key = query_tile * variant.query_tile, key_tile * variant.key_tile
        state = self.mask.tile_state(Query(batch, head, row), key_tile)
        in_reach = key < keys_in_reach(problem, row + variant.query_tile - 1)
        cut = key + variant.key_tile > keys_in_reach(problem, row)
        cut |= row + variant.query_tile > problem.q_len
        return query_tile << FLAG_BITS | choose(cut, Int32(CUT), 0) | choose(in_reach, state, 0)

    @cute.jit
    def count_terms(self, batch: Int32, head: Int32, query_tile: Int32, first: Int32) -> Int32:
        """Counts the key tiles from `first` on that add to a tile of dQ. Needs the whole warp."""
        count = Int32(0)
        for key_tile in cutlass.range(
            first + cute.arch.lane_idx(), self.key_tiles, warp.WARP, unroll=1
        ):
            count += self.word_for(batch, head, query_tile, key_tile) & SHOWS
        return cute.arch.warp_redux_sync(count, "add")
