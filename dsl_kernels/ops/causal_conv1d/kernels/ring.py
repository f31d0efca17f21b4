"""A thread's next tiles of tokens, on their way to slots of shared memory that only it touches."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.memory import load_vector, shared_pointer
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.policy.causal_conv1d.arguments import THREADS, TILE
from dsl_kernels.policy.strided import VECTOR_BYTES

STAGES = 3
"""The tile in use, and those in flight."""


def ring_bytes(sizes: Sequence[int]) -> int:
    return STAGES * TILE * THREADS * sum(sizes)


@dataclass(frozen=True)
class Track:
    """The `size` bytes that a thread takes from each token of a tensor."""

    address: Int64
    stride: Int32
    size: int

    def at(self, token: Int32) -> Int64:
        return self.address + Int64(token) * Int64(self.stride)


@dataclass(frozen=True)
class Ring:
    tracks: tuple[Track, ...]
    """Those with the largest size come first, which keeps every slot aligned."""
    first: Int32
    stop: Int32
    """Tokens from here on read as 0, and so do those before token 0."""

    def tiles(self, stop: Int32) -> Int32:
        """How many tiles reach token `stop`."""
        return Int32(Uint32(stop - self.first + (TILE - 1)) // TILE)

    def tokens(self, tile: Int32) -> list[Int32]:
        return [self.first + tile * TILE + step for step in range(TILE)]

    def start(self) -> None:
        for tile in range(STAGES - 1):
            self._request(Int32(tile))

    def take(self, tile: Int32) -> list[list[Words]]:
        """For each of the tile's tokens, its words in each track. Tiles are taken in order."""
        self._request(tile + (STAGES - 1))
        cute.arch.cp_async_wait_group(STAGES - 1)
        return [
            [load_vector(slot, track.size // 4) for track, slot in self._slots(tile, step)]
            for step in range(TILE)
        ]

    def finish(self) -> None:
        cute.arch.cp_async_wait_group(0)

    def _request(self, tile: Int32) -> None:
        for step, token in enumerate(self.tokens(tile)):
            for track, slot in self._slots(tile, step):
                level = "cg" if track.size == VECTOR_BYTES else "ca"  # Only 16 bytes can bypass L1.
                cute.arch.inline_ptx(
                    "{ .reg .pred zero; setp.ge.u32 zero, {$r2}, {$r3};"
                    f"cp.async.{level}.shared.global [{{$r0}}], [{{$r1}}], {track.size}, zero; }}",
                    read_only_args=[Int32(slot.toint()), track.at(token), token, self.stop],
                )
        cute.arch.cp_async_commit_group()

    def _slots(self, tile: Int32, step: int) -> list[tuple[Track, cute.Pointer]]:
        """Neighbouring threads' slots lie side by side."""
        words, thread = [track.size // 4 for track in self.tracks], cute.arch.thread_idx()[0]
        line = Int32(Uint32(tile) % STAGES) * TILE + step
        start = shared_pointer(Uint32) + line * (sum(words) * THREADS)
        return [
            (track, start + sum(words[:i]) * THREADS + thread * words[i])
            for i, track in enumerate(self.tracks)
        ]
