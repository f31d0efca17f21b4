"""Where sequences and their chunks lie, among the tokens and in scratch memory.

Each chunk has a *slot* in scratch memory. Packed sequence n starts at slot `offset // 64 + n`,
which leaves room for every chunk and needs no table. Some slots stay empty.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint16, cute

from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.policy.delta_rule.arguments import CHUNK, Problem


class Span(NamedTuple):
    """Consecutive tokens in one row of the batch: a sequence, or one of its chunks."""

    batch: Int32
    start: Int32
    length: Int32
    slot: Int32

    @property
    def chunks(self) -> Int32:
        return (self.length + (CHUNK - 1)) // CHUNK

    def chunk(self, number: Int32) -> "Span":
        """Past the sequence's end, the chunk's length is 0 or less."""
        before = number * CHUNK
        length = cutlass.min(self.length - before, CHUNK)
        return Span(self.batch, self.start + before, length, self.slot + number)

    def place(self, problem: Problem, token: Int32, head: Int32) -> Int64:
        """A token's index in a contiguous tensor of [batch, length, heads]."""
        row = Int64(self.batch) * Int64(problem.length) + Int64(self.start + token)
        return row * Int64(problem.heads) + Int64(head)

    def record(self, problem: Problem, head: Int32) -> Int32:
        """A chunk's index in scratch memory."""
        return self.slot * problem.heads + head


def key_head(problem: Problem, head: Int32) -> Int32:
    return head // (problem.heads // problem.key_heads)


@cute.jit
def sequence_at(problem: Problem, number: Int32) -> Span:
    batch, start, length = number, Int32(0), problem.length
    slot = number * tile_count(problem.length, CHUNK)
    if problem.offsets != 0:
        batch, start = Int32(0), _offset(problem, number)
        length = cutlass.max(_offset(problem, number + 1) - start, 0)
        slot = start // CHUNK + number
    return Span(batch, start, length, slot)


@cute.jit
def chunk_in(problem: Problem, slot: Int32) -> Span:
    """An empty slot's chunk has a length of 0 or less."""
    number = split_index(slot, tile_count(problem.length, CHUNK))[1]
    if problem.offsets != 0:
        number, beyond = Int32(0), problem.sequences
        while number + 1 < beyond:
            middle = (number + beyond) >> 1
            if _offset(problem, middle) // CHUNK + middle <= slot:
                number = middle
            else:
                beyond = middle
    sequence = sequence_at(problem, number)
    batch, start, length, _ = sequence.chunk(slot - sequence.slot)
    if slot < sequence.slot:
        length = Int32(0)
    return Span(batch, start, length, slot)


@cute.jit
def clear_padding(problem: Problem, slot: Int32, head: Int32, into: Int64, halves: Int32) -> None:
    """Zeroes the rows of a contiguous result that are in no packed sequence.

    A row has `halves` 16-bit items. Each slot's block sees to the 64 tokens of its number.
    """
    if problem.offsets != 0:
        first, last = _offset(problem, Int32(0)), _offset(problem, problem.sequences)
        tokens = Span(Int32(0), Int32(0), problem.length, Int32(0)).chunk(slot)
        if (tokens.start < first) | (tokens.start + tokens.length > last):
            items = as_array(global_pointer(Uint16, into))
            thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
            for index in cutlass.range(thread, tokens.length * halves, threads, unroll=1):
                item, token = split_index(index, halves)
                if (tokens.start + token < first) | (tokens.start + token >= last):
                    items[tokens.place(problem, token, head) * Int64(halves) + item] = Uint16(0)


def _offset(problem: Problem, number: Int32) -> Int32:
    """An item of `cu_seqlens`, clamped so that no value can lead outside the tensors."""
    offsets = as_array(global_pointer(Int32, problem.offsets))
    offset = Int32(offsets[Int64(number) * Int64(problem.offset_words)])
    return cutlass.min(cutlass.max(offset, 0), problem.length)
