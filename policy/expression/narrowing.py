"""Computes an expression's 64-bit integers in 32 bits, wherever that gives the same result.

A GPU takes several instructions for most 64-bit operations, and a routine for a division.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from dsl_kernels.policy.expression import COMPARISONS, DIVISOR, FLOATS, Builder, Expression, Node
from dsl_kernels.policy.expression.ranges import Range, fits, ranges

# The low 32 bits of these depend only on their operands' low 32 bits, whatever overflows.
_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "where")
# These need their operands' whole values.
_WHOLE = ("min", "max", "abs", "floordiv", "mod", "shl", "shr")


def narrowed(
    expression: Expression, given: Mapping[Node, Range]
) -> tuple[Expression, dict[Node, Node]]:
    """An expression that is equal while the inputs and numbers lie in the `given` ranges.

    Also returns the original of each number that now has another type.
    """
    narrowing = _Narrowing(ranges(expression, given))
    for node in expression.nodes:
        narrowing.add(node)
    originals = {new: old for (old, _), new in narrowing.retyped.items()}
    return Expression.of(narrowing.same[expression.result]), originals


class _Narrowing:
    def __init__(self, ranges: Mapping[Node, Range]) -> None:
        self._ranges, self._build = ranges, Builder(math.inf)
        self.same: dict[Node, Node] = {}
        """For every node, a new one of the same type and value."""
        self._low: dict[Node, Node] = {}
        """For each i64 that needs no 64-bit arithmetic for them, its low 32 bits."""
        self.retyped: dict[tuple[Node, str], Node] = {}

    def add(self, node: Node) -> None:
        if node.type == "i64" and (low := self._low_bits(node)):
            self._low[node] = low
        self.same[node] = self._rebuilt(node)

    def _is_narrow(self, node: Node) -> bool:
        return node in self._low and fits(self._ranges[node], "i32")

    def _low_bits(self, node: Node) -> Node | None:
        f, operands = self._build, node.operands
        if node.op == "constant" and fits(self._ranges[node], "i32"):
            return f.constant("i32", node.value)
        if node.op == "number" and fits(self._ranges[node], "i32"):
            return self._number(node, "i32")
        if node.op == "i64" and operands[0].type not in FLOATS:
            source = self.same[operands[0]]
            return source if source.type == "i32" else f("i32", source)
        if node.op in _MODULAR and all(x in self._low or x.type == "bool" for x in operands):
            return f(node.op, *(self._low.get(x, self.same[x]) for x in operands))
        if node.op in _WHOLE and all(map(self._is_narrow, operands)):
            x, by = self._low[operands[0]], operands[-1]
            if node.op in ("floordiv", "mod") and by.op == "number" and self._ranges[by][0] > 0:
                return f(node.op, x, self._number(by, DIVISOR))
            return f(node.op, *(self._low[x] for x in operands))
        return None

    def _rebuilt(self, node: Node) -> Node:
        f, operands = self._build, node.operands
        if node.op == "constant":
            return f.constant(node.type, node.value)
        if not operands:
            return node
        if node.op != "i64" and self._is_narrow(node):
            return f("i64", self._low[node])
        if node.op == "i32" and operands[0] in self._low:
            return self._low[operands[0]]
        if node.op in (*COMPARISONS, *FLOATS) and all(map(self._is_narrow, operands)):
            return f(node.op, *(self._low[x] for x in operands))
        same = [self.same[x] for x in operands]
        return f.load(*same) if node.op == "load" else f(node.op, *same)

    def _number(self, original: Node, type: str) -> Node:
        return self.retyped.setdefault((original, type), Node("number", type))
