"""The gradients of the tensors that a score function captures.

Each load from such a tensor adds one term, dS times the load's derivative, to one element of the
gradient. Atomic additions are slow, so a warp first sums the terms that go to the same element,
wherever the index expression shows which terms those are.
"""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.attention.kernels.masks.base import Place
from dsl_kernels.ops.attention.kernels.scores import Scoring, product
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, opaque
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.tensor_cores import rolled
from dsl_kernels.policy.attention.backward_arguments import ADD_FLOATS, ADD_INTEGERS, FIND_PEAKS

# The bits of the lane index that distinguish a fragment's queries, and those that distinguish its
# keys.
_QUERY_LANES, _KEY_LANES = (1, 2), (4, 8, 16)


def points_of(place: Place, columns: list[rolled.Column], scores: list[Float32]) -> list[Any]:
    """Returns the score function's inputs at each of the columns' positions.

    Writing queries as distances from a key shows the compiler which scores share `q - kv`.
    """
    batch, head, row = place.query
    keys, distance = (place.key, place.key + 8), opaque(row - place.key)
    rows = [place.key + (distance + column.offset) for column in columns]
    pairs = [(row, key) for row in rows for key in keys]
    return [(score, batch, head, *pair) for score, pair in zip(scores, pairs, strict=True)]


@dataclass(frozen=True)
class CaptureGradients:
    scoring: Scoring
    place: Place

    @property
    def lane(self) -> Int32:
        return self.place.thread & (warp.WARP - 1)

    def backpropagate(self, products: cute.Tensor, ds: cute.Tensor) -> None:
        """Adds this step's terms, and then multiplies dS by the function's slope.

        `products` is K @ Q.T. Running the function again takes fewer registers than keeping
        its derivatives until dS is known.
        """
        function, call = self.scoring.variant.score_function, self.scoring.call

        def visit(columns: list[rolled.Column], products: cute.Tensor, ds: cute.Tensor) -> None:
            positions = rolled.positions_of(columns)
            scores = [product(products[position], call.scale) for position in positions]
            points = points_of(self.place, columns, scores)
            upstream = [Float32(ds[position]) for position in positions]
            is_whole = len(positions) == cute.size(ds)
            function.capture_gradients(
                call.captured, points, upstream, functools.partial(self._add, is_whole)
            )
            sloped = function.score_gradients(call.captured, points, upstream)
            for position, value in zip(positions, sloped, strict=True):
                ds[position] = value

        rolled.over_columns([products, ds], function.group_size("q"), visit)

    def _add(self, whole: bool, capture: Any, indices: list[Int64], terms: list[Float32]) -> None:
        """Adds one load's terms to its gradient buffer.

        The terms are in the order of `points_of`. `whole` says whether they cover the fragment.
        """
        if capture.diagonal and whole:
            totals = self._by_diagonal(capture, terms)
        else:
            totals = self._by_shared_index(capture.inputs, indices, terms)
        buffer = self.scoring.call.capture_gradients[capture.tensor]
        start = Int64(cute.arch.block_idx()[0] & (buffer.copies - 1)) * buffer.elements
        size = Int64(choose(buffer.mode == ADD_INTEGERS, Int32(8), 4))
        factor = as_array(global_pointer(Float32, buffer.factor))[0]
        for index, total in totals:
            _accumulate(buffer.address + (start + index) * size, total, buffer.mode, factor)

    def _by_shared_index(
        self, inputs: frozenset[str], indices: list[Int64], terms: list[Float32]
    ) -> list[tuple[Int64, Float32]]:
        """Sums over the queries, the keys or both, where the index does not depend on them."""
        by_query, by_key = (bool(inputs & {name, "score"}) for name in ("q", "kv"))
        groups: dict[tuple[int, int], list[int]] = {}
        for i in range(len(terms)):
            groups.setdefault((by_query * (i >> 1), by_key * (i & 1)), []).append(i)
        flips = (*(() if by_query else _QUERY_LANES), *(() if by_key else _KEY_LANES))
        totals = []
        for first, *others in groups.values():
            total = sum((terms[i] for i in others), terms[first])
            for flip in flips:
                total += warp.from_partner(total, flip)
            totals.append((indices[first], choose((self.lane & sum(flips)) == 0, total, 0)))
        return totals

    def _by_diagonal(self, capture: Any, terms: list[Float32]) -> list[tuple[Int64, Float32]]:
        """Sums along diagonals. Each sum's index is evaluated at one point of its diagonal."""
        function, (batch, head, row) = self.scoring.variant.score_function, self.place.query
        first_row, first_key = row - 2 * (self.lane & 3), self.place.key - (self.lane >> 2)
        totals = []
        for distance, total in diagonal_sums(terms, self.lane):
            q, kv = first_row + cutlass.max(distance, 0), first_key - cutlass.min(distance, 0)
            index = function.index_of(self.scoring.call.captured, capture, batch, head, q, kv)
            totals.append((index, total))
        return totals


def diagonal_sums(terms: list[Any], lane: Any) -> list[tuple[Any, Any]]:
    """Sums a warp's 16 keys along diagonals. Gives this lane's (query - key, sum) pairs.

    Diagonals are numbered `8 * run + phase`. All of a lane's even columns have one phase, and its
    odd columns have the next. In a warp, eight such sets of columns share each phase, and three
    rounds of shuffles add them together.
    """
    key, member = lane >> 2, lane & 3
    sets = []
    for odd in range(2):
        # The thread's lower key is on the diagonal that its upper key was on 8 columns earlier.
        upper, lower = terms[2 * odd :: 4], terms[2 * odd + 1 :: 4]
        own = [lower[0], *(a + b for a, b in zip(upper, lower[1:], strict=False)), upper[-1]]
        # These runs start at -1, or at -2 in a lane whose first column is left of its first key.
        is_left, zero = 2 * member + odd < key, Float32(0)
        sets.append([choose(is_left, *x) for x in zip([*own, zero], [zero, *own], strict=True)])
    next_key = (lane + 4) & (warp.WARP - 1)
    sums = [even + warp.from_lane(odd, next_key) for even, odd in zip(*sets, strict=True)]

    # Four lanes, one at each position within a quad, now share each phase. In each round, a lane
    # keeps half of its runs and sends the other half to a partner.
    phase, run = (2 * member - key) & 7, -2
    for flip in (1, 2):
        sums += [Float32(0)] * (len(sums) & 1)
        half, keeps_later, other = len(sums) // 2, (member & flip) != 0, member ^ flip
        partner = ((2 * other - phase) & 7) * 4 + other
        sums = [
            choose(keeps_later, late, early)
            + warp.from_lane(choose(keeps_later, early, late), partner)
            for early, late in zip(sums[:half], sums[half:], strict=True)
        ]
        run += choose(keeps_later, Int32(half), 0)
    return [(8 * (run + i) + phase, total) for i, total in enumerate(sums)]


def _accumulate(address: Int64, term: Float32, mode: Int32, factor: Float32) -> None:
    """Atomically accumulates `term` as `mode` says, and does nothing if `term` is 0.

    It uses predication instead of branches, since a kernel may hold hundreds of copies.
    """
    cute.arch.inline_ptx(
        "{ .reg .pred live, chosen; .reg .b32 bits; .reg .f32 scaled; .reg .s64 whole;"
        "setp.neu.f32 live, {$r1}, 0f00000000;"
        f"setp.eq.and.s32 chosen, {{$r2}}, {ADD_FLOATS}, live;"
        "@chosen red.relaxed.gpu.global.add.f32 [{$r0}], {$r1};"
        f"setp.eq.and.s32 chosen, {{$r2}}, {FIND_PEAKS}, live;"
        "mov.b32 bits, {$r1}; and.b32 bits, bits, 0x7FFFFFFF;"
        "@chosen red.relaxed.gpu.global.max.u32 [{$r0}], bits;"
        f"setp.eq.and.s32 chosen, {{$r2}}, {ADD_INTEGERS}, live;"
        "mul.f32 scaled, {$r1}, {$r3}; cvt.rni.s64.f32 whole, scaled;"
        "@chosen red.relaxed.gpu.global.add.u64 [{$r0}], whole; }",
        read_only_args=[address, term, mode, factor],
    )
