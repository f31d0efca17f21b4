"""What can be known of an expression's values before it runs, given indices below 2**30."""

from dsl_kernels.policy.expression import DIVISOR, FLOATS, INTEGERS, ROUNDINGS, Expression, Node

_INDICES = ("b", "h", "q", "kv")


def sharp_values(expression: Expression) -> set[Node]:
    """Those that reach a step function, where an error in the last bit could change everything.

    A bucket such as `(log(n) / log(8)).long()` lands exactly on its boundaries.
    """
    sharp: set[Node] = set()
    for node in reversed(expression.nodes):
        if node in sharp or node.type not in FLOATS or node.op in (*ROUNDINGS, "fmod"):
            sharp.update(node.operands)
    return sharp


def natural_values(expression: Expression) -> set[Node]:
    """Integers that are never negative."""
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
                holds = node.op in _INDICES
        if holds:
            natural.add(node)
    return natural


def is_small(node: Node) -> bool:
    """Whether this is an i32 that is neither the least nor the greatest one."""
    if node.op in ("add", "sub"):
        return all(operand.op in _INDICES for operand in node.operands)
    if node.op in ("abs", "neg"):
        return is_small(node.operands[0])
    return node.op in _INDICES
