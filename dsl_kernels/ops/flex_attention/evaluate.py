"""Evaluates an expression with broadcasting torch ops, as the fallback when no kernel can run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.ops.flex_attention.bound import Bound
from dsl_kernels.ops.flex_attention.trace.values import STORED
from dsl_kernels.policy.expression import COUNTERS, DIVISOR, ONE_SIDED, REDUCTIONS, Node, in_loop
from dsl_kernels.policy.expression.text import parse

_DTYPES = {name: dtype for dtype, name in STORED.items()} | {DIVISOR: torch.int32}
_RANK = 4 + len(COUNTERS)
"""Each loop counter has a dimension of its own, ahead of the scores' four."""


def evaluate(function: Bound, device: torch.device, **inputs: Tensor) -> Tensor:
    """The inputs must broadcast to the scores' shape, and so will the result."""
    values = {
        node: value if node.op == "tensor" else _scalar(node, value[0], device)
        for node, value in function.by_node()
    }
    counts = _counts(function)

    def compute(root: Node, counter: str | None, values: dict[Node, Tensor]) -> Tensor:
        for node in in_loop([root], counter):
            if node in values:
                continue
            if node.op in REDUCTIONS:
                own, count, term = node.operands
                dim = COUNTERS.index(own.op)
                steps = torch.arange(counts[count], dtype=torch.int32, device=device)
                steps = steps.view(*[1] * dim, -1, *[1] * (_RANK - 1 - dim))
                terms = torch.broadcast_tensors(compute(term, own.op, values | {own: steps}), steps)
                total = getattr(torch, node.op)(terms[0], dim, keepdim=True)
                values[node] = total.to(_DTYPES[node.type])
            elif node.op == "constant":
                values[node] = _scalar(node, node.value, device)
            elif node.operands:
                values[node] = _apply(node, *(values[operand] for operand in node.operands))
            else:
                values[node] = inputs[node.op]
        return values[root]

    result = compute(parse(function.expression).result, None, values)
    return result.reshape(result.shape[-4:])


def most_turns(function: Bound) -> int:
    """Returns an upper bound on the innermost loops' iterations per score."""
    counts, longest = _counts(function), dict.fromkeys(COUNTERS, 1)
    for node in parse(function.expression).nodes:
        if node.op in REDUCTIONS:
            counter, count, _ = node.operands
            longest[counter.op] = max(longest[counter.op], counts[count])
    return math.prod(longest.values())


def _counts(function: Bound) -> dict[Node, Any]:
    """Maps number nodes to their values. Every loop's trip count is such a node."""
    return {node: value[0] for node, value in function.by_node() if node.op == "number"}


def _scalar(node: Node, value: Any, device: torch.device) -> Tensor:
    wide = torch.float64 if isinstance(value, float) else torch.int64
    return torch.full((), value, dtype=wide, device=device).to(_DTYPES[node.type])


def _apply(node: Node, *operands: Tensor) -> Tensor:
    if node.op in _DTYPES:
        return operands[0].to(_DTYPES[node.op]).to(_DTYPES[node.type])
    if node.op == "load":
        return _load(*operands).to(_DTYPES[node.type])
    if node.op in ONE_SIDED:
        name, _, side = node.op.partition("_")
        tie = operands[0] == operands[1]
        return torch.where(tie, operands[side == "right"], _OPERATIONS[name](*operands))
    return (_OPERATIONS.get(node.op) or getattr(torch, node.op))(*operands)


def _load(tensor: Tensor, *indices: Tensor) -> Tensor:
    places = (
        torch.where(index < 0, index + size, index).clamp(0, size - 1).long()
        for index, size in zip(indices, tensor.shape, strict=True)
    )
    # A 0-dim index would make torch synchronise to read its value.
    return tensor[tuple(map(torch.atleast_1d, places))]


def _divide(x: Tensor, y: Tensor, *, rest: bool) -> Tensor:
    """Dividing by 0 gives 0, and dividing by -1 cannot trap."""
    trivial = (y == 0) | (y == -1)
    safe = torch.where(trivial, 1, y)
    return x % safe if rest else torch.where(trivial, x * y, x // safe)


# Any operation that is not listed here has the same name in torch.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "floordiv": functools.partial(_divide, rest=False),
    "mod": functools.partial(_divide, rest=True),
}
