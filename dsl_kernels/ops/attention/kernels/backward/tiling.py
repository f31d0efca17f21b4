"""How a step's products are divided between the two consumer warpgroups.

Scores are computed transposed, with a row per key and a column per query. Up to head size 128 each
warpgroup has 64 keys of its own, so that P and dS feed the dV and dK products straight from
registers. Wider heads leave registers for only 64 keys in all. The warpgroups then split the scores
by queries, split dK and dV by columns, and exchange P and dS through shared memory.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.tensor_cores.wgmma import ROWS, WARPGROUP
from dsl_kernels.policy.attention.backward_arguments import dq_shares

CONSUMER_THREADS = 2 * WARPGROUP


class Corner(NamedTuple):
    """Where in a tile a thread's fragment of scores starts."""

    key: Int32
    query: Int32


@dataclass(frozen=True)
class Tiling:
    variant: Variant

    @property
    def is_wide(self) -> bool:
        return self.variant.key_tile == ROWS

    @property
    def score_columns(self) -> int:
        """The queries in a warpgroup's scores."""
        return self.variant.query_tile // (2 if self.is_wide else 1)

    @property
    def gradient_columns(self) -> int:
        """The columns of a warpgroup's dK and dV."""
        return self.variant.width // (2 if self.is_wide else 1)

    @property
    def dq_shares(self) -> int:
        """The number of column slices of a dQ tile. With 1, the warpgroups take turns by step."""
        return dq_shares(self.variant.width)

    @property
    def dq_chunks(self) -> int:
        """A share of 128 columns passes through shared memory in two halves."""
        return 2 if self.variant.width // self.dq_shares > 96 else 1

    @property
    def dq_columns(self) -> int:
        """The columns of a chunk."""
        return self.variant.width // (self.dq_shares * self.dq_chunks)

    def corner(self, thread: Int32) -> Corner:
        """`thread` is counted over both warpgroups."""
        column = fragment.first_column(thread)
        if not self.is_wide:
            return Corner(fragment.first_row(thread), column)
        key = fragment.first_row(thread & (WARPGROUP - 1))
        return Corner(key, (thread >> 7) * self.score_columns + column)

    def bit_of(self, position: int) -> int:
        """Returns the bit, in the thread's visibility word, of the score at a fragment position."""
        column = fragment.column_of(position)
        return (column & 31) + 2 * fragment.row_of(position) + 4 * (column >> 5)
