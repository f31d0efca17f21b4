"""PyTorch's elementwise operations, in terms of an expression's.

Each rule takes the graph and then PyTorch's own parameters, under PyTorch's names for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from dsl_kernels.ops.flex_attention.trace.values import (
    Graph,
    Number,
    Operand,
    Value,
    floating,
    promoted,
)
from dsl_kernels.policy.expression import (
    DIVISOR,
    FLOATS,
    FUNCTIONS,
    ROUNDINGS,
    Builder,
    ExpressionError,
    Node,
)

Rule = Callable[..., Value]
Formula = Callable[..., Node]
"""Takes a builder and nodes."""

# These exponents get specialised code. The list is short, so an exponent that keeps changing causes
# only a few compiles.
_EXPONENTS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)


def arithmetic(g: Graph, dtype: torch.dtype, formula: Formula, *operands: Operand) -> Value:
    """Like PyTorch, computes a narrow dtype in a wider one and rounds once."""
    values = [g.tensor(x, dtype, rounded=False) for x in operands]
    return g.map(dtype, lambda *nodes: g.convert(formula(g.build, *nodes), dtype), *values)


def _op(name: str) -> Formula:
    return lambda f, *nodes: f(name, *nodes)


def _or_on_bools(name: str, on_bools: str) -> Formula:
    return lambda f, x, y: f(on_bools if x.type == "bool" else name, x, y)


def _saturate(f: Builder, name: str, x: Node, bound: Node | float) -> Node:
    """As in `relu`, a value that equals its bound has no gradient."""
    return f(f"{name}_right" if x.type in FLOATS else name, x, bound)


def _hardtanh(f: Builder, x: Node, low: Node | float, high: Node | float) -> Node:
    return _saturate(f, "min", _saturate(f, "max", x, low), high)


def _unary(formula: Formula, result: Callable[[Any], torch.dtype] = lambda dtype: dtype) -> Rule:
    return lambda g, input: arithmetic(g, result(promoted(input)), formula, input)


def _binary(formula: Formula, result: Callable[[Any], torch.dtype] = lambda dtype: dtype) -> Rule:
    return lambda g, input, other: arithmetic(
        g, result(promoted(input, other)), formula, input, other
    )


def _function(formula: Formula) -> Rule:
    return _unary(formula, floating)


def _comparison(name: str, *, swapped: bool = False) -> Rule:
    def rule(g: Graph, input: Operand, other: Operand) -> Value:
        dtype = promoted(input, other)
        values = [
            g.tensor(x, torch.int32 if dtype == torch.bool else dtype) for x in (input, other)
        ]
        return g.map(torch.bool, functools.partial(g.build, name), *values[:: -1 if swapped else 1])

    return rule


def _test(formula: Formula) -> Rule:
    def rule(g: Graph, input: Operand) -> Value:
        value = g.tensor(input, torch.promote_types(promoted(input), torch.float32))
        return g.map(torch.bool, functools.partial(formula, g.build), value)

    return rule


def _scaled(rule: Rule) -> Rule:
    def scaled(g: Graph, input: Operand, other: Operand, *, alpha: Operand | None = None) -> Value:
        if alpha is not None:
            other = mul(g, g.tensor(other, promoted(input, other)), alpha)
        return rule(g, input, other)

    return scaled


def _division(name: str, on_floats: Formula) -> Rule:
    def rule(g: Graph, input: Operand, other: Operand) -> Value:
        dtype = promoted(input, other)
        if dtype.is_floating_point:
            return arithmetic(g, dtype, on_floats, input, other)
        if dtype == torch.int32 and isinstance(other, Number):
            read = other.read
            if g.ask(lambda tape: read(tape) > 0):
                divisor = g.argument(DIVISOR, read)
                return arithmetic(g, dtype, lambda f, x: f(name, x, divisor), input)
        return arithmetic(g, dtype, _op(name), input, other)

    return rule


def _overshoots(f: Builder, rest: Node, y: Node) -> Node:
    """Whether a nonzero remainder and the divisor have opposite signs."""
    return f("and", f("ne", rest, 0), f("xor", f("lt", rest, 0), f("lt", y, 0)))


def _remainder(f: Builder, x: Node, y: Node) -> Node:
    rest = f("fmod", x, y)
    return f("where", _overshoots(f, rest, y), f("add", rest, y), rest)


def _floor_divide(f: Builder, x: Node, y: Node) -> Node:
    # Not floor(x / y), which is one too high where the quotient rounds up to an integer.
    rest = f("fmod", x, y)
    whole = f("round", f("div", f("sub", x, rest), y))
    floor = f("where", _overshoots(f, rest, y), f("sub", whole, 1), whole)
    return f("where", f("eq", y, 0), f("div", x, y), floor)


def _fmod(f: Builder, x: Node, y: Node) -> Node:
    if x.type in FLOATS:
        return f("fmod", x, y)
    rest = f("mod", x, y)
    return f("where", _overshoots(f, rest, x), f("sub", rest, y), rest)


def _truncated_quotient(f: Builder, x: Node, y: Node) -> Node:
    if x.type in FLOATS:
        return f("trunc", f("div", x, y))
    return f("floordiv", f("sub", x, _fmod(f, x, y)), y)


def _div(g: Graph, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    rules = {None: true_divide, "floor": floor_divide, "trunc": _binary(_truncated_quotient)}
    if rounding_mode not in rules:
        raise ExpressionError(f"rounding_mode cannot be {rounding_mode!r}")
    return rules[rounding_mode](g, input, other)


def _pow(g: Graph, input: Operand, exponent: Operand) -> Value:
    dtype = promoted(input, exponent)
    if isinstance(exponent, Number):
        read = exponent.read
        if not dtype.is_floating_point and g.ask(lambda tape: read(tape) < 0):
            raise ExpressionError("integers to negative integer powers are not allowed")
        known = g.ask(lambda tape: read(tape) if read(tape) in _EXPONENTS else None)
        if known is not None:
            return arithmetic(g, dtype, lambda f, x: _known_power(f, x, known), input)
    formula = _op("pow") if dtype.is_floating_point else _integer_power
    return arithmetic(g, dtype, formula, input, exponent)


def _known_power(f: Builder, x: Node, exponent: float) -> Node:
    if abs(exponent) == 0.5:
        return f("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent < 0:
        return f("div", 1, _known_power(f, x, -exponent))
    if exponent == 0:
        return f.constant(x.type, 1)
    return functools.reduce(functools.partial(f, "mul"), [x] * int(exponent))


def _integer_power(f: Builder, x: Node, exponent: Node) -> Node:
    # From 64 on, only 0, 1 and -1 do not overflow, and for those only the parity matters.
    bits = f("min", f("abs", exponent), f("or", f("and", exponent, 1), 62))
    result, square = f.constant(x.type, 1), x
    for bit in range(6):
        square = f("mul", square, square) if bit else x
        result = f("where", f("ne", f("and", bits, 1 << bit), 0), f("mul", result, square), result)
    return f("where", f("and", f("lt", exponent, 0), f("ne", f("abs", x), 1)), 0, result)


def where(g: Graph, condition: Operand, input: Operand, other: Operand) -> Value:
    if promoted(condition) != torch.bool:
        raise ExpressionError(f"the condition must be boolean, not {promoted(condition)}")
    dtype = promoted(input, other)
    values = g.tensor(condition, torch.bool), g.tensor(input, dtype), g.tensor(other, dtype)
    return g.map(dtype, functools.partial(g.build, "where"), *values)


def _clamp(g: Graph, input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    bounds = {name: x for name, x in (("max", min), ("min", max)) if x is not None}
    if not bounds:
        raise ExpressionError("at least one of min and max must be given")
    value = g.tensor(input, promoted(input, *bounds.values()))
    by_tensor = any(isinstance(bound, Value) for bound in bounds.values())
    for name, bound in bounds.items():
        rule = maximum if name == "max" else minimum
        if value.dtype.is_floating_point:
            rule = _binary(_op(name + _tie_in_clamp(by_tensor)))
        value = rule(g, value, g.tensor(bound, value.dtype))
    return value


@functools.cache
def _tie_in_clamp(by_tensor: bool) -> str:
    """Returns the suffix of the min or max op that matches `clamp`'s gradient at a tie.

    PyTorch's releases differ in whether the value or the bound gets that gradient, so this tests
    the installed one.
    """
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu")
        node: Any = one.clone().requires_grad_().clamp(min=one if by_tensor else 1).grad_fn
        share = node(one)[0] if by_tensor else node(one)
    return {1.0: "_left", 0.5: "", 0.0: "_right"}[share.item()]


def _softplus(f: Builder, x: Node) -> Node:
    return f("add", f("max", x, 0), f("log1p", f("exp", f("neg", f("abs", x)))))


def _scaled_softplus(f: Builder, x: Node, beta: Node, threshold: Node) -> Node:
    scaled = f("mul", x, beta)
    return f("where", f("lt", threshold, scaled), x, f("div", _softplus(f, scaled), beta))


def _gelu(g: Graph, input: Operand, *, approximate: str = "none") -> Value:
    def formula(f: Builder, x: Node) -> Node:
        if approximate == "none":
            return f("mul", f("mul", x, 0.5), f("add", f("erf", f("mul", x, 0.5**0.5)), 1))
        cubic = f("mul", x, f("add", f("mul", f("mul", x, x), 0.044715), 1))
        return f("mul", x, f("sigmoid", f("mul", cubic, math.sqrt(8 / math.pi))))

    if approximate not in ("none", "tanh"):
        raise ExpressionError(f"approximate cannot be {approximate!r}")
    return _function(formula)(g, input)


def _activation(formula: Formula, **defaults: float) -> Rule:
    """Makes the rule for a torch.nn.functional activation. `defaults` are its extra parameters."""

    def rule(g: Graph, input: Operand, *args: Any, inplace: bool = False, **kwargs: Any) -> Value:
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        if inplace or max(len(args), len(given)) > len(defaults):
            raise ExpressionError("inplace=True is not supported")
        return arithmetic(g, promoted(input), formula, input, *given.values())

    return rule


def _sign(f: Builder, x: Node) -> Node:
    return f("sub", f(x.type, f("lt", 0, x)), f(x.type, f("lt", x, 0)))


def _rounding(name: str) -> Rule:
    return _unary(lambda f, x: f(name, x) if x.type in FLOATS else x)


def _logical(name: str) -> Rule:
    return _binary(_op(name), lambda dtype: torch.bool)


def _filled(g: Graph, shape: Any, fill: Operand, dtype: torch.dtype) -> Value:
    node = g.tensor(fill, dtype).at(())
    return g.lazy(dtype, shape, lambda index: node)


def _full_like(
    g: Graph, input: Value, fill_value: Operand, *, dtype: Any = None, **placement: Any
) -> Value:
    return _filled(g, input.shape, fill_value, dtype or input.dtype)


def _new_full(
    g: Graph, input: Value, size: Any, fill_value: Operand, *, dtype: Any = None, **placement: Any
) -> Value:
    return _filled(g, [length.read for length in size], fill_value, dtype or input.dtype)


def _to(g: Graph, input: Value, *args: Any, **kwargs: Any) -> Value:
    """Whatever the device, the value stays in the kernel. Returns `input` if PyTorch would."""
    targets = [getattr(x, "dtype", x) for x in (*args, *kwargs.values()) if type(x) is not Number]
    dtype = next((x for x in targets if isinstance(x, torch.dtype)), input.dtype)
    return _clone(g, g.tensor(input, dtype)) if kwargs.get("copy") else g.tensor(input, dtype)


def _type(g: Graph, input: Value, dtype: Any) -> Value:
    return g.tensor(input, dtype)


def _clone(g: Graph, input: Value, *, memory_format: Any = None) -> Value:
    return Value(input.dtype, input.shape, input.at)


def detached(g: Graph, input: Value) -> Value:
    """A copy that no gradient flows through."""
    return g.map(input.dtype, lambda x: g.build("detach", x) if x.type in FLOATS else x, input)


def _detach(g: Graph, input: Value) -> Value:
    result = detached(g, input)
    result.shared, result.twins = input.shared, input.twins
    result.twins += [input, result]
    return result


def _new_tensor(g: Graph, input: Value, data: Operand, **options: Any) -> Value:
    return _new_full(
        g, input, (), detached(g, data) if isinstance(data, Value) else data, **options
    )


def _as_tensor(g: Graph, data: Value, dtype: Any = None, device: Any = None) -> Value:
    if not isinstance(data, Value):
        raise ExpressionError("a list of traced values is not supported")
    return g.tensor(data, dtype or data.dtype)


add = _binary(_or_on_bools("add", "or"))
sub = _binary(_op("sub"))
mul = _binary(_or_on_bools("mul", "and"))
minimum = _binary(_or_on_bools("min", "and"))
maximum = _binary(_or_on_bools("max", "or"))
true_divide = _binary(_op("div"), floating)
floor_divide = _division("floordiv", _floor_divide)

_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}

# Each key is an operation's name, followed by its aliases.
RULES: dict[str, Rule] = {
    "add": _scaled(add),
    "sub subtract": _scaled(sub),
    "rsub": lambda g, input, other: sub(g, other, input),
    "mul multiply": mul,
    "div divide truediv": _div,
    "true_divide": true_divide,
    "floor_divide floordiv": floor_divide,
    "remainder mod": _division("mod", _remainder),
    "fmod": _binary(_fmod),
    "pow": _pow,
    "square": _unary(lambda f, x: f("mul", x, x)),
    "reciprocal": _function(lambda f, x: f("div", 1, x)),
    "neg negative": _unary(_op("neg")),
    "abs absolute": _unary(_op("abs")),
    "sign sgn": _unary(_sign),
    "minimum": minimum,
    "maximum": maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda g, input, min: _clamp(g, input, min=min),
    "clamp_max": lambda g, input, max: _clamp(g, input, max=max),
    "lerp": lambda g, input, end, weight: add(g, input, mul(g, sub(g, end, input), weight)),
    **{name: _rounding(name) for name in ROUNDINGS},
    "frac": _unary(lambda f, x: f("sub", x, f("trunc", x))),
    **{name: _function(_op(name)) for name in FUNCTIONS},
    "arctan": _function(_op("atan")),
    "sigmoid expit": _function(_op("sigmoid")),
    "log_sigmoid": _function(lambda f, x: f("neg", _softplus(f, f("neg", x)))),
    "gelu": _gelu,
    "relu": _activation(lambda f, x: _saturate(f, "max", x, 0)),
    "relu6": _activation(lambda f, x: _hardtanh(f, x, 0, 6)),
    "silu": _activation(lambda f, x: f("mul", x, f("sigmoid", x))),
    "mish": _activation(lambda f, x: f("mul", x, f("tanh", _softplus(f, x)))),
    "softsign": _activation(lambda f, x: f("div", x, f("add", f("abs", x), 1))),
    "softplus": _activation(_scaled_softplus, beta=1.0, threshold=20.0),
    "elu": _activation(
        lambda f, x, alpha: f("where", f("lt", 0, x), x, f("mul", f("expm1", x), alpha)), alpha=1.0
    ),
    "leaky_relu": _activation(
        lambda f, x, slope: f("where", f("lt", 0, x), x, f("mul", x, slope)), negative_slope=0.01
    ),
    "hardtanh": _activation(_hardtanh, min_val=-1.0, max_val=1.0),
    "lt less": _comparison("lt"),
    "le less_equal": _comparison("le"),
    "gt greater": _comparison("lt", swapped=True),
    "ge greater_equal": _comparison("le", swapped=True),
    "eq": _comparison("eq"),
    "ne not_equal": _comparison("ne"),
    "isnan": _test(lambda f, x: f("ne", x, x)),
    "isinf": _test(lambda f, x: f("eq", f("abs", x), math.inf)),
    "isneginf": _test(lambda f, x: f("eq", x, -math.inf)),
    "isposinf": _test(lambda f, x: f("eq", x, math.inf)),
    "isfinite": _test(lambda f, x: f("lt", f("abs", x), math.inf)),
    **{f"bitwise_{name} {name}": _binary(_op(name)) for name in ("and", "or", "xor")},
    "bitwise_not": _unary(_op("not")),
    "bitwise_left_shift lshift": _binary(_op("shl")),
    "bitwise_right_shift rshift": _binary(_op("shr")),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "logical_not": _unary(_op("not"), lambda dtype: torch.bool),
    "where": where,
    "Tensor.where": lambda g, input, condition, other: where(g, condition, input, other),
    "masked_fill": lambda g, input, mask, value: where(
        g, mask, g.tensor(value, input.dtype), input
    ),
    **{name: functools.partial(_type, dtype=dtype) for name, dtype in _CASTS.items()},
    "to cuda": _to,
    "type": _type,
    "type_as": lambda g, input, other: g.tensor(input, other.dtype),
    "as_tensor": _as_tensor,
    "tensor": lambda g, *args, **kwargs: detached(g, _as_tensor(g, *args, **kwargs)),
    "clone": _clone,
    "positive contiguous": lambda g, input: input,
    "detach": _detach,
    "full_like": _full_like,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "new_full": _new_full,
    "new_zeros": functools.partial(_new_full, fill_value=0),
    "new_ones": functools.partial(_new_full, fill_value=1),
    "new_tensor": _new_tensor,
}
