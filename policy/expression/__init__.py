"""A score_mod or mask_mod as plain data: a typed graph of scalar operations.

`text.py` writes and reads it. Workload files and bundles store that text, so an operation may be
added here, but none may be removed or change its meaning.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

MAX_OPERATIONS = 4096
MAX_ARGUMENTS = 1024  # scalars, which must fit among a kernel's parameters

INPUTS = {"score": "f32", "b": "i32", "h": "i32", "q": "i32", "kv": "i32"}
PER_SCORE = frozenset({"score", "kv"})
COUNTERS = ("i0", "i1", "i2", "i3")
"""The indices of loops, from the outermost to the innermost."""

INTEGERS = ("i32", "i64")
FLOATS = ("f32", "f64")
NUMBERS = INTEGERS + FLOATS
TYPES = ("bool", *NUMBERS)
# Tensors may hold these narrow types. Each maps to the wider type that its values are computed in.
NARROW = {"i8": "i32", "u8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}
# The type of a positive i32 that is passed with its magic multiplier and shift, for fast division.
DIVISOR = "divisor"

COMPARISONS = ("lt", "le", "eq", "ne")
ROUNDINGS = ("floor", "ceil", "trunc", "round")
FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"),
    *("tanh", "erf", "sin", "cos", "tan", "atan"),
)
# A reduction such as `sum(i0, count, term)` is a loop. Each maps to the op that combines its terms.
REDUCTIONS = {"sum": "add", "prod": "mul", "amin": "min", "amax": "max", "any": "or", "all": "and"}
# These differ from `min` and `max` only in giving one operand the whole gradient of a tie.
ONE_SIDED = ("min_left", "min_right", "max_left", "max_right")

# For each operation, the types of operands that it takes, and the type that it then gives.
_SIGNATURES: dict[str, dict[tuple[str, ...], str]] = {
    **{op: {(t, t): t for t in NUMBERS} for op in ("add", "sub", "mul", "min", "max")},
    **{op: {(t,): t for t in NUMBERS} for op in ("neg", "abs")},
    **{op: {(t, t): t for t in FLOATS} for op in ("div", "fmod", "pow")},
    **{op: {(t,): t for t in FLOATS} for op in ROUNDINGS + FUNCTIONS},
    **{
        op: {("i32", DIVISOR): "i32", **{(t, t): t for t in INTEGERS}} for op in ("floordiv", "mod")
    },
    **{op: {(t, t): t for t in INTEGERS} for op in ("shl", "shr")},
    **{op: {(t, t): t for t in ("bool", *INTEGERS)} for op in ("and", "or", "xor")},
    "not": {(t,): t for t in ("bool", *INTEGERS)},
    **{op: {(t, t): "bool" for t in NUMBERS} for op in COMPARISONS},
    "where": {("bool", t, t): t for t in TYPES},
    **{to: {(t,): to for t in TYPES if t != to} for to in NUMBERS},
    **{narrow: {(wide,): wide} for narrow, wide in NARROW.items()},
    **{op: {(t, t): t for t in FLOATS} for op in ONE_SIDED},
    **{op: {(t,): t for t in FLOATS} for op in ("sigmoid", "detach")},
    **{op: {("i32", "i32", t): t for t in NUMBERS} for op in ("sum", "prod", "amin", "amax")},
    **{op: {("i32", "i32", "bool"): "bool"} for op in ("any", "all")},
}

Constant = bool | int | float


class ExpressionError(ValueError):
    """An expression that is badly written, badly typed or too large."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value in the graph. A `Builder` deduplicates nodes, so they compare by identity."""

    op: str
    """An input, a counter, an operation, "load", "constant", or an argument: "number", "tensor"."""

    type: str
    operands: tuple[Node, ...] = ()
    inputs: frozenset[str] = frozenset()
    """The inputs that it depends on, and the counters of the loops that it must be inside."""

    value: Constant = 0
    """A constant's value."""

    rank: int = 0
    """A tensor's number of dimensions."""

    @property
    def loop(self) -> str | None:
        """The counter of the innermost loop that it must be inside."""
        return max(self.inputs.intersection(COUNTERS), default=None)

    @property
    def scalars(self) -> tuple[str, ...]:
        """The types of the scalars that pass this argument to a kernel."""
        if self.op == "tensor":
            # Address, sizes, strides. A 32-bit last stride makes most addresses one instruction.
            strides = ("i64",) * (self.rank - 1) + ("i32",) * bool(self.rank)
            return ("i64", *("i32",) * self.rank, *strides)
        return ("i32", "i64", "i32") if self.type == DIVISOR else (self.type,)


@dataclass(frozen=True, eq=False)
class Expression:
    nodes: tuple[Node, ...]
    """The nodes in a topological order that depends only on the result, which comes last."""

    @staticmethod
    def of(result: Node) -> Expression:
        if result.op == "tensor" or result.type not in ("f32", "bool"):
            raise ExpressionError(f"the result must be f32 or bool, not {_describe(result)}")
        if result.type == "bool" and "score" in result.inputs:
            raise ExpressionError("a mask cannot depend on the score")
        if result.loop:
            raise ExpressionError(f"{result.loop} is used outside its loop")
        return Expression(in_order([result]))

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def is_mask(self) -> bool:
        return self.result.type == "bool"

    @functools.cached_property
    def arguments(self) -> tuple[Node, ...]:
        """The numbers and tensors that a kernel takes at run time, in order."""
        return tuple(node for node in self.nodes if node.op in ("number", "tensor"))

    @property
    def tensors(self) -> tuple[Node, ...]:
        """The tensor arguments, in the order in which the text names them t0, t1 and so on."""
        return tuple(node for node in self.nodes if node.op == "tensor")

    def uses(self, name: str) -> bool:
        if name not in INPUTS:
            raise ValueError(f"unknown input {name!r}; use one of {', '.join(INPUTS)}")
        return name in self.result.inputs


def in_order(
    roots: Iterable[Node], wanted: Callable[[Node], bool] = lambda node: True
) -> tuple[Node, ...]:
    """The nodes under `roots`, in topological order. The walk stops where `wanted` is false."""
    done: dict[Node, None] = {}
    pending = list(filter(wanted, roots))[::-1]
    while pending:
        waiting = [x for x in pending[-1].operands if x not in done and wanted(x)]
        if waiting:
            pending.append(waiting[0])
        else:
            done[pending.pop()] = None
    return tuple(done)


def in_loop(roots: Iterable[Node], counter: str | None) -> tuple[Node, ...]:
    """The nodes that `roots` need directly in the loop over `counter`, or outside all if None."""
    nodes = in_order(roots, lambda node: counter is None or counter in node.inputs)
    return tuple(node for node in nodes if node.loop == counter)


class Builder:
    """Makes nodes, checking their types and the limits on size."""

    def __init__(self, most_operations: float = MAX_OPERATIONS) -> None:
        types = INPUTS | dict.fromkeys(COUNTERS, "i32")
        self.inputs = {name: Node(name, t, inputs=frozenset({name})) for name, t in types.items()}
        self._most_operations = most_operations
        self._constants: dict[tuple[str, str], Node] = {}
        self._operations: dict[tuple[str, tuple[Node, ...]], Node] = {}
        self._scalars = 0

    def __call__(self, op: str, *operands: Node | Constant) -> Node:
        """Applies an operation. A Python number takes the type of the last node beside it."""
        if op not in _SIGNATURES:
            raise ExpressionError(f"unknown operation {op!r}")
        last = next((x.type for x in reversed(operands) if isinstance(x, Node)), "f32")
        nodes = tuple(x if isinstance(x, Node) else self.constant(last, x) for x in operands)
        given = tuple(map(_describe, nodes))
        if given not in _SIGNATURES[op]:
            takes = " or ".join(f"({', '.join(types)})" for types in _SIGNATURES[op])
            raise ExpressionError(f"{op} takes {takes}, not ({', '.join(given)})")
        return self._operation(op, _SIGNATURES[op][given], nodes)

    def load(self, tensor: Node, *indices: Node) -> Node:
        if tensor.op != "tensor":
            raise ExpressionError(f"only a tensor can be indexed, not {tensor.type}")
        if tuple(map(_describe, indices)) != ("i32",) * tensor.rank:
            given = ", ".join(map(_describe, indices))
            raise ExpressionError(f"the tensor takes {tensor.rank} i32 indices, not [{given}]")
        return self._operation("load", NARROW.get(tensor.type, tensor.type), (tensor, *indices))

    def constant(self, type: str, value: Constant) -> Node:
        value = _as_type(type, value)
        key = (type, repr(value))  # tells 0.0 from -0.0, and NaN equals itself
        return self._constants.setdefault(key, Node("constant", type, value=value))

    def number(self, type: str) -> Node:
        if type not in (*NUMBERS, DIVISOR):
            raise ExpressionError(f"a number is {', '.join(NUMBERS)} or {DIVISOR}, not {type!r}")
        return self._argument(Node("number", type))

    def tensor(self, type: str, rank: int) -> Node:
        if type not in (*TYPES, *NARROW):
            raise ExpressionError(f"a tensor holds {', '.join((*TYPES, *NARROW))}, not {type!r}")
        return self._argument(Node("tensor", type, rank=rank))

    def _argument(self, node: Node) -> Node:
        self._scalars += len(node.scalars)
        if self._scalars > MAX_ARGUMENTS:
            raise ExpressionError(f"the expression has more than {MAX_ARGUMENTS} run-time values")
        return node

    def _operation(self, op: str, type: str, operands: tuple[Node, ...]) -> Node:
        if known := self._operations.get((op, operands)):
            return known
        inputs = frozenset[str]().union(*(operand.inputs for operand in operands))
        if op in REDUCTIONS:
            _check_loop(op, *operands)
            inputs -= operands[0].inputs
        node = self._operations[op, operands] = Node(op, type, operands, inputs)
        if len(self._operations) > self._most_operations:
            raise ExpressionError(f"the expression has more than {MAX_OPERATIONS} operations")
        return node


def divisor_scalars(divisor: int) -> tuple[int, int, int]:
    """(divisor, m, s), such that n // divisor == n * m >> s for every n from 0 to 2**31 - 1."""
    shift = 31 + (divisor - 1).bit_length()
    return divisor, -(-(1 << shift) // divisor), shift


def _check_loop(op: str, counter: Node, count: Node, term: Node) -> None:
    if counter.op not in COUNTERS or count.inputs:
        raise ExpressionError(f"{op} takes a counter such as i0, and then a fixed count")
    if term.loop and term.loop > counter.op:
        raise ExpressionError(f"the loop over {term.loop} must be inside that over {counter.op}")


def _describe(node: Node) -> str:
    return "tensor" if node.op == "tensor" else node.type


def _as_type(type: str, value: Constant) -> Constant:
    if type == "bool":
        return bool(value)
    if type in INTEGERS:
        bound = 1 << (int(type[1:]) - 1)
        if isinstance(value, float) or not -bound <= value < bound:
            raise ExpressionError(f"{value} is not an {type}")
        return int(value)
    try:
        return float(value) if type == "f64" else struct.unpack("<f", struct.pack("<f", value))[0]
    except OverflowError:
        return math.inf if value > 0 else -math.inf
