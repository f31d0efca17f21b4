"""PyTorch's dtypes, promotion and broadcasting, over the nodes of an expression."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from dsl_kernels.ops.flex_attention.bound import scalars_of
from dsl_kernels.ops.flex_attention.trace.tape import Tape
from dsl_kernels.policy.expression import (
    DIVISOR,
    FLOATS,
    NARROW,
    Builder,
    ExpressionError,
    Node,
    divisor_scalars,
)

T = TypeVar("T")
Reader = Callable[[Tape], T]
"""Reads from a tape something that may differ between calls whose steps are the same."""

STORED = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


@dataclass(eq=False)
class Value:
    """A symbolic tensor. An element's node is built only when `at` asks for it."""

    dtype: torch.dtype
    shape: tuple[Reader[int], ...]
    at: Callable[[tuple[Node, ...]], Node]
    shared: bool = False
    """Whether it shares memory with another value, so that it cannot be changed in place."""
    twins: list[Value] = field(default_factory=list)
    """The aliases that `detach` has made of this value. An in-place change updates them all."""

    @staticmethod
    def scalar(dtype: torch.dtype, node: Node) -> Value:
        return Value(dtype, (), lambda index: node)


@dataclass(frozen=True, eq=False)
class Number:
    """A finite Python int or float. The kernel takes its value at run time."""

    dtype: torch.dtype
    read: Reader[Any]
    widens: bool = False
    """Whether it takes part in promotion as a 0-dim tensor would."""


Operand = Value | Number | bool | int | float
"""A plain Python number is a compile-time constant: a bool, a non-finite float, or a rule's own."""


class Graph:
    """An expression under construction, with all that it assumes about its tape."""

    def __init__(self, tape: Tape) -> None:
        self.build = Builder()
        self.assumptions: list[tuple[Reader[Any], Any]] = []
        self.packers: dict[Node, Reader[tuple[Any, ...]]] = {}
        self.positions: dict[Node, int] = {}
        """Where each tensor of the expression is among the tape's."""
        self._tape = tape
        self._numbers: dict[Hashable, Node] = {}

    def ask(self, question: Reader[T]) -> T:
        """Reads a value from the tape, and records the answer as an assumption of the expression.

        This is the only way to look at the tape's values. A tape that gives another answer gets a
        new expression. So a question that shapes the expression should have few possible answers,
        or a number that keeps changing would keep causing compiles.
        """
        answer = question(self._tape)
        self.assumptions.append((question, answer))
        return answer

    def fixed(self, x: Any) -> Any:
        """Returns the value of an argument such as `dim`, which is fixed in the expression."""
        if isinstance(x, (tuple, list)):
            return tuple(map(self.fixed, x))
        if isinstance(x, Value):
            raise ExpressionError("that argument must be a Python value, not a tensor")
        return self.ask(x.read) if isinstance(x, Number) else x

    def argument(self, type: str, read: Reader[Any]) -> Node:
        if (type, read) not in self._numbers:
            node = self._numbers[type, read] = self.build.number(type)
            if type == DIVISOR:
                self.packers[node] = lambda tape: divisor_scalars(read(tape))
            else:
                convert = float if type in FLOATS else int
                self.packers[node] = lambda tape: (convert(read(tape)),)
        return self._numbers[type, read]

    def captured(self, position: int) -> Value:
        tensor = self._tape.tensors[position]  # its dtype, rank and device are part of the key
        dtype, rank = tensor.dtype, tensor.ndim
        type = computed(dtype)
        if rank == 0 and tensor.is_cpu and self._tape.device.type != "cpu":
            passed = "i32" if type == "bool" else type
            number = self.argument(passed, lambda tape: tape.tensors[position].item())
            scalar = self.convert(number, dtype) if type == "bool" else number
            return Value(dtype, (), lambda index: scalar, shared=True)

        def size(dim: int) -> Reader[int]:
            return lambda tape: tape.tensors[position].shape[dim]

        shape = tuple(map(size, range(rank)))
        extent = self.ask(lambda tape: _extent(tape.tensors[position])) if rank else "fits"
        if extent == "irregular":
            raise ExpressionError("a captured tensor cannot be sparse or nested")
        if extent == "huge":
            raise ExpressionError("a captured tensor's sizes and last stride must fit in 31 bits")
        if extent == "empty":
            return Value(dtype, shape, lambda index: self.build.constant(type, 0), shared=True)
        node = self.build.tensor(STORED[dtype], rank)
        self.packers[node] = lambda tape: scalars_of(tape.tensors[position])
        self.positions[node] = position
        return Value(dtype, shape, lambda index: self.build.load(node, *index), shared=True)

    def convert(self, node: Node, dtype: torch.dtype) -> Node:
        """Casts to a dtype. A narrow one is rounded or wrapped, and held in a wider type."""
        type = computed(dtype)
        if node.type != type:
            node = self.build("ne", node, 0) if type == "bool" else self.build(type, node)
        return self.build(STORED[dtype], node) if STORED[dtype] in NARROW else node

    def tensor(self, x: Operand, dtype: torch.dtype, *, rounded: bool = True) -> Value:
        """Converts an operand to a `Value` of `dtype`.

        Arithmetic passes `rounded=False`, so that Python numbers are not rounded to a narrow float.
        """
        if isinstance(x, Value):
            if x.dtype == dtype:
                return x
            at = x.at
            return self.lazy(dtype, x.shape, lambda i: self.convert(at(i), dtype))
        if not isinstance(x, Number):
            if not isinstance(x, (int, float)):
                raise ExpressionError(f"expected a tensor or a number, not {type(x).__name__}")
            return Value.scalar(dtype, self.build.constant(computed(dtype), x))
        if dtype.is_floating_point:
            node = self.argument(computed(dtype), x.read)
            return Value.scalar(dtype, self.convert(node, dtype) if rounded else node)
        if x.dtype == torch.int64 and not self.ask(lambda t: -(2**63) <= x.read(t) < 2**63):
            raise ExpressionError("an integer must fit in 64 bits")
        widens = dtype == torch.int64 and not x.dtype.is_floating_point
        node = self.argument("i64" if widens else computed(x.dtype), x.read)
        return Value.scalar(dtype, self.convert(node, dtype))

    def lazy(
        self, dtype: torch.dtype, shape: Sequence[Reader[int]], at: Callable[[Any], Node]
    ) -> Value:
        """Makes a lazy `Value`. A scalar is built at once, so that errors name the right line."""
        if not shape:
            return Value.scalar(dtype, at(()))
        return Value(dtype, tuple(shape), functools.cache(at))

    def map(self, dtype: torch.dtype, function: Callable[..., Node], *operands: Value) -> Value:
        """Applies a function of nodes to each element, broadcasting."""
        rank = max(len(operand.shape) for operand in operands)
        shape: list[Reader[int]] = []
        for dim in range(-rank, 0):
            sizes = [x.shape[dim] for x in operands if len(x.shape) >= -dim]
            shape.append(self._broadcast(sizes))
        # An operand may be changed in place later, so take its elements as they are now.
        parts = [(x.at, [self.is_one(size) for size in x.shape]) for x in operands]
        zero = self.build.constant("i32", 0)

        def element(index: tuple[Node, ...]) -> Node:
            nodes = []
            for at, ones in parts:
                own = zip(index[rank - len(ones) :], ones, strict=True)
                nodes.append(at(tuple(zero if one else i for i, one in own)))
            return function(*nodes)

        return self.lazy(dtype, shape, element)

    def is_one(self, size: Reader[int]) -> bool:
        return self.ask(lambda tape: size(tape) == 1)

    def _broadcast(self, sizes: list[Reader[int]]) -> Reader[int]:
        longer = [size for size in sizes if not self.is_one(size)]
        if not self.ask(lambda tape: len({size(tape) for size in longer}) <= 1):
            raise ExpressionError("the operands' shapes do not broadcast")
        return (longer or sizes)[0]


def computed(dtype: torch.dtype) -> str:
    """The type in which a dtype's values are held."""
    if dtype not in STORED:
        raise ExpressionError(f"{dtype} is not supported")
    return NARROW.get(STORED[dtype], STORED[dtype])


def promoted(*operands: Operand) -> torch.dtype:
    """Like `torch.result_type`: in one category, tensors outrank 0-dim tensors, then numbers."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, Value):
            tiers[not x.shape].append(x.dtype)
        elif isinstance(x, Number) and x.widens:
            tiers[1].append(x.dtype)
        elif isinstance(x, float) or (isinstance(x, Number) and x.dtype.is_floating_point):
            tiers[2].append(torch.get_default_dtype())
        else:
            tiers[2].append(torch.bool if isinstance(x, bool) else torch.int64)
    dtypes = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _extent(tensor: torch.Tensor) -> str:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "irregular"
    shape = tensor.shape
    if 0 in shape:
        return "empty"
    return "fits" if max(tensor.stride(-1) * tensor.element_size(), *shape) < 2**31 else "huge"
