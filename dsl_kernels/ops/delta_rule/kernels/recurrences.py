"""What a warpgroup does with one chunk of its strip.

Every matrix here is the transpose of the one in the formulas, with a row for each value column.
Each product's result is then the next one's left operand, and never leaves the registers.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels import gates, tiles
from dsl_kernels.ops.delta_rule.kernels.pipeline import Pipeline
from dsl_kernels.ops.delta_rule.kernels.tiles import Variant
from dsl_kernels.ops.device.memory import as_array
from dsl_kernels.ops.device.tensor_cores import fragment, wgmma
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.policy.delta_rule.arguments import CHUNK, STRIP

_WIDEST_WHOLE = 128
"""A wider state is rounded a part at a time, since the registers have no room for a whole copy."""


@dataclass(frozen=True)
class Turn:
    """One chunk in shared memory, and the things that every recurrence does with it."""

    variant: Variant
    pipeline: Pipeline
    """As this strip sees it."""
    thread: Int32
    count: Uint32

    def plain(self, ring: Ring) -> wgmma.Operand:
        return wgmma.plain(ring.tile(self.count))

    def transposed(self, ring: Ring) -> wgmma.Operand:
        return wgmma.transposed(ring.tile(self.count))

    def factors(self, kind: int) -> cute.TensorSSA:
        return gates.by_column(self.pipeline.factors_at(self.count) + kind, self.thread).load()

    def values(self) -> cute.TensorSSA:
        address = tiles.address_of(self.pipeline.values, self.count)
        words = tiles.fragment_of(tiles.load_transposed(address, self.thread), Uint32)
        return cute.recast_tensor(words, self.variant.dtype).load()

    def rounded(self, values: cute.TensorSSA) -> cute.Tensor:
        narrow = cute.make_rmem_tensor(cute.size(values.shape), self.variant.dtype)
        narrow.store(values.to(self.variant.dtype))
        return narrow

    def start_reading(self, state: cute.Tensor, *rings: Ring) -> list[cute.Tensor]:
        """Multiplies each tile by the state, which then decays. The last product still runs."""
        width, results = self.variant.width, [fragment.empty(CHUNK) for _ in rings]
        step = width if width <= _WIDEST_WHOLE else STRIP
        for first in range(0, width, step):
            part = self.rounded(tiles.columns_of(state, first, step).load())
            self._snapshot(part, first)
            for result, ring in zip(results, rings, strict=True):
                if first or ring is not rings[0]:
                    wgmma.wait(pending=0)
                tile = wgmma.columns_of(ring.tile(self.count), step, first // step)
                wgmma.start(result, part, wgmma.plain(tile), accumulate=first > 0)
        state.store(state.load() * as_array(self.pipeline.factors_at(self.count))[gates.DECAY])
        return results

    def _snapshot(self, part: cute.Tensor, first: int) -> None:
        if ring := self.pipeline.snapshots:
            if first == 0:
                ring.await_empty(self.count)
            tiles.store_fragment(ring.tile(self.count), part, first, self.thread)
            if first + 2 * cute.size(part) == self.variant.width:
                self._hand_over(ring)

    def _hand_over(self, ring: Ring) -> None:
        cute.arch.fence_view_async_shared()
        ring.mark_full(self.count)

    def start_news(self, known: cute.Tensor) -> cute.Tensor:
        """Starts Z = T @ (V + read K @ S), given K @ S."""
        news = self.values().to(Float32) + self.factors(gates.READ) * known.load()
        z = fragment.empty(CHUNK)
        wgmma.start(z, self.rounded(news), self.plain(self.pipeline.t), accumulate=False)
        return z

    def start_writing(
        self, state: cute.Tensor, ring: Ring, kind: int, rows: cute.TensorSSA
    ) -> None:
        """Starts S += tile.T @ (factors rows)."""
        weighted = self.rounded(rows * self.factors(kind))
        wgmma.start(state, weighted, self.transposed(ring), accumulate=True)

    def emit(self, result: cute.Tensor) -> None:
        """Hands the chunk's result to the warp that stores it."""
        ring, words = self.pipeline.results, fragment.rounded(result, self.variant.dtype)
        ring.await_empty(self.count)
        tiles.store_transposed(tiles.address_of(ring, self.count), self.thread, words)
        self._hand_over(ring)


def forward(turn: Turn, state: cute.Tensor) -> None:
    """O = query Q @ S + P @ Z      S = decay S + K.T @ (write Z)"""
    pipeline = turn.pipeline
    known, out = turn.start_reading(state, pipeline.keys, pipeline.queries)
    z = turn.start_news(known)
    wgmma.wait(pending=1)
    out.store(out.load() * turn.factors(gates.QUERY))
    wgmma.wait(pending=0)
    wgmma.start(out, turn.rounded(z.load()), turn.plain(pipeline.p), accumulate=True)
    turn.start_writing(state, pipeline.keys, gates.WRITE, z.load())
    wgmma.wait(pending=1)
    turn.emit(out)
    wgmma.wait(pending=0)


def replay(turn: Turn, state: cute.Tensor) -> None:
    """The forward, with Z as its result."""
    (known,) = turn.start_reading(state, turn.pipeline.keys)
    wgmma.wait(pending=0)
    z = turn.start_news(known)
    wgmma.wait(pending=0)
    turn.start_writing(state, turn.pipeline.keys, gates.WRITE, z.load())
    turn.emit(z)
    wgmma.wait(pending=0)


def reverse(turn: Turn, state: cute.Tensor) -> None:
    """The state is dS, the values are dO, and the result is dV."""
    pipeline, grad_z, grad_v = turn.pipeline, fragment.empty(CHUNK), fragment.empty(CHUNK)
    (later,) = turn.start_reading(state, pipeline.keys)
    grad_out = turn.values()
    wgmma.wait(pending=0)
    grad_z.store(later.load() * turn.factors(gates.WRITE))
    wgmma.start(grad_z, turn.rounded(grad_out), turn.transposed(pipeline.p), accumulate=True)
    turn.start_writing(state, pipeline.queries, gates.QUERY, grad_out.to(Float32))
    wgmma.wait(pending=1)
    wgmma.start(grad_v, turn.rounded(grad_z.load()), turn.transposed(pipeline.t), accumulate=False)
    wgmma.wait(pending=0)
    turn.start_writing(state, pipeline.keys, gates.READ, grad_v.load())
    turn.emit(grad_v)
    wgmma.wait(pending=0)
