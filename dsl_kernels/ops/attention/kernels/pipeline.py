"""The shared memory through which the long-query kernel's producer feeds its consumers."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Variant
from dsl_kernels.ops.device.memory import load_vector, store_vector
from dsl_kernels.policy.attention_launch import QUERY_TILE

CONSUMER_WARPS = 8

# Flags of a step, above the two bits of its tile's state.
FIRST, END, CUT = 4, 8, 16
FLAG_BITS = 5

_TILE_BYTES = 224 << 10
_CONTROL_BYTES = 1024


class Step(NamedTuple):
    """One key tile for one query tile. The `FIRST` step of each also completes the one before.

    In a `CUT` step, some keys are out of some query's reach whatever the mask says.
    """

    word: Int32
    """The key tile's number, above the flags."""
    batch: Int32
    head: Int32
    first_row: Int32

    def has(self, flags: int) -> Boolean:
        return (self.word & flags) != 0


@dataclass(frozen=True)
class Ring:
    """Tiles that are filled and emptied in turn. Turn n uses slot n modulo `slots`."""

    tiles: cute.Tensor
    barriers: cute.Pointer
    slots: int
    read_by_lanes: bool
    """Whether every lane reads the slot, and so must release it, not only its warp's `wgmma`."""

    def slot(self, turn: Uint32) -> Int32:
        return Int32(turn % self.slots)

    def full(self, turn: Uint32) -> cute.Pointer:
        return self.barriers + self.slot(turn)

    def initialise(self) -> None:
        readers = CONSUMER_WARPS * (32 if self.read_by_lanes else 1)
        for slot in range(self.slots):
            cute.arch.mbarrier_init(self.barriers + slot, 1)
            cute.arch.mbarrier_init(self.barriers + self.slots + slot, readers)

    def await_full(self, turn: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(turn), self._lap(turn))

    def await_empty(self, turn: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(turn) + self.slots, self._lap(turn) ^ 1)

    def release(self, turn: Uint32) -> None:
        """Each consumer warp calls this once it has no more use for the tile."""
        with nullcontext() if self.read_by_lanes else cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full(turn) + self.slots)

    def _lap(self, turn: Uint32) -> Int32:
        return Int32(turn // self.slots) & 1


@dataclass(frozen=True)
class Shapes:
    variant: Variant

    @property
    def query_slots(self) -> int:
        return 2 if self.variant.width <= 192 else 1

    @property
    def key_slots(self) -> int:
        room = _TILE_BYTES - self.query_slots * self.bytes_of(QUERY_TILE)
        return min(room // (2 * self.bytes_of(self.variant.key_tile)), 4)

    @property
    def shared_bytes(self) -> int:
        rows = self.query_slots * QUERY_TILE + 2 * self.key_slots * self.variant.key_tile
        return _CONTROL_BYTES + self.bytes_of(rows)

    def bytes_of(self, rows: int) -> int:
        return rows * self.variant.width * ITEM_SIZE

    def layout(self, rows: int, slots: int) -> cute.ComposedLayout:
        kinds = warpgroup.SmemLayoutAtomKind
        kind = kinds.K_SW64 if self.variant.width % 64 else kinds.K_SW128
        atom = warpgroup.make_smem_layout_atom(kind, self.variant.dtype)
        return cute.tile_to_shape(atom, (rows, self.variant.width, slots), (0, 1, 2))


@dataclass(frozen=True)
class Pipeline:
    """Turn n of `keys` holds step n's keys, and turn n of `values` the values of the step before.

    That is what consumers multiply at the same time.
    """

    queries: Ring
    keys: Ring
    values: Ring
    steps: cute.Pointer

    @classmethod
    def of(cls, shapes: Shapes) -> "Pipeline":
        start = cute.arch.get_dyn_smem(Int64, alignment=1024)
        dtype, key_tile = shapes.variant.dtype, shapes.variant.key_tile
        rings, offset = [], _CONTROL_BYTES
        sizes = [(QUERY_TILE, shapes.query_slots), *[(key_tile, shapes.key_slots)] * 2]
        for number, (rows, slots) in enumerate(sizes):
            layout = shapes.layout(rows, slots)
            data = cute.recast_ptr(start + offset // 8, layout.inner, dtype=dtype)
            tiles, holds_steps = cute.make_tensor(data, layout.outer), number == 1
            rings.append(Ring(tiles, start + 8 * number, slots, read_by_lanes=holds_steps))
            offset += slots * shapes.bytes_of(rows)
        queries, keys, values = rings
        return cls(queries, keys, values, cute.recast_ptr(start + 32, dtype=Int32))

    def initialise(self) -> None:
        for ring in (self.queries, self.keys, self.values):
            ring.initialise()
        cute.arch.mbarrier_init_fence()

    def write_step(self, turn: Uint32, step: Step) -> None:
        store_vector(self.steps + 4 * self.keys.slot(turn), list(step))

    def read_step(self, turn: Uint32) -> Step:
        word, *where = load_vector(self.steps + 4 * self.keys.slot(turn), 4)
        return Step(cute.arch.make_warp_uniform(word), *where)
