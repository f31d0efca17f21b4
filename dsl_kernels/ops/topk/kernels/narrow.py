"""Radix selection over a moving window, to find a bound that k or slightly more entries pass."""

from typing import NamedTuple, Protocol

from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import choose, join
from dsl_kernels.ops.device.histogram import Window
from dsl_kernels.ops.device.memory import load_vector
from dsl_kernels.ops.topk.kernels.workspace import Workspace

# A round settles at least 7 of an entry's 64 bits, so this limit is reached only if the input is
# being written while we read it. The result is then garbage, but the kernel still ends.
_MOST_ROUNDS = 12


def first_with(key: Uint32) -> Uint64:
    return join(key, Uint32(0))


def last_with(key: Uint32) -> Uint64:
    return join(key, Uint32(0xFFFFFFFF))


class Search(NamedTuple):
    """No entry is below `low`, and at least k entries pass `ceiling`.

    The first round searches from `low` to `guess`.
    """

    low: Uint64
    guess: Uint64
    ceiling: Uint64


class Entries(Protocol):
    def tally(self, window: Window) -> None:
        """The block calls `window.tally` once for each entry."""


@cute.jit
def narrow(entries: Entries, search: Search, k: Int32, room: Int32, space: Workspace) -> Uint64:
    """A bound that at least `k` and at most `room` of the entries pass.

    Entries are distinct, so ties among keys only cost further rounds. The bins start and end clear.
    """
    low, high, ceiling = search
    below = Int32(0)
    rounds = Int32(_MOST_ROUNDS)
    while rounds > 0:
        window = Window.over(low, high, space)
        entries.tally(window)
        cute.arch.sync_threads()
        total = space.find_cut(k - below)
        rounds -= 1
        if below + total < k:
            below += total
            low, high = high + Uint64(1), ceiling
        else:
            cut = load_vector(space.cut, 4)
            low, high = window.start_of(cut[0]), window.end_of(cut[0])
            rounds = choose(below + cut[2] > room, rounds, 0)
            below += cut[1]
    return high
