"""The least and the greatest value that each integer of an expression can take."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping

from dsl_kernels.policy.expression import DIVISOR, INTEGERS, Expression, Node

Range = tuple[int, int]
"""Both ends are included."""

_OF_TYPE: dict[str, Range] = {
    **{f"i{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
    "bool": (0, 1),
    "u8": (0, 255),
    DIVISOR: (1, 2**31 - 1),
}


def ranges(expression: Expression, given: Mapping[Node, Range]) -> dict[Node, Range]:
    """A range for each integer and bool. `given` has those that are known of inputs and numbers."""
    found: dict[Node, Range] = {}
    for node in expression.nodes:
        if node.op != "tensor" and node.type in _OF_TYPE:
            whole = _OF_TYPE[node.type]
            exact = given.get(node) or (node.type in INTEGERS and _before_wrapping(node, found))
            found[node] = exact if exact and fits(exact, node.type) else whole
    return found


def fits(values: Range, type: str) -> bool:
    least, greatest = _OF_TYPE[type]
    return least <= values[0] and values[1] <= greatest


def _before_wrapping(node: Node, found: Mapping[Node, Range]) -> Range | None:
    if node.op == "constant":
        return int(node.value), int(node.value)
    if node.op == "load":
        return _OF_TYPE[node.operands[0].type]
    if node.op in ("i8", "u8", "i16"):
        return _OF_TYPE[node.op]
    if node.op in _RULES and all(operand in found for operand in node.operands):
        return _RULES[node.op](*(found[operand] for operand in node.operands))
    return None


def _monotonic(function: Callable[..., int]) -> Callable[..., Range]:
    """The rule for a function whose extremes lie at the ends of its operands' ranges."""

    def rule(*operands: Range) -> Range:
        corners = list(itertools.starmap(function, itertools.product(*operands)))
        return min(corners), max(corners)

    return rule


def _magnitude(x: Range) -> int:
    return max(-x[0], x[1])


def _quotient(x: Range, y: Range) -> Range:
    return _monotonic(operator.floordiv)(x, y) if y[0] > 0 else (-_magnitude(x), _magnitude(x))


def _bitwise(x: Range, y: Range) -> Range:
    bound = 1 << max(~x[0], x[1], ~y[0], y[1]).bit_length()
    return 0 if min(x[0], y[0]) >= 0 else -bound, bound - 1


def _masked(x: Range, y: Range) -> Range:
    masks = [greatest for least, greatest in (x, y) if least >= 0]
    return (0, min(masks)) if masks else _bitwise(x, y)


def _shifted_left(x: Range, by: Range) -> Range | None:
    return _monotonic(operator.lshift)(x, by) if by[0] >= 0 and by[1] < 64 else None


def _shifted_right(x: Range, by: Range) -> Range:
    return _monotonic(operator.rshift)(x, by if by[0] >= 0 else (0, 63))


_RULES: dict[str, Callable[..., Range | None]] = {
    "i32": lambda x: x,
    "i64": lambda x: x,
    "add": _monotonic(operator.add),
    "sub": _monotonic(operator.sub),
    "mul": _monotonic(operator.mul),
    "neg": _monotonic(operator.neg),
    "min": _monotonic(min),
    "max": _monotonic(max),
    "not": _monotonic(operator.invert),
    "abs": lambda x: (0, _magnitude(x)),
    "where": lambda condition, x, y: (min(x[0], y[0]), max(x[1], y[1])),
    "floordiv": _quotient,
    "mod": lambda x, y: (min(y[0] + 1, 0), max(y[1] - 1, 0)),
    "and": _masked,
    "or": _bitwise,
    "xor": _bitwise,
    "shl": _shifted_left,
    "shr": _shifted_right,
}
