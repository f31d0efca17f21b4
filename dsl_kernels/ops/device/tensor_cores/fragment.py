"""Accumulator fragments: a thread's part of a 16-row tile, as `mma.sync` and `wgmma` lay it out.

Four neighbouring lanes, a *quad*, share two rows that are eight apart. Of every eight columns,
each of those lanes holds two. A fragment is a flat tensor of floats.
"""

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose

ITEM_SIZE = 2
"""The bytes of an operand's element."""


def empty(columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor(columns // 2, Float32)


def zeros(columns: int) -> cute.Tensor:
    fragment = empty(columns)
    fragment.fill(0.0)
    return fragment


def copy_of(fragment: cute.Tensor) -> cute.Tensor:
    copy = cute.make_fragment_like(fragment)
    copy.store(fragment.load())
    return copy


def row_of(position: int) -> int:
    """0 for the upper of the thread's two rows, and 1 for the lower."""
    return position >> 1 & 1


def column_of(position: int) -> int:
    """Returns the column of a fragment position, relative to the thread's first column."""
    return (position >> 2) * 8 + (position & 1)


def first_column(lane: Int32) -> Int32:
    return 2 * (lane & 3)


def first_row(thread: Int32) -> Int32:
    """Returns the thread's upper row. Warp i holds the 16 rows from row 16 * i."""
    return (thread >> 5) * 16 + ((thread & 31) >> 2)


def values_in(fragment: cute.Tensor, row: int) -> list[Float32]:
    return [fragment[i] for i in range(cute.size(fragment)) if row_of(i) == row]


def scale_rows(fragment: cute.Tensor, factors: list[Float32]) -> None:
    for position in range(cute.size(fragment)):
        fragment[position] *= factors[row_of(position)]


def rounded(fragment: cute.Tensor, dtype: type[cutlass.Numeric]) -> list[Uint32]:
    """Returns the values rounded to a 16-bit type, packed two per word."""
    return words_of(narrowed(fragment, dtype))


def narrowed(fragment: cute.Tensor, dtype: type[cutlass.Numeric]) -> cute.Tensor:
    narrow = cute.make_fragment_like(fragment, dtype)
    narrow.store(fragment.load().to(dtype))
    return narrow


def load_matrices(address: Int32, transposed: bool) -> list[Uint32]:
    """Loads four 8 x 8 matrices from shared memory. Each lane gives the address of one row."""
    return list(
        cute.arch.inline_ptx(
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16 "
            "{ {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}];",
            write_only_types=[Uint32] * 4,
            read_only_args=[address],
        )
    )


def store_matrices(address: Int32, words: list[Uint32]) -> None:
    """The inverse of `load_matrices`. It needs sm_90."""
    cute.arch.inline_ptx(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
        read_only_args=[address, *words],
    )


def words_of(narrow: cute.Tensor) -> list[Uint32]:
    words = cute.recast_tensor(narrow, Uint32)
    return [Uint32(words[i]) for i in range(cute.size(words))]


def in_runs(
    fragment: cute.Tensor, dtype: type[cutlass.Numeric], lane: Int32
) -> list[list[list[Uint32]]]:
    """Returns, for each of the two rows, runs of eight rounded values that one store can write.

    The lanes of a quad exchange words until lane i has columns 8i to 8i + 7 of every 32.
    """
    words = rounded(fragment, dtype)
    rows = [words[row::2] for row in range(2)]
    return [
        [transposed_in_quad(own[i : i + 4], lane) for i in range(0, len(own), 4)] for own in rows
    ]


def runs_across(words: list[Uint32], lane: Int32) -> list[Uint32]:
    """Turns four words of a 16-bit fragment, which cover 16 columns, into a run of its transpose.

    The run holds eight rows of one column. `run_origin` says where it starts.
    """
    return transposed_in_quad([_transposed_matrix(word) for word in words], lane)


def from_runs_across(words: list[Uint32], lane: Int32) -> list[Uint32]:
    """The inverse of `runs_across`."""
    return [_transposed_matrix(word) for word in transposed_in_quad(words, lane)]


def run_origin(lane: Int32) -> tuple[Int32, Int32]:
    """Returns the row and column where a lane's run starts, relative to its fragment's origin."""
    return 8 * (lane & 1) - (lane >> 2), 4 * (lane & 2) + (lane >> 2) - first_column(lane)


def _transposed_matrix(word: Uint32) -> Uint32:
    """The warp transposes the 8 x 8 matrix of which each lane has two elements."""
    return cute.arch.inline_ptx(
        "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};",
        write_only_types=[Uint32],
        read_only_args=[word],
    )


def transposed_in_quad(words: list[Uint32], lane: Int32) -> list[Uint32]:
    """Transposes 4 x 4 words within a quad: lane i gets word i of every lane."""
    words = list(words)
    for flip in (1, 2):
        upper = (lane & flip) != 0
        for low in (0, 3 - flip):
            high = low + flip
            received = warp.from_partner(choose(upper, words[low], words[high]), flip)
            words[low] = choose(upper, received, words[low])
            words[high] = choose(upper, words[high], received)
    return words
