"""How long an expression takes to compile, which sets its limit and how a kernel applies it.

The unit is one plain instruction. The weights are from timing compiles of long chains of each kind.
"""

from __future__ import annotations

from collections.abc import Iterable

from dsl_kernels.policy.expression import (
    DIVISOR,
    MAX_OPERATIONS,
    REDUCTIONS,
    ExpressionError,
    Node,
    in_loop,
    in_order,
)
from dsl_kernels.policy.expression.gradient import Derivatives

# The compiler inlines a routine for each of these, and those that branch cost it the most.
_ROUTINES = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"), 12),
    **dict.fromkeys(("sqrt", "rsqrt", "tanh", "erf", "atan", "div"), 12),
    **dict.fromkeys(("floordiv", "mod"), 20),
    **dict.fromkeys(("sin", "cos"), 44),
    **dict.fromkeys(("tan", "pow"), 96),
    "fmod": 160,
}
_TIMES_IN_64_BITS = 3
_LOAD, _LOOP, _SCALAR = 6, 128, 4
ATOMIC_SUM = 24
"""The cost of atomically adding one load's term to a captured tensor's gradient."""

_MOST_UNROLLED = 160
"""Up to this cost, the function is fully unrolled over a thread's scores."""
_MOST_IN_A_TURN, _LARGEST_GROUP = 1024, 8


def total(roots: Iterable[Node]) -> int:
    nodes = in_order(roots)
    scalars = sum(len(node.scalars) for node in nodes if node.op in ("number", "tensor"))
    return _SCALAR * scalars + sum(_cost(node) for node in nodes if not node.loop)


def check(roots: Iterable[Node], extra: int = 0) -> None:
    """Raises `ExpressionError` if computing these would take too long to compile."""
    if (cost := extra + total(roots)) > MAX_OPERATIONS:
        raise ExpressionError(
            f"the expression costs as much as {cost} operations, and the most is {MAX_OPERATIONS}"
        )


def of_learning(derivatives: Derivatives) -> int:
    """The backward's extra cost when captured tensors need gradients.

    It evaluates the function a second time, and sums each load's terms atomically.
    """
    if not derivatives.loads:
        return 0
    again = sum(map(_cost, in_loop([derivatives.expression.result], None)))
    return again + sum(ATOMIC_SUM + _LOOP * len(load.loops) for load in derivatives.loads)


def group_size(roots: Iterable[Node], along: str, extra: int = 0) -> int | None:
    """Values of the input `along` per loop iteration, or None to unroll with no loop."""
    varying = [node for node in in_loop(roots, None) if node.inputs & {"score", along}]
    cost = extra + sum(map(_cost, varying))
    loops = sum(node.op in REDUCTIONS for node in varying)
    if cost <= _MOST_UNROLLED and not loops:
        return None
    for_each = cost - loops * (_LOOP - 1)  # A group's values share each reduction's loop.
    fitting = min(max(_MOST_IN_A_TURN // (2 * for_each), 1), _LARGEST_GROUP)
    return 1 << (fitting.bit_length() - 1)


def _cost(node: Node) -> int:
    if node.op in REDUCTIONS:
        counter, _, term = node.operands
        return _LOOP + sum(map(_cost, in_loop([term], counter.op)))
    if node.op in _ROUTINES and node.operands[-1].type != DIVISOR:
        return _ROUTINES[node.op] * (_TIMES_IN_64_BITS if node.type.endswith("64") else 1)
    return _LOAD if node.op == "load" else int(bool(node.operands))
