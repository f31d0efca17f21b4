"""Encodes a launch record as moves, the instructions of the stack machine in `moves.h`."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dsl_kernels.runtime.launch_record import Buffer, Computed, Gradient, LaunchRecord, Spare
from dsl_kernels.runtime.records.node import Edges, leaves
from dsl_kernels.runtime.records.traced_calls import TracedTensor
from dsl_kernels.runtime.records.tracing import Trace, TracedFloat, TracedInt, bits_of

Moves = Iterator[tuple[int, int]]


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
    PASSED_FLOAT = enum.auto()
    NONE = enum.auto()
    TEXT = enum.auto()
    KEPT = enum.auto()
    SPARE = enum.auto()
    GRADIENT = enum.auto()
    BACKWARD = enum.auto()
    RESULT = enum.auto()
    OUTPUT = enum.auto()
    STANDS_FOR = enum.auto()


class Origin(enum.IntEnum):
    """In the order of `launch.h`."""

    NEW = 0
    COPY_OF_INPUT = enum.auto()
    COPY_OF_BUFFER = enum.auto()
    INPUT = enum.auto()


class NativeLaunch(NamedTuple):
    record: LaunchRecord
    kernel: Any
    device: torch.device
    backward: int | None = None
    """The address of the `Backward` in C++ that the record's gradients call."""


def tensors_made(record: LaunchRecord) -> list[Any]:
    """The record's results, with None for an absent one, and then the others that it makes."""
    kept = record.gradients.arguments if record.gradients else ()
    named = [*leaves((record.results, record.arguments, kept))]
    named += [each.source for each in named if isinstance(each, Buffer)]
    others = (each for each in named if isinstance(each, (Buffer, Computed)))
    return [*record.results, *(x for x in dict.fromkeys(others) if x not in record.results)]


def needs_python(record: LaunchRecord) -> bool:
    return any(isinstance(each, Computed) for each in tensors_made(record))


class Encoding:
    """A record as rows of integers. Each method raises TypeError for what no move can express.

    With a trace, each integer is given as its register, which may add constants to the trace.
    """

    def __init__(
        self, record: LaunchRecord, trace: Trace | None, scalar_type: Callable[[torch.dtype], int]
    ) -> None:
        if any(record.results.count(each) > 1 for each in record.results if each):
            raise TypeError("a launch record gives one buffer as two results")
        self._record, self._scalar_type = record, scalar_type
        self._operand: Callable[[Any], int] = trace.register if trace else operator.index
        self._buffers = tensors_made(record)

    def moves(self) -> list[tuple[int, int]]:
        parts = *map(self._allocation, self._buffers), *map(self._argument, self._record.arguments)
        return [move for part in parts for move in part]

    def origins(self) -> list[tuple[int, int, int]]:
        return [*map(self._origin, self._buffers)]

    def recipe(self, backward: int | None) -> list[tuple[int, int]]:
        """The moves of the autograd node, if the record has one."""
        if (gradients := self._record.gradients) is None:
            return []
        if backward is None:
            raise TypeError("a native node needs a backward op that has a schema")
        edges = Edges.of(gradients)
        moves = [move for each in gradients.arguments for move in self._kept(each, edges)]
        moves.append((Move.BACKWARD, backward))
        for place, tensor in edges.inputs.items():
            moves += (Move.INPUT, tensor.position), (Move.RESULT, place)
        for place, output in enumerate(edges.outputs):
            moves.append((Move.OUTPUT, self._place(output)))
            if place in edges.stand_for:
                moves.append((Move.STANDS_FOR, list(edges.inputs).index(edges.stand_for[place])))
        return moves

    def _allocation(self, buffer: Buffer | None) -> Moves:
        if buffer is None:
            yield Move.NO_BUFFER, 0
            return
        if not isinstance(buffer, Buffer) or len(buffer.shape) != len(buffer.strides):
            raise TypeError("a result is not a buffer, or its shape and strides differ in length")
        for number in *buffer.shape, *buffer.strides, len(buffer.shape):
            yield Move.INTEGER, self._operand(number)
        yield Move.ALLOCATE, self._scalar_type(buffer.dtype)

    def _origin(self, buffer: Buffer | None) -> tuple[int, int, int]:
        if buffer and buffer.into is not None:
            return Origin.INPUT, buffer.into.position, sum(1 << x.position for x in buffer.may_be)
        if buffer is None or buffer.source is None:
            return Origin.NEW, 0, 0
        if isinstance(buffer.source, TracedTensor):
            return Origin.COPY_OF_INPUT, buffer.source.position, 0
        if not isinstance(buffer.source.source, TracedTensor | None):
            raise TypeError("a launch record copies a buffer that is itself filled afterwards")
        return Origin.COPY_OF_BUFFER, self._buffers.index(buffer.source), 0

    def _argument(self, value: Any) -> Moves:
        match value:
            case TracedTensor():
                yield Move.INPUT, value.position
            case Buffer():
                yield Move.BUFFER, self._buffers.index(value)
            case tuple():
                yield from (move for item in value for move in self._argument(item))
                yield Move.TUPLE, len(value)
            case _ if value is LaunchRecord.STREAM:
                yield Move.STREAM, 0
            case _:
                yield self._number(0 if value is None else value)

    def _kept(self, value: Any, edges: Edges) -> Moves:
        match value:
            case None:
                yield Move.NONE, 0
            case TracedTensor() | Buffer():
                yield Move.KEPT, self._place(value)
            case Spare():
                yield Move.SPARE, self._place(value.buffer)
            case Gradient():
                yield Move.GRADIENT, edges.outputs.index(value.result)
            case tuple() | list() | str():
                items = value.encode() if isinstance(value, str) else value
                yield from ((Move.INTEGER, self._operand(item)) for item in items)
                yield Move.TEXT if isinstance(value, str) else Move.TUPLE, len(items)
            case torch.dtype():
                yield self._number(self._scalar_type(value))
            case _:
                yield self._number(value)

    def _number(self, value: Any) -> tuple[int, int]:
        match value:
            case bool():
                return Move.BOOL, value
            case int() | TracedInt():
                return Move.INTEGER, self._operand(value)
            case float():
                return Move.FLOAT, bits_of(value)
            case TracedFloat():
                return Move.PASSED_FLOAT, value.bits.register
        raise TypeError(f"a launch record cannot pass a {type(value).__name__}")

    def _place(self, tensor: Any) -> int:
        """As `Launched` in `node.h` counts."""
        is_input = isinstance(tensor, TracedTensor)
        place: int = tensor.position if is_input else ~self._buffers.index(tensor)
        return place
