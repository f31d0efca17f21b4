"""Indexing captured tensors, and reducing over the dimensions that are left."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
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
from dsl_kernels.policy.expression import INTEGERS, ExpressionError, Node
from dsl_kernels.policy.sizes import next_power_of_two

MAX_REDUCTION = 128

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
    # For each dimension of the input: its index, or how to get that from the result's.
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
    if not integral or item.dtype == torch.uint8:  # which PyTorch takes for a mask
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
        if index.op != "constant":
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


def _unrolled(g: Graph, size: Reader[int]) -> tuple[int, int]:
    """The least and the most that a size may be while it keeps the same kernel."""

    def bounds(tape: Tape) -> tuple[int, int]:
        n = size(tape)
        most = next_power_of_two(n)
        return (n, n) if n <= 4 else (most // 2 + 1, most)

    return g.ask(bounds)


def _reduce(g: Graph, input: Value, dim: Any, keepdim: bool, op: str, empty: Any = None) -> Value:
    """`empty` is the result over no elements. Without one, repeats must not matter to `op`."""
    f, dims, at = g.build, _dims(g, input, dim), input.at
    bounds = {d: _unrolled(g, input.shape[d]) for d in dims}
    count = math.prod(most for _, most in bounds.values())
    if count > MAX_REDUCTION:
        raise ExpressionError(
            f"it would unroll {count} elements, and the most is {MAX_REDUCTION}; "
            "reduce the tensor before indexing it"
        )
    if count == 0 and empty is None:
        raise ExpressionError("the tensor is empty")
    kept = [d for d in range(len(input.shape)) if keepdim or d not in dims]
    sizes = input.shape

    def element(index: tuple[Node, ...]) -> Node:
        terms: list[Node] = []
        for place in itertools.product(*(range(bounds[d][1]) for d in dims)):
            position = dict(zip(kept, index, strict=True))
            position.update((d, f.constant("i32", i)) for d, i in zip(dims, place, strict=True))
            term = at(tuple(position[d] for d in range(len(sizes))))
            for d, i in zip(dims, place, strict=True):
                if i >= bounds[d][0]:
                    present = f("lt", i, g.argument("i32", sizes[d]))
                    term = f("where", present, term, terms[0] if empty is None else empty)
            terms.append(term)
        if not terms:
            return f.constant(computed(input.dtype), empty)
        return g.convert(functools.reduce(functools.partial(f, op), terms), input.dtype)

    shape = [(lambda tape: 1) if d in dims else sizes[d] for d in kept]
    return g.lazy(input.dtype, shape, element)


def _accumulation(op: str, empty: int) -> Rule:
    def rule(
        g: Graph, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Value:
        dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
        return _reduce(g, g.tensor(input, dtype), dim, keepdim, op, empty)

    return rule


_sum = _accumulation("add", 0)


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
    """torch.min and torch.max."""

    def rule(g: Graph, input: Value, other: Any = None, **options: Any) -> Value:
        if options or not (other is None or isinstance(other, Value)):
            raise ExpressionError("over a dimension it gives indices too; use amin or amax")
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


_amin, _amax = _extreme("min", "and"), _extreme("max", "or")

RULES: dict[str, Rule] = {
    "getitem": _getitem,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "sum": _sum,
    "prod": _accumulation("mul", 1),
    "mean": _mean,
    "amin": _amin,
    "amax": _amax,
    "min": _either(minimum, _amin),
    "max": _either(maximum, _amax),
    "any": _quantifier("or", False),
    "all": _quantifier("and", True),
    "dot matmul": _dot,
}
