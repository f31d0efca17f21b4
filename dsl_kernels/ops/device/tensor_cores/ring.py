"""Rings of shared-memory stages between producer and consumer warps."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.memory import load_vector, store_vector
from dsl_kernels.ops.device.tensor_cores.storage import array_field
from dsl_kernels.ops.device.warp import WARP


@dataclass(frozen=True)
class Ring:
    """A pipeline with a full and an empty barrier for each stage.

    The producer and the consumers each count their uses of the ring. Use number n takes stage n
    modulo `stages`. Rings that advance together may share their barriers, with a writer for each.
    """

    tiles: cute.Tensor
    barriers: cute.Pointer
    stages: int
    read_by_lanes: bool = False
    """Whether each lane reads the stage and must release it. Otherwise one lane per warp does."""

    def stage(self, count: Uint32) -> Int32:
        return Int32(count % self.stages)

    def tile(self, count: Uint32) -> cute.Tensor:
        return self.tiles[None, None, self.stage(count)]

    def full(self, count: Uint32) -> cute.Pointer:
        return self.barriers + self.stage(count)

    def initialise(self, reading_warps: int, writers: int = 1) -> None:
        """One thread calls this and `mbarrier_init_fence`, and then the block synchronises."""
        readers = reading_warps * (WARP if self.read_by_lanes else 1)
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + stage, writers)
            cute.arch.mbarrier_init(self.barriers + self.stages + stage, readers)

    def await_full(self, count: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(count), self._phase(count))

    def await_empty(self, count: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(count) + self.stages, self._phase(count) ^ 1)

    def mark_full(self, count: Uint32) -> None:
        """Each writing thread calls this, for a stage that TMA does not fill."""
        cute.arch.mbarrier_arrive(self.full(count))

    def release(self, count: Uint32) -> None:
        """Each reading warp calls this when it has finished with the tile."""
        with nullcontext() if self.read_by_lanes else cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full(count) + self.stages)

    def _phase(self, count: Uint32) -> Int32:
        return Int32(count // self.stages) & 1


@dataclass(frozen=True)
class Notes:
    """Metadata in shared memory: a named tuple of words that describes each stage of a ring."""

    kind: Any
    ring: Ring
    words: cute.Pointer

    def write(self, count: Uint32, note: Any) -> None:
        store_vector(self._start(count), list(note))

    def read(self, count: Uint32) -> Any:
        words = load_vector(self._start(count), len(self.kind._fields))
        return self.kind._make(map(cute.arch.make_warp_uniform, words))

    def _start(self, count: Uint32) -> cute.Pointer:
        return self.words + len(self.kind._fields) * self.ring.stage(count)


def barrier_field(stages: int) -> Any:
    """The type of a ring's barriers as a field of a `shared_struct`."""
    return array_field(Int64, 2 * stages)
