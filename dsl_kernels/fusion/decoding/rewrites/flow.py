"""Which instruction makes each memory of a program, which read it, and edits to be made."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dsl_kernels import Op
from dsl_kernels.fusion.decoding.program import Instruction, Memory, Operand, Program
from dsl_kernels.fusion.decoding.scribe import function_of
from dsl_kernels.fusion.patterns import is_served
from dsl_kernels.ops.norm import general_rms
from dsl_kernels.policy.strided import dense_strides


class Norm(NamedTuple):
    """An RMS norm over the last dimension."""

    x: Operand
    result: Operand
    weight: Operand | None
    eps: float
    offset: float


class Flow:
    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device = program, device
        self.place = {each: place for place, each in enumerate(program.instructions)}
        self._makers = {memory: each for each in self.place for memory in each.makes}
        self.readers = defaultdict[Memory, list[Any]](list)
        """The instructions that read or write each memory, and None if it is a result."""
        for each in self.place:
            for memory in dict.fromkeys(each.reads):
                self.readers[memory].append(each)
        for result in program.results:
            self.readers[result.memory].append(None)
        self.edits: dict[Instruction, list[Instruction]] = {}
        """What takes each instruction's place. One that is left with no reader goes by itself."""

    def named(self, name: str) -> list[Instruction]:
        return [each for each in self.place if each.name == name]

    def maker(self, operand: Operand, name: str) -> Instruction | None:
        """The instruction of this name whose result the operand is in, if nothing changes that."""
        found = self._makers.get(operand.memory)
        return found if found and found.name == name and not operand.memory.is_written else None

    def only_reader(self, operand: Operand) -> Instruction | None:
        readers = self.readers[operand.memory]
        return readers[0] if len(readers) == 1 and not operand.memory.is_written else None

    def norm(self, operand: Operand) -> Norm | None:
        """The norm whose result the operand is in."""
        if found := self.maker(operand, general_rms.OP.name):
            x, shape, weight, eps, offset = found.args[:5]
        elif found := self.maker(operand, "aten::rms_norm"):
            (x, shape, weight, eps), offset = found.first_args(4), 0.0
        else:
            return None
        result: Any = found.results[0]
        is_plain = len(shape) == 1 and eps is not None and x.dtype is result.dtype
        return Norm(x, result, weight, eps, offset) if is_plain and is_settled(x, weight) else None

    def call(self, op: Op, args: Sequence[Any], results: Sequence[Operand]) -> Instruction | None:
        """A call of one of our ops, if the policy has a kernel for it."""
        examples = [each.example() if type(each) is Operand else each for each in args]
        if not is_served(op, op.describe(*examples), self._device):
            return None
        return Instruction(op.name, function_of(op), tuple(args), results)

    def edited(self) -> Program:
        instructions = [new for each in self.place for new in self.edits.get(each, [each])]
        return Program(instructions, self._program.results)


def is_settled(*operands: Operand | None) -> bool:
    """Whether nothing changes these, so that a later instruction may read them."""
    return not any(each and each.memory.is_written for each in operands)


def is_dense(operand: Operand) -> bool:
    wanted = dense_strides(operand.shape)
    return all(
        n == 1 or a == b for n, a, b in zip(operand.shape, operand.strides, wanted, strict=True)
    )


def covers(view: Operand, whole: Operand) -> bool:
    """Whether the two are the same elements in the same order, whatever their shapes."""
    is_same = (view.memory, view.dtype, view.offset) == (whole.memory, whole.dtype, whole.offset)
    is_whole = math.prod(view.shape) == math.prod(whole.shape)
    return is_same and is_whole and is_dense(view) and is_dense(whole)


def reshaped(dense: Operand, shape: Sequence[int]) -> Operand:
    return replace(dense, shape=tuple(shape), strides=tuple(dense_strides(shape)))
