"""The derivatives of a score_mod, by reverse-mode differentiation of its expression.

Kinks and ties follow PyTorch's autograd. Unlike autograd, a branch that `where` does not take adds
exactly 0, even if its own derivative is infinite or NaN.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from dsl_kernels.policy.expression import (
    FLOATS,
    ONE_SIDED,
    REDUCTIONS,
    ROUNDINGS,
    Builder,
    Expression,
    ExpressionError,
    Node,
    in_loop,
)


class LoadGradient(NamedTuple):
    tensor: int
    """The tensor's number: 1 for t1."""
    load: Node
    value: Node
    """The derivative of the result with respect to the element that is loaded."""
    loops: tuple[Node, ...]
    """The reductions that the load is inside, from the outermost."""


class Derivatives(NamedTuple):
    expression: Expression
    """The function itself, simplified. The nodes below are built on its nodes."""
    slope: Node
    """The derivative of the result with respect to the score."""
    loads: tuple[LoadGradient, ...]

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self.expression.result, self.slope, *(load.value for load in self.loads)


def differentiate(expression: Expression, learned: Collection[int] = ()) -> Derivatives:
    """`learned` has the numbers of the tensors that need gradients."""
    tensors = dict(enumerate(expression.tensors))
    if not all(n in tensors and tensors[n].type in (*FLOATS, "f16", "bf16") for n in learned):
        raise ExpressionError("only the expression's floating-point tensors can have gradients")
    return _Differentiator(expression, {tensors[n]: n for n in learned}).run()


def simplified(expression: Expression) -> Expression:
    """Replaces `detach`, `sigmoid` and one-sided min and max, which matter only to derivatives."""
    return Expression.of(_copy(expression, Builder(math.inf))[expression.result])


def _copy(expression: Expression, f: Builder) -> dict[Node, Node]:
    """Each node's simplified copy."""
    copies: dict[Node, Node] = {}
    for node in expression.nodes:
        operands = [copies[operand] for operand in node.operands]
        match node.op:
            case "constant":
                copy = f.constant(node.type, node.value)
            case "number" | "tensor":
                copy = node
            case "load":
                copy = f.load(*operands)
            case "detach":
                copy = operands[0]
            case "sigmoid":
                copy = f("div", 1, f("add", f("exp", f("neg", *operands)), 1))
            case op if op in ONE_SIDED:
                copy = f(op.partition("_")[0], *operands)
            case op:
                copy = f(op, *operands) if operands else f.inputs[op]
        copies[node] = copy
    return copies


class _Partial(NamedTuple):
    """A derivative that is 0 unless `condition` holds. None means a factor of 1, or true."""

    factor: Node | None = None
    condition: Node | None = None


_ONE = _Partial()

# The derivatives of functions of one value, from the value `x` and the result `r`.
_SLOPES: dict[str, Callable[[Builder, Node, Node], Node]] = {
    "neg": lambda f, x, r: f.constant(x.type, -1),
    "exp": lambda f, x, r: r,
    "exp2": lambda f, x, r: f("mul", r, math.log(2)),
    "expm1": lambda f, x, r: f("add", r, 1),
    "log": lambda f, x, r: f("div", 1, x),
    "log2": lambda f, x, r: f("div", 1 / math.log(2), x),
    "log10": lambda f, x, r: f("div", 1 / math.log(10), x),
    "log1p": lambda f, x, r: f("div", 1, f("add", x, 1)),
    "sqrt": lambda f, x, r: f("div", 0.5, r),
    "rsqrt": lambda f, x, r: f("mul", f("mul", r, -0.5), f("mul", r, r)),
    "tanh": lambda f, x, r: f("sub", 1, f("mul", r, r)),
    "sigmoid": lambda f, x, r: f("mul", r, f("sub", 1, r)),
    "erf": lambda f, x, r: f("mul", f("exp", f("neg", f("mul", x, x))), 2 / math.sqrt(math.pi)),
    "sin": lambda f, x, r: f("cos", x),
    "cos": lambda f, x, r: f("neg", f("sin", x)),
    "tan": lambda f, x, r: f("add", f("mul", r, r), 1),
    "atan": lambda f, x, r: f("div", 1, f("add", f("mul", x, x), 1)),
}


def _partials(f: Builder, op: str, r: Node, *operands: Node) -> tuple[_Partial, ...]:
    """The derivatives of an operation's result `r` with respect to each of its operands."""
    x, y = operands[0], operands[-1]
    one, minus_one = f.constant(r.type, 1), f.constant(r.type, -1)
    if op in _SLOPES:
        return (_Partial(_SLOPES[op](f, x, r)),)
    match op:
        case "f16" | "bf16" | "f32" | "f64":
            return (_ONE,)
        case "abs":
            return (_Partial(f("where", f("lt", x, 0), minus_one, one), f("ne", x, 0)),)
        case "add":
            return _ONE, _ONE
        case "sub":
            return _ONE, _Partial(minus_one)
        case "mul":
            return _Partial(y), _Partial(x)
        case "div":
            inverse = f("div", 1, y)
            return _Partial(inverse), _Partial(f("mul", r, f("neg", inverse)))
        case "fmod":
            return _ONE, _Partial(f("round", f("div", f("sub", r, x), y)))
        case "pow":
            by_base = _Partial(f("mul", y, f("pow", x, f("sub", y, 1))), f("ne", y, 0))
            defined = f("or", f("ne", x, 0), f("lt", y, 0))
            return by_base, _Partial(f("mul", r, f("log", x)), defined)
        case "where":
            return _ONE, _Partial(condition=x), _Partial(condition=f("not", x))
    # What is left is `min`, `max` and their one-sided forms.
    low, high = (x, y) if op.startswith("min") else (y, x)
    if op in ONE_SIDED:
        left = f("le" if op.endswith("left") else "lt", low, high)
        return _Partial(condition=left), _Partial(condition=f("not", left))
    share = f("where", f("eq", x, y), 0.5, one)
    return _Partial(share, f("le", low, high)), _Partial(share, f("le", high, low))


def _by_term(f: Builder, reduction: Node) -> _Partial:
    """The derivative of a reduction with respect to one of its terms."""
    counter, count, term = reduction.operands
    if reduction.op == "sum":
        return _ONE
    if reduction.op == "prod":
        is_zero = f("eq", term, 0)
        nonzero = f("where", is_zero, 1, term)
        zeros = f("sum", counter, count, f("i32", is_zero))
        others = f("div", f("prod", counter, count, nonzero), nonzero)
        return _Partial(others, f("eq", zeros, f("i32", is_zero)))
    wins = f("eq", term, reduction)
    return _Partial(f("div", 1, f("sum", counter, count, f(term.type, wins))), wins)


class _Flow(NamedTuple):
    """The derivative of the result along some paths: two factors, and a condition.

    `steady` depends at most on the batch and head. It is kept apart from `varying` so that it is
    computed once, and not for every score.
    """

    steady: Node | None = None
    varying: Node | None = None
    condition: Node | None = None


class _Differentiator:
    def __init__(self, expression: Expression, learned: dict[Node, int]) -> None:
        self._f = Builder(math.inf)
        self._expression, self._learned = expression, learned
        self._copies = _copy(expression, self._f)
        self._loads: list[LoadGradient] = []
        # The nodes through which the score or a learned tensor has a gradient.
        self._active = set(learned)
        for node in expression.nodes:
            passes = node.type in FLOATS and node.op not in ("detach", *ROUNDINGS)
            if node.op == "score" or (passes and self._active.intersection(node.operands)):
                self._active.add(node)

    def run(self) -> Derivatives:
        result = self._expression.result
        to_score = self._propagate(result, _Flow(), ()).values()
        slopes = [self._value(self._merged(flows, "f32"), "f32") for flows in to_score]
        slope = slopes[0] if slopes else self._f.constant("f32", 0)
        return Derivatives(Expression.of(self._copies[result]), slope, tuple(self._loads))

    def _propagate(
        self, root: Node, seed: _Flow, loops: tuple[Node, ...]
    ) -> dict[Node, list[_Flow]]:
        """Backpropagates through one loop level. Returns flows to the score or to outer nodes."""
        f = self._f
        flows = defaultdict(list, {root: [seed]} if root in self._active else {})
        for node in reversed(in_loop([root], loops[-1].operands[0].op if loops else None)):
            if node not in flows or node.op == "score":
                continue
            flow, copy = self._merged(flows.pop(node), node.type), self._copies[node]
            if node.op == "load":
                value = self._value(flow, node.type)
                value = value if value.type == "f32" else f("f32", value)
                self._loads.append(
                    LoadGradient(self._learned[node.operands[0]], copy, value, loops)
                )
            elif node.op in REDUCTIONS:
                seed = self._times(flow, _by_term(f, copy))
                for outer, each in self._propagate(node.operands[2], seed, (*loops, copy)).items():
                    term = self._value(self._merged(each, outer.type), outer.type)
                    flows[outer].append(_Flow(varying=f("sum", *copy.operands[:2], term)))
            else:
                partials = _partials(
                    f, node.op, copy, *map(self._copies.__getitem__, node.operands)
                )
                if node.op in FLOATS:  # The factors change type along with the value.
                    to = node.operands[0].type
                    steady, varying = (x and f(to, x) for x in flow[:2])
                    flow = _Flow(steady, varying, flow.condition)
                for operand, partial in zip(node.operands, partials, strict=True):
                    if operand in self._active:
                        flows[operand].append(self._times(flow, partial))
        return flows

    def _times(self, flow: _Flow, partial: _Partial) -> _Flow:
        steady, varying, condition = flow
        if partial.factor and partial.factor.inputs <= {"b", "h"}:
            steady = self._joined("mul", steady, partial.factor)
        else:
            varying = self._joined("mul", varying, partial.factor)
        return _Flow(steady, varying, self._joined("and", condition, partial.condition))

    def _merged(self, flows: list[_Flow], type: str) -> _Flow:
        if len(flows) == 1:
            return flows[0]
        total = self._joined("add", *(self._value(flow, type) for flow in flows))
        conditions = dict.fromkeys(flow.condition for flow in flows)
        either = None if None in conditions else self._joined("or", *conditions)
        return self._times(_Flow(), _Partial(total, either))

    def _value(self, flow: _Flow, type: str) -> Node:
        value = self._joined("mul", flow.varying, flow.steady) or self._f.constant(type, 1)
        return self._f("where", flow.condition, value, 0) if flow.condition else value

    def _joined(self, op: str, *nodes: Node | None) -> Node | None:
        given = list(filter(None, nodes))
        return functools.reduce(functools.partial(self._f, op), given) if given else None
