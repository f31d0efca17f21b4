"""Encodes a launch record as moves, the instructions of the stack machine in `moves.h`."""

from __future__ import annotations

import enum
import operator
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dsl_kernels.runtime.launch_record import Buffer, LaunchRecord
from dsl_kernels.runtime.native.traced_calls import TracedTensor
from dsl_kernels.runtime.native.tracing import Trace, TracedInt


class Move(enum.IntEnum):
    """In the order of `moves.h`, which says what each does."""

    INTEGER = 0
    BOOL = enum.auto()
    FLOAT = enum.auto()
    INPUT = enum.auto()
    BUFFER = enum.auto()
    STREAM = enum.auto()
    TUPLE = enum.auto()
    ALLOCATE = enum.auto()
    NO_BUFFER = enum.auto()


@dataclass(frozen=True)
class NativeLaunch:
    record: LaunchRecord
    kernel: Any
    device: torch.device

    def moves(
        self, trace: Trace | None, scalar_type: Callable[[torch.dtype], int]
    ) -> list[tuple[int, int]]:
        """The record as (move, operand) pairs.

        With a trace, each integer is given as its register, which may add constants to the trace.
        Raises TypeError for an argument that no move can express.
        """
        operand = trace.register if trace else operator.index
        results = self.record.results
        if any(results.count(each) > 1 for each in results if each):
            raise TypeError("a launch record gives one buffer as two results")
        scratch = (each for each in _buffers(self.record.arguments) if each not in results)
        buffers = [*results, *dict.fromkeys(scratch)]

        def allocation(buffer: Buffer | None) -> Iterator[tuple[int, int]]:
            if buffer is None:
                yield Move.NO_BUFFER, 0
                return
            if len(buffer.shape) != len(buffer.strides):
                raise TypeError("a buffer's shape and strides differ in length")
            for number in *buffer.shape, *buffer.strides, len(buffer.shape):
                yield Move.INTEGER, operand(number)
            yield Move.ALLOCATE, scalar_type(buffer.dtype)

        def argument(value: Any) -> Iterator[tuple[int, int]]:
            match value:
                case bool():
                    yield Move.BOOL, value
                case int() | TracedInt():
                    yield Move.INTEGER, operand(value)
                case float():
                    yield Move.FLOAT, struct.unpack("q", struct.pack("d", value))[0]
                case TracedTensor():
                    yield Move.INPUT, value.position
                case Buffer():
                    yield Move.BUFFER, buffers.index(value)
                case LaunchRecord.STREAM:
                    yield Move.STREAM, 0
                case tuple():
                    yield from (move for item in value for move in argument(item))
                    yield Move.TUPLE, len(value)
                case _:
                    raise TypeError(f"a launch record cannot pass a {type(value).__name__}")

        parts = *map(allocation, buffers), *map(argument, self.record.arguments)
        return [move for part in parts for move in part]


def _buffers(arguments: Any) -> Iterator[Buffer]:
    for value in arguments:
        if isinstance(value, Buffer):
            yield value
        elif isinstance(value, tuple):
            yield from _buffers(value)
