"""A warpgroup inverts I - N, where N is 64 x 64 and zero on and above its diagonal.

Each warp inverts one 16 x 16 block of the diagonal, by substitution in float32. It then finds its
16 rows of T from T = I + T @ N, block by block from the right. Repeated keys make those sums cancel
heavily, so each operand is the sum of two bfloat16 matrices, which gives it 16 bits.
"""

from dataclasses import dataclass

from cutlass import BFloat16, Float32, Int32, Uint8, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels.gates import below_diagonal
from dsl_kernels.ops.delta_rule.kernels.tiles import columns_of, fragment_of, shared_at
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import load_vector, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment, mma
from dsl_kernels.ops.device.tensor_cores.mma import STEP
from dsl_kernels.ops.device.tensor_cores.storage import array_field
from dsl_kernels.policy.delta_rule.arguments import CHUNK

_TILE_BYTES = CHUNK * mma.row_bytes(CHUNK)


@dataclass(frozen=True)
class Inverter:
    """Shared memory holds N's high and low parts, and then its diagonal blocks in float32."""

    address: Int32
    thread: Int32

    @staticmethod
    def field() -> object:
        return array_field(Uint8, 2 * _TILE_BYTES + 4 * CHUNK * STEP)

    def invert(self, n: cute.Tensor) -> cute.Tensor:
        for tile, words in zip(self._tiles(self._top, 0), _split(n), strict=True):
            tile.store(self._lane, words)
        self._post_diagonal(n)
        cute.arch.sync_warp()
        self._replace_diagonal(self._substitute())
        cute.arch.sync_threads()

        ones = [below_diagonal(i, self.thread) == 0 for i in range(cute.size(n))]
        sums = fragment_of([choose(each, Float32(1.0), 0.0) for each in ones], Float32)
        inverse = fragment.zeros(CHUNK)
        for first in reversed(range(0, CHUNK, STEP)):
            block = columns_of(inverse, first, STEP)
            self._add_product(block, columns_of(sums, first, STEP), first, first)
            if first:
                self._add_product(columns_of(sums, 0, first), block, first, 0)
        return inverse

    @property
    def _lane(self) -> Int32:
        return self.thread & 31

    @property
    def _top(self) -> Int32:
        return (self.thread >> 5) * STEP

    @property
    def _diagonal(self) -> cute.Pointer:
        return shared_at(Float32, self.address + 2 * _TILE_BYTES + self._top * (4 * STEP))

    def _tiles(self, row: Int32 | int, column: Int32 | int) -> list[mma.Tile]:
        corner = mma.Tile(self.address, CHUNK).at(row, column)
        return [mma.Tile(corner + part * _TILE_BYTES, CHUNK) for part in range(2)]

    def _post_diagonal(self, n: cute.Tensor) -> None:
        block = [Float32(n[i]) for i in range(STEP // 2)]
        for first in range(STEP, CHUNK, STEP):
            block = [choose(self._top == first, n[first // 2 + i], x) for i, x in enumerate(block)]
        corner = self._diagonal + (self._lane >> 2) * STEP + fragment.first_column(self._lane)
        for i in range(0, len(block), 2):
            offset = 8 * fragment.row_of(i) * STEP + fragment.column_of(i)
            store_vector(corner + offset, block[i : i + 2])

    def _substitute(self) -> list[Float32]:
        """Lanes i and i + 16 both return row i of the diagonal block's inverse."""
        row = [choose((self._lane & 15) == i, Float32(1.0), 0.0) for i in range(STEP)]
        for last in reversed(range(1, STEP)):
            for first in range(0, last, 4):
                below = load_vector(self._diagonal + (last * STEP + first), 4)
                for column in range(first, min(first + 4, last)):
                    row[column] += row[last] * below[column - first]
        return row

    def _replace_diagonal(self, row: list[Float32]) -> None:
        """The first 16 lanes store their row's high part, and the others its low part."""
        is_high = self._lane < STEP
        parts = _split(fragment_of(row, Float32))
        words = [choose(is_high, high, low) for high, low in zip(*parts, strict=True)]
        high, low = self._tiles(self._top + (self._lane & 15), self._top)
        start = shared_at(Uint32, choose(is_high, high.address, low.address))
        for first in 0, 4:
            store_vector(start + first, words[first : first + 4])

    def _add_product(self, into: cute.Tensor, left: cute.Tensor, row: int, column: int) -> None:
        (high, low), (right_high, right_low) = _split(left), self._tiles(row, column)
        for words, tile in (low, right_high), (high, right_low), (high, right_high):
            mma.add_product(BFloat16, into, words, tile, self._lane)


def _split(values: cute.Tensor) -> tuple[list[Uint32], list[Uint32]]:
    high, rest = fragment.narrowed(values, BFloat16), cute.make_fragment_like(values)
    rest.store(values.load() - high.load().to(Float32))
    return fragment.words_of(high), fragment.rounded(rest, BFloat16)
