"""A chunk's queries and keys, for the kernels in which a block takes one chunk of one head."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels import chunks, tiles
from dsl_kernels.ops.delta_rule.kernels.chunks import Span
from dsl_kernels.ops.delta_rule.kernels.tiles import ROW_BYTES, STRIP_BYTES, Variant, shared_at
from dsl_kernels.ops.device.elements import to_float32
from dsl_kernels.ops.device.memory import load_vector
from dsl_kernels.ops.device.tensor_cores import swizzled
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.policy.delta_rule.arguments import CHUNK, STRIP, Call, Problem

QUERIES, KEYS = range(2)


class PairMaps(NamedTuple):
    queries: TensorMap
    keys: TensorMap

    @classmethod
    def of(cls, variant: Variant, call: Call) -> "PairMaps":
        rows = call.vectors.q, call.vectors.k
        return cls(*(tiles.key_map(variant, call.problem, each) for each in rows))


@dataclass(frozen=True)
class Pair:
    variant: Variant
    ring: Ring

    @classmethod
    def at(cls, variant: Variant, storage: Any, barriers: Any) -> "Pair":
        return cls(variant, Ring(variant.keys(2).view(storage), barriers.data_ptr(), 1))

    def initialise(self) -> None:
        self.ring.initialise(1, writers=2)

    def load(self, maps: PairMaps, problem: Problem, chunk: Span, head: Int32) -> None:
        for which, source in enumerate(maps):
            ring = tiles.part_of(self.ring, which)
            tiles.load_chunk(source, ring, Uint32(0), chunk, chunks.key_head(problem, head))

    def wait(self) -> None:
        self.ring.await_full(Uint32(0))

    def tile(self, which: Int32 | int) -> cute.Tensor:
        return self.ring.tiles[None, None, which]

    def fragment(self, which: Int32 | int, thread: Int32) -> list[Float32]:
        row = (thread >> 5) * 16 + (thread & 15)
        words = swizzled.receive(tiles.part_of(self.ring, which), Uint32(0), row, thread)
        return to_float32(words, self.variant.dtype)

    def sum_of_squares(self, thread: Int32) -> Float32:
        """Of row `thread`, among the 64 queries and the 64 keys that follow them."""
        row, sums = thread & (CHUNK - 1), [Float32(0.0)] * 4
        start = tiles.address_of(tiles.part_of(self.ring, thread >> 6), Uint32(0)) + row * ROW_BYTES
        for column in range(0, self.variant.width, 8):
            strip, piece = divmod(column // 8, STRIP // 8)
            address = start + strip * STRIP_BYTES + ((piece ^ (row & 7)) << 4)
            words = load_vector(shared_at(Uint32, address), 4)
            for i, x in enumerate(to_float32(words, self.variant.dtype)):
                sums[i % 4] += x * x
        return sum(sums)
