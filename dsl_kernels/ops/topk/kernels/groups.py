"""The only full pass over a long row. It cuts the row into groups, and keeps each one's best key.

Order the groups by their best keys, breaking ties by position. The first k groups then contain the
row's whole top k, because the best elements of those k groups all come before any element of a
later group. This holds for every input.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, Uint32, Uint64, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, high_word, join, opaque
from dsl_kernels.ops.device.elements import pack
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, prefetch
from dsl_kernels.ops.topk.kernels.rows import Row
from dsl_kernels.policy.topk.plan import LOADS

NO_KEY = 0xFFFFFFFF


@dataclass(frozen=True)
class GroupedRow:
    """A row seen as aligned 16-byte vectors, in groups of `1 << group_bits` vectors.

    The few elements before the first vector and after the last are *loose*: they belong to no
    group, and are always candidates.
    """

    row: Row
    strided: bool
    head: Int32
    body: Int64
    """The address of the first vector."""
    vectors: Int32
    group_bits: Int32
    index_shift: Uint32

    @classmethod
    def of(cls, row: Row, strided: bool, group_bits: Int32) -> "GroupedRow":
        per_vector, size = row.order.per_vector, row.order.width // 8
        head = Int32(0) if strided else Int32(Uint32(-Int32(row.address) & 15) // size)
        vectors = Int32(Uint32(row.length - head) // per_vector)
        # Without `opaque`, the compiler would repeat this addition for every load.
        body = opaque(row.address + Int64(head * size))
        return cls(row, strided, head, body, vectors, group_bits, cute.arch.clz(row.length))

    @property
    def groups(self) -> Int32:
        return ((self.vectors - 1) >> self.group_bits) + 1

    @property
    def tiles(self) -> Int32:
        """The number of tiles in the row. A tile is the vectors that one warp reads at once."""
        return Int32(Uint32(self.vectors - 1) // (LOADS * warp.WARP)) + 1

    def first_index(self, vector: Int32) -> Int32:
        return self.head + vector * self.row.order.per_vector

    def words(self, vector: Int32) -> list[Uint32]:
        if self.strided:
            first, count = self.first_index(vector), self.row.order.per_vector
            return pack([self.row.bits(first + i) for i in range(count)], self.row.order.width)
        return load_vector(self._pointer(vector), 4)

    def prefetch(self, vector: Int32) -> None:
        if not self.strided:
            prefetch(self._pointer(vector))

    def _pointer(self, vector: Int32) -> cute.Pointer:
        return global_pointer(Uint32, self.body + Int64(Uint32(vector)) * 16)

    @cute.jit
    def loose_entry(self, thread: Int32) -> Uint64:
        """The entry of this thread's loose element. Its key is `NO_KEY` if the thread has none."""
        index = choose(
            thread < self.head, thread, thread + self.vectors * self.row.order.per_vector
        )
        key = Uint32(NO_KEY)
        if index < self.row.length:
            key = self.row.order.key(self.row.bits(index))
        return self.entry(key, index)

    def entry(self, key: Uint32, index: Int32) -> Uint64:
        """Packs the key into the high word and the index into the low, so one compare orders both.

        The index is shifted to the top of its word, so that radix selection wastes no round on
        leading zeros.
        """
        return join(key, Uint32(index) << self.index_shift)

    def group_entry(self, key: Uint32, group: Int32) -> Uint64:
        """Like `entry`, for a group and its best key."""
        return join(key, Uint32(group) << cute.arch.clz(self.groups))

    def element_bound(self, group_bound: Uint64) -> Uint64:
        """Converts a bound on groups to one on elements, which each passing group's best passes."""
        group = Int32(Uint32(group_bound) >> cute.arch.clz(self.groups))
        end = cutlass.min(self.first_index((group + 1) << self.group_bits), self.row.length)
        return self.entry(high_word(group_bound), end - 1)

    def unpack(self, entry: Uint64) -> tuple[Uint32, Int32]:
        return high_word(entry), Int32(Uint32(entry) >> self.index_shift)


@cute.jit
def summarise_tile(row: GroupedRow, tile: Int32, lane: Int32, bests: cute.Pointer) -> Uint32:
    """A warp reads `LOADS` vectors per lane, and stores their groups' best keys.

    Returns the best key that this lane read itself.
    """
    first = tile * (LOADS * warp.WARP) + lane
    vectors = [first + i * warp.WARP for i in range(LOADS)]
    # Past the end, the last vector is read again, which changes no group's best.
    loaded = [row.words(cutlass.min(vector, row.vectors - 1)) for vector in vectors]
    keys = [row.row.order.best_key(words) for words in loaded]
    own = cutlass.min(keys)

    for step in cutlass.range(cutlass.min(row.group_bits, 5), unroll=1):
        keys = [cutlass.min(key, warp.from_partner(key, 1 << step)) for key in keys]
    for level in cutlass.range_constexpr(LOADS.bit_length() - 1):
        if row.group_bits > 5 + level:
            keys = [cutlass.min(keys[i], keys[i | 1 << level]) for i in range(LOADS)]

    within_group = (1 << row.group_bits) - 1
    for i in cutlass.range_constexpr(LOADS):
        slot = as_array(bests + (vectors[i] >> row.group_bits))
        if ((vectors[i] & within_group) == 0) & (vectors[i] < row.vectors):
            slot[0] = keys[i]
    return own
