"""The shared memory through which the long-query kernel's producer feeds its consumers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Variant
from dsl_kernels.ops.attention.kernels.forward import bias_tiles
from dsl_kernels.ops.attention.kernels.operands import CONSUMER_WARPS, head_tiles
from dsl_kernels.ops.device.memory import load_vector, store_vector
from dsl_kernels.ops.device.tensor_cores.ring import Ring, barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import array_field, shared_struct
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.wgmma import ROWS

# Flags of a step, above the two bits of its tile's state.
FIRST, END, CUT = 4, 8, 16
FLAG_BITS = 5

_TILE_BYTES = 224 << 10


class KeyStep(NamedTuple):
    """One key tile for one query tile.

    A query tile's `FIRST` step also finishes the previous query tile. In a `CUT` step, some keys
    are hidden whatever the mask's values are: by the causal diagonal or the end of the keys, or
    because the whole tile is empty.
    """

    word: Int32
    """The key tile's index, shifted above the flag bits."""
    batch: Int32
    head: Int32
    first_row: Int32

    def has(self, flags: int) -> Boolean:
        return (self.word & flags) != 0


@dataclass(frozen=True)
class Pipeline:
    """Use n of `keys` holds step n's keys, and use n of `values` holds step n - 1's values.

    The consumers multiply by those two tiles at the same time.
    """

    queries: Ring
    keys: Ring
    values: Ring
    steps: cute.Pointer
    biases: Ring | None

    @classmethod
    def allocate(cls, variant: Variant) -> "Pipeline":
        queries, keys, biases = _tiles(variant)
        shared = SmemAllocator().allocate(storage(variant))
        return cls(
            queries.ring(shared.queries, shared.query_barriers),
            keys.ring(shared.keys, shared.key_barriers, read_by_lanes=True),
            keys.ring(shared.values, shared.value_barriers),
            shared.steps.data_ptr(),
            biases and biases.ring(shared.biases, shared.bias_barriers, read_by_lanes=True),
        )

    def initialise(self) -> None:
        for ring in (self.queries, self.keys, self.values):
            ring.initialise(CONSUMER_WARPS)
        if self.biases:
            self.biases.initialise(CONSUMER_WARPS // 2)
        cute.arch.mbarrier_init_fence()

    def write_step(self, count: Uint32, step: KeyStep) -> None:
        store_vector(self.steps + 4 * self.keys.stage(count), list(step))

    def read_step(self, count: Uint32) -> KeyStep:
        word, *where = load_vector(self.steps + 4 * self.keys.stage(count), 4)
        return KeyStep(cute.arch.make_warp_uniform(word), *where)


def storage(variant: Variant) -> Any:
    queries, keys, biases = _tiles(variant)
    return shared_struct(
        **({"bias_barriers": barrier_field(biases.stages)} if biases else {}),
        query_barriers=barrier_field(queries.stages),
        key_barriers=barrier_field(keys.stages),
        value_barriers=barrier_field(keys.stages),
        steps=array_field(Int32, len(KeyStep._fields) * keys.stages),
        queries=queries.field,
        keys=keys.field,
        values=keys.field,
        **({"biases": biases.field} if biases else {}),
    )


def _tiles(variant: Variant) -> tuple[Tiles, Tiles, Tiles | None]:
    """Returns the tiles of Q, of K or V, and of a bias. Each gets the shared memory left over."""
    query_stages = 2 if variant.width <= 192 else 1
    room = _TILE_BYTES // ITEM_SIZE - query_stages * variant.query_tile * variant.width
    key_stages = min(room // (2 * variant.key_tile * variant.width), 4)
    room -= key_stages * 2 * variant.key_tile * variant.width
    bias_stages = 2 * min(room // (variant.query_tile * variant.key_tile), 2)
    biases = Tiles(variant.dtype, ROWS, variant.key_tile, bias_stages)
    return (
        head_tiles(variant, variant.query_tile, query_stages),
        head_tiles(variant, variant.key_tile, key_stages),
        biases if bias_tiles.applies(variant) else None,
    )
