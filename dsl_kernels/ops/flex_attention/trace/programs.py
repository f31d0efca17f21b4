"""A replayed function as a kernel takes it, with its integers as narrow as a call allows."""

from __future__ import annotations

from typing import Any, NamedTuple

from dsl_kernels.ops.flex_attention.trace.replay import RESULT, Replay, StepError
from dsl_kernels.ops.flex_attention.trace.tape import Tape
from dsl_kernels.ops.flex_attention.trace.values import Reader
from dsl_kernels.policy.expression import (
    DIVISOR,
    FLOATS,
    Expression,
    ExpressionError,
    divisor_scalars,
)
from dsl_kernels.policy.expression import cost as expression_cost
from dsl_kernels.policy.expression.narrowing import narrowed
from dsl_kernels.policy.expression.ranges import Range
from dsl_kernels.policy.expression.text import write

Packer = Reader[tuple[Any, ...]]

_INDICES = ("b", "h", "q", "kv")
_MOST_PROGRAMS = 256


class Program(NamedTuple):
    text: str
    packers: tuple[Packer, ...]
    positions: tuple[int, ...]
    """Where the expression's tensors are among the tape's."""
    number_packers: tuple[Packer, ...]


class Programs:
    """The programs of one replay, by how many bits the call's sizes and integers have.

    Nearly all of those programs are the same, and so share a kernel.
    """

    def __init__(self, replay: Replay) -> None:
        self._expression = expression = Expression.of(replay.values[-1].at(()))
        self._packers, self._positions = replay.graph.packers, replay.graph.positions
        self._last_step = len(replay.values) - 1
        # A compiled function's indices are 32 bits already.
        self._narrows = replay.dtypes.indices.itemsize == 8
        numbers = (node for node in expression.arguments if node.op == "number")
        self._integers = {
            node: self._packers[node]
            for node in numbers
            if self._narrows and node.type not in FLOATS
        }
        self._known: dict[tuple[int, ...], Program] = {}

    def for_call(self, tape: Tape) -> Program:
        bits = tape.setting.bits if self._narrows else ()
        for pack in self._integers.values():
            number = pack(tape)[0]
            bits += (number.bit_length() if number > 0 else -number.bit_length(),)
        if not (program := self._known.get(bits)):
            if len(self._known) >= _MOST_PROGRAMS:
                self._known.clear()
            program = self._known[bits] = self._program(bits)
        return program

    def _program(self, bits: tuple[int, ...]) -> Program:
        expression, packers = self._expression, dict(self._packers)
        if self._narrows:
            limits = dict(zip(_INDICES, bits, strict=False))
            given = {x: (0, (1 << limits[x.op]) - 1) for x in expression.nodes if x.op in limits}
            given.update(zip(self._integers, map(_octave, bits[len(_INDICES) :]), strict=True))
            expression, originals = narrowed(expression, given)
            for number, original in originals.items():
                pack = packers[original]
                packers[number] = _as_divisor(pack) if number.type == DIVISOR else pack
        try:
            expression_cost.check([expression.result])
        except ExpressionError as error:
            raise StepError(self._last_step, RESULT, str(error)) from None
        return Program(
            write(expression),
            tuple(packers[node] for node in expression.arguments),
            tuple(self._positions[node] for node in expression.tensors),
            tuple(packers[node] for node in expression.arguments if node.op == "number"),
        )


def _octave(bits: int) -> Range:
    """The integers with this many bits, where negative `bits` stand for negative integers."""
    least, greatest = (1 << abs(bits)) >> 1, (1 << abs(bits)) - 1
    return (least, greatest) if bits > 0 else (-greatest, -least)


def _as_divisor(pack: Packer) -> Packer:
    return lambda tape: divisor_scalars(pack(tape)[0])
