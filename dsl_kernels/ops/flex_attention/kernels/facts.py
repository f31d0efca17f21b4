"""What can be known of an expression's values before it runs, given indices below 2**30."""

from collections.abc import Sequence

from dsl_kernels.policy.expression import (
    COMPARISONS,
    COUNTERS,
    DIVISOR,
    FLOATS,
    INTEGERS,
    ROUNDINGS,
    Expression,
    Node,
    in_order,
)

_INDICES = ("b", "h", "q", "kv")


def sharp_values(expression: Expression) -> set[Node]:
    """Returns the nodes that feed a step function, where a last-bit error can change the result.

    A bucket such as `(log(n) / log(8)).long()` lands exactly on its boundaries.
    """
    sharp: set[Node] = set()
    for node in reversed(expression.nodes):
        if node in sharp or node.type not in FLOATS or node.op in (*ROUNDINGS, "fmod"):
            sharp.update(node.operands)
    return sharp


def natural_values(expression: Expression) -> set[Node]:
    """Returns the integer nodes that are known never to be negative."""
    natural: set[Node] = set()
    for node in expression.nodes:
        known = [operand in natural for operand in node.operands]
        match node.op:
            case "constant":
                holds = node.type in INTEGERS and node.value >= 0
            case "number":
                holds = node.type == DIVISOR
            case "floordiv" | "min" | "or" | "xor" | "i64":
                holds = all(known)
            case "max" | "and":
                holds = any(known)
            case "mod":
                holds = known[1]
            case "shr":
                holds = known[0]
            case "where":
                holds = all(known[1:])
            case "abs":
                holds = is_small(node)
            case _:
                holds = node.op in (*_INDICES, *COUNTERS)
        if holds:
            natural.add(node)
    return natural


def follows_diagonals(nodes: Sequence[Node]) -> bool:
    """Whether the nodes depend on `q` and `kv` only through `q - kv`, if at all."""
    # How much each value changes when `q` and `kv` both grow by 1. A node with no entry does not
    # change by a constant amount.
    drift: dict[Node, int] = {}
    for node in in_order(nodes):
        if not all(operand in drift for operand in node.operands) or node.op == "score":
            continue
        moves = [drift[operand] for operand in node.operands]
        if node.op in ("q", "kv"):
            drift[node] = 1
        elif not any(moves):
            drift[node] = 0
        elif node.op in ("add", "sub"):
            drift[node] = moves[0] + moves[1] if node.op == "add" else moves[0] - moves[1]
        elif node.op in ("neg", *INTEGERS):
            drift[node] = -moves[0] if node.op == "neg" else moves[0]
        elif node.op in COMPARISONS and moves[0] == moves[1]:
            drift[node] = 0
        elif node.op in ("min", "max", "where") and moves[-2] == moves[-1]:
            drift[node] = moves[-1]
    return all(drift.get(node) == 0 for node in nodes)


def is_small(node: Node) -> bool:
    """Whether the node is an i32 that is known to be neither INT_MIN nor INT_MAX."""
    if node.op in ("add", "sub"):
        return all(operand.op in _INDICES for operand in node.operands)
    if node.op in ("abs", "neg"):
        return is_small(node.operands[0])
    return node.op in _INDICES
