"""Indexing captured tensors, and reducing over the dimensions that are left."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dsl_kernels.ops.flex_attention.trace.elementwise import (
    Rule,
    maximum,
    minimum,
    mul,
    true_divide,
)
from dsl_kernels.ops.flex_attention.trace.tape import Tape
from dsl_kernels.ops.flex_attention.trace.values import Graph, Number, Reader, Value, computed
from dsl_kernels.policy.expression import COUNTERS, INTEGERS, REDUCTIONS, ExpressionError, Node

MAX_REDUCTION = 8192

_WHOLE = slice(None)


def _getitem(g: Graph, input: Value, index: Any) -> Value:
    items = list(index) if isinstance(index, tuple) else [index]
    spare = len(input.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise ExpressionError(f"too many indices for a tensor of {len(input.shape)} dimensions")
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [_WHOLE] * spare

    sizes = iter(input.shape)
    shape: list[Reader[int]] = []
    # For each input dimension: a fixed index, or a result dimension and a function that maps its
    # index.
    sources: list[Node | tuple[int, Callable[[Node], Node]]] = []
    for item in items:
        if item is None:
            shape.append(lambda tape: 1)
        elif isinstance(item, slice):
            length, place = _slice(g, item, next(sizes))
            sources.append((len(shape), place))
            shape.append(length)
        else:
            sources.append(_index(g, item, next(sizes)))
    at = input.at

    def element(index: tuple[Node, ...]) -> Node:
        return at(tuple(x if isinstance(x, Node) else x[1](index[x[0]]) for x in sources))

    result = g.lazy(input.dtype, shape, element)
    # Indexing with a tensor copies. Otherwise PyTorch gives a view.
    if not any(isinstance(item, Value) for item in items):
        input.shared = result.shared = True
    return result


def _index(g: Graph, item: Any, size: Reader[int]) -> Node:
    if isinstance(item, Value) and item.shape:
        raise ExpressionError("an index must be a single integer, not a tensor with dimensions")
    integral = isinstance(item, (Value, Number)) and computed(item.dtype) in INTEGERS
    if not integral or item.dtype == torch.uint8:  # PyTorch treats uint8 as a mask
        raise ExpressionError("an index must be a signed integer")
    if isinstance(item, Number) and not g.ask(lambda t: -size(t) <= item.read(t) < size(t)):
        raise ExpressionError("the index is out of range")
    # Sizes fit in 32 bits, so an index that does not is out of range anyway.
    return g.tensor(item, torch.int32).at(())


def _slice(g: Graph, item: slice, size: Reader[int]) -> tuple[Reader[int], Callable[[Node], Node]]:
    """A slice's length, and a function from an index into it to an index into the whole."""
    if item == _WHOLE:
        return size, lambda index: index
    bounds = item.start, item.stop, item.step
    if not all(x is None or (type(x) is Number and x.dtype != torch.float64) for x in bounds):
        raise ExpressionError("a slice's bounds must be Python integers")
    if item.step and not g.ask(lambda tape: item.step.read(tape) > 0):
        raise ExpressionError("a slice's step must be positive")

    def span(tape: Tape) -> range:
        return range(size(tape))[slice(*(x and x.read(tape) for x in bounds))]

    def length(tape: Tape) -> int:
        return len(span(tape))

    def start(tape: Tape) -> int:
        return span(tape).start

    def place(index: Node) -> Node:
        f = g.build
        if index.op not in ("constant", *COUNTERS):
            index = f("where", f("lt", index, 0), f("add", index, g.argument("i32", length)), index)
        if item.step:
            index = f("mul", index, g.tensor(item.step, torch.int32).at(()))
        return f("add", index, g.argument("i32", start)) if item.start else index

    return length, place


def _dims(g: Graph, input: Value, dim: Any) -> list[int]:
    rank, chosen = len(input.shape), g.fixed(dim)
    if chosen is None or chosen == ():
        return list(range(rank))
    dims = chosen if isinstance(chosen, tuple) else (chosen,)
    if not all(type(d) is int and -max(rank, 1) <= d < max(rank, 1) for d in dims):
        raise ExpressionError(f"a tensor of {rank} dimensions has no dimension {chosen}")
    return sorted({d % rank for d in dims}) if rank else []


def _reduce(g: Graph, input: Value, dim: Any, keepdim: bool, op: str, empty: Any = None) -> Value:
    """`empty` is the result over no elements, if there is one."""
    f, dims, at, sizes = g.build, _dims(g, input, dim), input.at, input.shape

    def count(tape: Tape) -> int:
        return math.prod(sizes[d](tape) for d in dims)

    if g.ask(lambda tape: count(tape) > MAX_REDUCTION):
        raise ExpressionError(
            f"it would loop over more than {MAX_REDUCTION} elements; "
            "reduce the tensor before indexing it"
        )
    # Short reductions are unrolled. Float min and max are unrolled only up to two terms, since a
    # longer chain would share a tie's gradient unevenly.
    few = 2 if op in ("amin", "amax") and input.dtype.is_floating_point else 4
    total = g.ask(lambda tape: count(tape) if count(tape) <= few else None)
    if total == 0 and empty is None:
        raise ExpressionError("the tensor is empty")
    lengths = {d: g.ask(sizes[d]) for d in dims} if total else {}
    kept = [d for d in range(len(sizes)) if keepdim or d not in dims]

    def over(left: list[int], position: dict[int, Node]) -> Node:
        if not left:
            return at(tuple(position[d] for d in range(len(sizes))))
        d, *rest = left
        if d in lengths:
            terms = (over(rest, position | {d: f.constant("i32", i)}) for i in range(lengths[d]))
            return functools.reduce(functools.partial(f, REDUCTIONS[op]), terms)
        counter = _next_counter(g, position.values())
        return f(op, counter, g.argument("i32", sizes[d]), over(rest, position | {d: counter}))

    def element(index: tuple[Node, ...]) -> Node:
        if total == 0:
            return f.constant(computed(input.dtype), empty)
        return g.convert(over(dims, dict(zip(kept, index, strict=True))), input.dtype)

    shape = [(lambda tape: 1) if d in dims else sizes[d] for d in kept]
    return g.lazy(input.dtype, shape, element)


def _next_counter(g: Graph, indices: Iterable[Node]) -> Node:
    """Returns the counter for a new loop, nested inside every loop that the indices depend on."""
    depth = max((COUNTERS.index(index.loop) + 1 for index in indices if index.loop), default=0)
    if depth == len(COUNTERS):
        raise ExpressionError(f"reductions may nest only {depth} dimensions deep")
    return g.build.inputs[COUNTERS[depth]]


def _accumulation(op: str, empty: int) -> Rule:
    def rule(
        g: Graph, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Value:
        dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
        return _reduce(g, g.tensor(input, dtype), dim, keepdim, op, empty)

    return rule


_sum = _accumulation("sum", 0)


def _mean(
    g: Graph, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    dtype = dtype or input.dtype
    if not dtype.is_floating_point:
        raise ExpressionError(f"it needs a floating-point dtype, not {dtype}")
    sizes = [input.shape[d] for d in _dims(g, input, dim)]
    count = Number(torch.int32, lambda tape: math.prod(size(tape) for size in sizes))
    total = _sum(g, input, dim, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return g.tensor(true_divide(g, total, count), dtype)


def _extreme(op: str, on_bools: str) -> Rule:
    return lambda g, input, dim=None, keepdim=False: _reduce(
        g, input, dim, keepdim, on_bools if input.dtype == torch.bool else op
    )


def _quantifier(op: str, empty: bool) -> Rule:
    def rule(g: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
        result = _reduce(g, g.tensor(input, torch.bool), dim, keepdim, op, empty)
        return g.tensor(result, torch.uint8) if input.dtype == torch.uint8 else result

    return rule


def _either(pairwise: Rule, overall: Rule) -> Rule:
    """Makes the rule for torch.min or torch.max, which may be elementwise or a reduction."""

    def rule(g: Graph, input: Value, other: Any = None, **options: Any) -> Value:
        if options or not (other is None or isinstance(other, Value)):
            raise ExpressionError("with a dim argument it also returns indices; use amin or amax")
        return overall(g, input) if other is None else pairwise(g, input, other)

    return rule


def _dot(g: Graph, input: Value, other: Value) -> Value:
    if len(input.shape) != 1 or len(other.shape) != 1:
        raise ExpressionError("both operands must be vectors")
    wide = torch.promote_types(input.dtype, torch.float32)
    wide = wide if input.dtype.is_floating_point else input.dtype
    product = mul(g, g.tensor(input, wide), g.tensor(other, wide))
    return g.tensor(_sum(g, product, dtype=wide), input.dtype)


def _squeeze(g: Graph, input: Value, dim: Any = None) -> Value:
    dims = [d for d in _dims(g, input, dim) if g.is_one(input.shape[d])]
    zero = Value.scalar(torch.int32, g.build.constant("i32", 0))
    result = _getitem(
        g, input, tuple(zero if d in dims else _WHOLE for d in range(len(input.shape)))
    )
    input.shared = result.shared = True
    return result


def _unsqueeze(g: Graph, input: Value, dim: Any) -> Value:
    place, rank = g.fixed(dim), len(input.shape)
    if not -rank - 1 <= place <= rank:
        raise ExpressionError(f"a tensor of {rank} dimensions cannot gain dimension {place}")
    return _getitem(g, input, (*[_WHOLE] * (place % (rank + 1)), None))


_amin, _amax = _extreme("amin", "all"), _extreme("amax", "any")

RULES: dict[str, Rule] = {
    "getitem": _getitem,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "sum": _sum,
    "prod": _accumulation("prod", 1),
    "mean": _mean,
    "amin": _amin,
    "amax": _amax,
    "min": _either(minimum, _amin),
    "max": _either(maximum, _amax),
    "any": _quantifier("any", False),
    "all": _quantifier("all", True),
    "dot matmul": _dot,
}
