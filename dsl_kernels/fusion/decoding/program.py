"""A decoding step as a list of ops over memory, which runs with none of the model's Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.runtime.records.writing import has_strides


class Refusal(Exception):
    """Why a step is not replayed. The message is the reason that `stats()` gives."""


class Passing(Refusal):
    """One that holds for this call only."""


@dataclass(eq=False, slots=True)
class Memory:
    """One allocation. A view is no instruction: it is another `Operand` in the same memory."""

    device: torch.device
    given: int | None = None
    """Its place among the tensors that the program is given, unless the program makes it."""
    is_written: bool = False
    """Whether an instruction changes it in place."""


@dataclass(frozen=True, slots=True)
class Operand:
    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, memory: Memory, tensor: Tensor) -> Operand:
        offset = int(tensor.storage_offset())
        return cls(memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def within(self, base: Tensor) -> Tensor:
        """The tensor itself, given any other in its memory."""
        if base.dtype is not self.dtype:
            place = base.untyped_storage(), self.offset, self.shape, self.strides
            return base.new_empty(0, dtype=self.dtype).set_(*place)
        return base.as_strided(self.shape, self.strides, self.offset)

    def example(self) -> Tensor:
        """A tensor like it, with no memory."""
        return self.within(torch.empty(1 << 40, dtype=self.dtype, device="meta"))

    def describes(self, tensor: Tensor) -> bool:
        is_like = tensor.shape == self.shape and tensor.dtype is self.dtype
        is_placed = is_like and tensor.storage_offset() == self.offset
        return bool(is_placed) and has_strides(self.shape, tensor.stride(), self.strides)


@dataclass(eq=False)
class Instruction:
    name: str
    """An overload's name such as `"aten::add.Tensor"`, or that of one of our ops."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    results: Sequence[Operand | None]
    """What it allocates, in the order of the tensors that it returns. Any other is None."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    writes: Sequence[Memory] = ()

    @functools.cached_property
    def reads(self) -> list[Memory]:
        return [each.memory for each in among((self.args, [*self.kwargs.values()]), Operand)]

    @functools.cached_property
    def makes(self) -> list[Memory]:
        return [each.memory for each in self.results if each]

    def first_args(self, count: int) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing defaults, which here are None."""
        return (*self.args, *[None] * count)[:count]

    @property
    def is_blank(self) -> bool:
        """Whether it only allocates."""
        return "empty" in self.name and self.name.startswith("aten::")


Held = dict[Memory, Tensor]


class Program:
    """What depends on no input runs once, in `prepare`. The rest runs for each token, in `run`."""

    def __init__(self, instructions: Iterable[Instruction], results: Sequence[Operand]) -> None:
        self.results = results
        self.instructions = _needed(list(instructions), results)
        self._once: list[Instruction] = []
        self._each_time: list[Instruction] = []
        constants = set[Memory]()
        for each in self.instructions:
            is_lasting = not (each.writes or any(made.is_written for made in each.makes))
            if is_lasting and not each.is_blank and constants.issuperset(each.reads):
                constants.update(each.makes)
                self._once.append(each)
            else:
                self._each_time.append(each)
        last_use = {memory: each for each in self._each_time for memory in each.makes + each.reads}
        self._spent: dict[Instruction, list[Memory]] = {each: [] for each in self._each_time}
        for memory in last_use.keys() - {each.memory for each in results}:
            self._spent[last_use[memory]].append(memory)

    def check_stays_on(self, device: torch.device) -> None:
        """A graph repeats only the device's work. A kernel takes a number on the host by value."""
        for each in self._each_time:
            operands = among((each.args, [*each.kwargs.values()]), Operand)
            tensors = [x.memory for x in operands if x.shape or "copy" in each.name]
            if any(x.device != device for x in (*tensors, *each.makes, *each.writes)):
                raise Refusal("the step computes on another device too")

    def prepare(self, given: Sequence[Tensor]) -> Held:
        read = {memory for each in self.instructions for memory in each.reads}
        read.update(each.memory for each in self.results)
        held = {memory: given[memory.given] for memory in read if memory.given is not None}
        for each in self._once:
            _execute(each, held)
        return held

    def run(self, prepared: Held, *, spoils_blanks: bool = False) -> list[Tensor]:
        """With `spoils_blanks`, memory that no instruction fills cannot be right by chance."""
        held = prepared.copy()
        for each, spent in self._spent.items():
            _execute(each, held)
            if spoils_blanks and each.is_blank:
                blank = held[each.makes[0]]
                blank.new_empty(0, dtype=torch.uint8).set_(blank.untyped_storage()).fill_(0xFF)
            for memory in spent:
                del held[memory]
        return [each.within(held[each.memory]) for each in self.results]


def among(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from among(each, kind)


def _needed(instructions: list[Instruction], results: Sequence[Operand]) -> list[Instruction]:
    """Those that a result, or a write to what is given, depends on. Assertions stay too."""
    wanted, needed = {each.memory for each in results}, []
    for each in reversed(instructions):
        is_lasting = any(memory.given is not None for memory in each.writes)
        changed = *each.makes, *each.writes
        if is_lasting or not changed or not wanted.isdisjoint(changed):
            wanted.update(each.reads)
            needed.append(each)
    return needed[::-1]


def _execute(instruction: Instruction, held: Held) -> None:
    kwargs = {name: _real(each, held) for name, each in instruction.kwargs.items()}
    found = instruction.function(*[_real(each, held) for each in instruction.args], **kwargs)
    for operand, tensor in zip(instruction.results, among(found, Tensor), strict=True):
        if operand is not None:
            if not operand.describes(tensor):
                raise Refusal(f"{instruction.name} laid its result out in another way")
            held[operand.memory] = tensor


def _real(value: Any, held: Held) -> Any:
    kind = type(value)
    if kind is Operand:
        return value.within(held[value.memory])
    return [_real(each, held) for each in value] if kind is list else value
