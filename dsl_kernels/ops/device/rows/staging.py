"""A thread's share of some rows, in slots of shared memory that no other thread touches."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, cute

from dsl_kernels.ops.device.bits import bit_length
from dsl_kernels.ops.device.memory import load_vector, store_vector
from dsl_kernels.ops.device.rows.statistics import Moments
from dsl_kernels.ops.device.rows.team import Share, Team
from dsl_kernels.ops.device.rows.vectors import Row, Values, to_values
from dsl_kernels.policy.rows.arguments import LINE_BYTES
from dsl_kernels.policy.strided import VECTOR_BYTES


@dataclass(frozen=True)
class Staged:
    """A slot holds one vector of each row. Neighbouring threads' slots lie side by side."""

    rows: tuple[Row, ...]
    share: Share
    depth: Int32
    start: Int32
    pitch: Int32
    fill: float
    """The value that is read for columns outside the rows."""

    @classmethod
    def of(
        cls,
        team: Team,
        rows: Sequence[Row],
        *,
        fill: float = 0.0,
        share: Share | None = None,
        after: Int32 | int = 0,
    ) -> "Staged":
        """`after` is the total `size` of the stages that precede this one in shared memory."""
        pitch = team.plan.threads * VECTOR_BYTES
        memory = Int32(cute.arch.get_dyn_smem(Uint32, alignment=LINE_BYTES).toint())
        start = memory + team.thread * VECTOR_BYTES + after
        return cls(tuple(rows), share or team.share(rows[0]), team.plan.depth, start, pitch, fill)

    @property
    def size(self) -> Int32:
        """In bytes, for the whole block."""
        return self.depth * self._accesses * self.pitch

    @cute.jit
    def fetch(self, index: Int32) -> list[Values]:
        """Returns vector `index` of each row, in a pass that runs forwards through the share."""
        slot = index & self._last_slot
        if slot == 0:
            self._load_tile(index)
        return self.read(slot)

    @cute.jit
    def fetch_again(self, index: Int32) -> list[Values]:
        """Like `fetch`, for a second pass that runs backwards through the share.

        Going backwards reloads the most recently read tiles first, which are the likeliest to still
        be in L2.
        """
        slot = index & self._last_slot
        if (slot == self._last_slot) & (index + 1 < self.share.count):
            self._load_tile(index - slot)
        return self.read(slot)

    @cute.jit
    def moments(self) -> Moments:
        """The first pass over one row: returns this thread's moments. `lead` must be 0."""
        found = Moments.none()
        for i in cutlass.range(self.share.count, unroll=1):
            found = found.plus(self.fetch(i)[0], self.rows[0].length - self.share.column(i))
        return found

    @cute.jit
    def request(self, first: Int32 | int = 0) -> None:
        """Starts to copy a tile, as one group of asynchronous copies."""
        for slot in cutlass.range(cutlass.min(self.depth, self.share.count - first), unroll=1):
            for i in cutlass.range_constexpr(len(self.rows)):
                _copy(
                    self.rows[i], self.share.column(first + slot), self._places(slot)[i], self.fill
                )
        cute.arch.cp_async_commit_group()

    def read(self, slot: Int32 | int) -> list[Values]:
        return [
            to_values(
                [word for at in places for word in load_vector(_shared(at), row.access_bytes // 4)],
                row.dtype,
            )
            for row, places in zip(self.rows, self._places(slot), strict=True)
        ]

    @property
    def _accesses(self) -> int:
        return sum(row.accesses for row in self.rows)

    @property
    def _last_slot(self) -> Int32:
        """The mask that maps a vector's index to its slot.

        If the depth is not a power of two, the whole share fits in one tile, and every index is
        below the mask.
        """
        return (Int32(1) << bit_length(Uint32(self.depth - 1))) - 1

    def _load_tile(self, first: Int32) -> None:
        self.request(first)
        cute.arch.cp_async_wait_group(0)

    def _places(self, slot: Int32 | int) -> list[list[Int32]]:
        """The slot's shared-memory addresses: for each row, one per access to its vector."""
        start, numbers = (
            self.start + slot * self._accesses * self.pitch,
            iter(range(self._accesses)),
        )
        return [
            [start + next(numbers) * self.pitch for _ in range(row.accesses)] for row in self.rows
        ]


@cute.jit
def _copy(row: Row, column: Int32, places: list[Int32], fill: cutlass.Constexpr) -> None:
    if row.is_whole(column):
        _copy_whole(row, column, places)
    else:
        _write(places, row.split(row.load_elements(column, fill)))


def _copy_whole(row: Row, column: Int32, places: list[Int32]) -> None:
    # Bypass L1 (`cg`) when a warp's request uses the whole of each sector. That leaves L1 free for
    # weights and biases.
    level = "cg" if row.width * row.item_size == VECTOR_BYTES else "ca"
    for i, place in enumerate(places):
        cute.arch.inline_ptx(
            f"cp.async.{level}.shared.global [{{$r0}}], [{{$r1}}], {row.access_bytes};",
            read_only_args=[place, row.address_of(column) + i * VECTOR_BYTES],
        )


def _write(places: list[Int32], parts: list[list[Uint32]]) -> None:
    for place, words in zip(places, parts, strict=True):
        store_vector(_shared(place), words)


def _shared(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Uint32, address, cute.AddressSpace.smem, assumed_align=VECTOR_BYTES)
