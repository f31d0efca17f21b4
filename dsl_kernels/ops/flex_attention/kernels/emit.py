"""The instructions for each operation of an expression.

These are MLIR operations, not the DSL's arithmetic, which takes several times as long to trace.
None may have undefined behaviour for any operands: the optimiser could then drop a bounds check.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm
from cutlass._mlir.dialects import math as libm

from dsl_kernels.ops.flex_attention.kernels.facts import (
    is_small,
    natural_values,
    sharp_values,
)
from dsl_kernels.policy.expression import (
    COMPARISONS,
    DIVISOR,
    FLOATS,
    NARROW,
    NUMBERS,
    PER_SCORE,
    REDUCTIONS,
    Expression,
    Node,
)

SCALARS = {
    "bool": cutlass.Boolean,
    "i8": cutlass.Int8,
    "u8": cutlass.Int8,
    "i16": cutlass.Int16,
    "i32": cutlass.Int32,
    "i64": cutlass.Int64,
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "f32": cutlass.Float32,
    "f64": cutlass.Float64,
}

Values = Callable[[Node], Any]
"""Returns the value emitted for a node. For a tensor or a divisor, that is a list of scalars."""

_I, _F = arith.CmpIPredicate, arith.CmpFPredicate
_PREDICATES = {
    "lt": (_I.slt, _F.OLT),
    "le": (_I.sle, _F.OLE),
    "eq": (_I.eq, _F.OEQ),
    "ne": (_I.ne, _F.UNE),
}
_ON_INTEGERS = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "min": arith.minsi,
    "max": arith.maxsi,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "abs": libm.absi,
    "neg": lambda x: arith.subi(_like(x, 0), x),
    "not": lambda x: arith.xori(x, _like(x, -1)),
}
# Any float function that is not listed here has the same name in the math dialect.
_ON_FLOATS = {
    "add": arith.addf,
    "sub": arith.subf,
    "mul": arith.mulf,
    "div": arith.divf,
    "fmod": arith.remf,
    "min": arith.minimumf,
    "max": arith.maximumf,
    "neg": arith.negf,
    "abs": libm.absf,
    "pow": libm.powf,
    "round": libm.roundeven,
}
# One instruction each. tanh has a relative error of 2**-11, and the others of about 2**-22.
_APPROXIMATE = {
    "exp2": "ex2.approx.ftz",
    "log2": "lg2.approx",
    "sqrt": "sqrt.approx",
    "rsqrt": "rsqrt.approx",
    "tanh": "tanh.approx",
    "reciprocal": "rcp.approx.ftz",
}


class Emitter:
    def __init__(self, expression: Expression, portable: bool) -> None:
        """Analyses only `expression`, so a derivative's nodes never change how it is computed."""
        self._portable = portable
        self._sharp = sharp_values(expression)
        self._natural = natural_values(expression)

    def emit(self, node: Node, value_of: Values) -> ir.Value:
        op, operands = node.op, list(map(value_of, node.operands))
        if op == "constant":
            return arith.constant(_type(node.type), node.value)
        if op == "where":
            return arith.select(*operands)
        if op in ("and", "or") and node.type == "bool" and not self._portable:
            # Inline PTX stops the compiler from splitting a select on `a & b` into two selects.
            return llvm.inline_asm(_type("bool"), operands, f"{op}.pred $0, $1, $2;", "=b,b,b")
        if op == "load":
            return self._load(node, *operands)
        if op in COMPARISONS:
            return _compare(node, value_of)
        if op in NUMBERS:
            return _convert(operands[0], node.operands[0].type, op)
        if op == "bf16" and self._portable:
            return _round_to_bfloat16(*operands)
        if op in NARROW:
            narrow = arith.truncf if node.type == "f32" else arith.trunci
            return _convert(narrow(_type(op), *operands), op, node.type)
        if op in ("floordiv", "mod"):
            if node.operands[1].type == DIVISOR:
                natural = node.operands[0] in self._natural
                return _divide_by_multiplying(*operands, natural=natural)[op == "mod"]
            return _divide(*operands)[op == "mod"]
        if op in ("shl", "shr"):
            return _shift(*operands, left=op == "shl")
        if node.type not in FLOATS:
            return _ON_INTEGERS[op](*operands)
        if op == "erf" and self._portable:
            return _call_libm("erff" if node.type == "f32" else "erf", *operands)
        if node.type == "f32" and node not in self._sharp:
            return self._smooth(node, *operands)
        return _exact(op, *operands)

    def start(self, reduction: Node) -> ir.Value:
        """The value of a reduction over no terms."""
        type = _type(reduction.type)
        if reduction.op not in ("amin", "amax"):
            one = reduction.op in ("prod", "all")
            return arith.constant(type, float(one) if reduction.type in FLOATS else int(one))
        if reduction.type in FLOATS:
            return arith.constant(type, math.inf if reduction.op == "amin" else -math.inf)
        bound = 1 << (type.width - 1)
        return arith.constant(type, bound - 1 if reduction.op == "amin" else -bound)

    def join(self, reduction: Node, total: ir.Value, term: ir.Value) -> ir.Value:
        op = REDUCTIONS[reduction.op]
        if reduction.type not in FLOATS:
            return _ON_INTEGERS[op](total, term)
        if op == "add" and reduction not in self._sharp:
            return arith.addf(total, term, fastmath=arith.FastMathFlags.contract)
        return _ON_FLOATS[op](total, term)

    def flat_index(self, load: Node, value_of: Values) -> ir.Value:
        """Returns the index that the loaded element would have in a contiguous tensor."""
        tensor, *indices = load.operands
        i64 = _type("i64")
        flat = arith.constant(i64, 0)
        for index, size in zip(indices, value_of(tensor)[1:], strict=False):
            place = _within(value_of(index), size, index in self._natural)
            flat = arith.addi(arith.muli(flat, arith.extui(i64, size)), arith.extui(i64, place))
        return flat

    def _smooth(self, node: Node, x: ir.Value, *rest: ir.Value) -> ir.Value:
        """Emits a float32 operation whose last bits do not matter, with FMAs and approximations."""
        fused = arith.FastMathFlags.contract
        match node.op:
            case "add" | "sub" | "mul":
                return _ON_FLOATS[node.op](x, *rest, fastmath=fused)
            case "div":
                return arith.mulf(x, self._approximate("reciprocal", *rest), fastmath=fused)
            case "exp":
                return self._approximate("exp2", arith.mulf(x, _like(x, math.log2(math.e))))
            case "log":
                logarithm = self._approximate("log2", x)
                return arith.mulf(logarithm, _like(x, math.log(2)), fastmath=fused)
            case op if op in _APPROXIMATE and (op != "tanh" or "score" in node.inputs):
                return self._approximate(op, x)
        return _exact(node.op, x, *rest)

    def _approximate(self, op: str, x: ir.Value) -> ir.Value:
        if not self._portable:
            return llvm.inline_asm(x.type, [x], f"{_APPROXIMATE[op]}.f32 $0, $1;", "=f,f")
        return arith.divf(_like(x, 1.0), x) if op == "reciprocal" else _exact(op, x)

    def _load(self, node: Node, scalars: list[ir.Value], *indices: ir.Value) -> ir.Value:
        tensor, *index_nodes = node.operands
        address, sizes, strides = scalars[0], scalars[1:], scalars[1 + tensor.rank :]
        stored = "u8" if tensor.type == "bool" else tensor.type
        width, i64 = SCALARS[stored].width // 8, _type("i64")
        # Add the least varying index first, so that neighbouring scores share the partial sum.
        for dim in sorted(range(tensor.rank), key=lambda dim: _variation(index_nodes[dim])):
            index = _within(indices[dim], sizes[dim], index_nodes[dim] in self._natural)
            step = arith.muli(strides[dim], _like(strides[dim], width))
            if dim == tensor.rank - 1:
                step = arith.extui(i64, step)
            address = arith.addi(address, arith.muli(arith.extui(i64, index), step))
        pointer = llvm.inttoptr(llvm.PointerType.get(0 if self._portable else 1), address)
        value = llvm.load(_type(stored), pointer, alignment=width, invariant=True)
        if tensor.type == "bool":
            return arith.cmpi(_I.ne, value, _like(value, 0))
        return _convert(value, stored, node.type)


def _type(name: str) -> ir.Type:
    return SCALARS[name].mlir_type


def _like(value: ir.Value, constant: int | float) -> ir.Value:
    return arith.constant(value.type, constant)


def _exact(op: str, *operands: ir.Value) -> ir.Value:
    return (_ON_FLOATS.get(op) or getattr(libm, op))(*operands)


def _call_libm(name: str, x: ir.Value) -> ir.Value:
    """Calls the host's libm, for a function that the compiler can lower only for a GPU."""
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent is not None:
        module = module.parent
    if name not in ir.SymbolTable(module):
        signature = ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{x.type} ({x.type})>"))
        llvm.LLVMFuncOp(
            name, signature, ip=ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
        )
    return llvm.call(x.type, [x], [], [], callee=name)


def _round_to_bfloat16(x: ir.Value) -> ir.Value:
    """Rounds with integer operations, since the host's runtime library has no routine for it."""
    bits = arith.bitcast(_type("i32"), x)
    odd = arith.andi(arith.shrui(bits, _like(bits, 16)), _like(bits, 1))
    bits = arith.andi(arith.addi(arith.addi(bits, odd), _like(bits, 0x7FFF)), _like(bits, -65536))
    return arith.select(arith.cmpf(_F.UNO, x, x), x, arith.bitcast(x.type, bits))


def _variation(node: Node) -> tuple[bool, int]:
    return bool(node.inputs & PER_SCORE), len(node.inputs)


def _within(index: ir.Value, size: ir.Value, natural: bool) -> ir.Value:
    """Wraps a negative index once, then clamps. The size is at least 1."""
    last = arith.subi(size, _like(size, 1))
    if natural:
        return arith.minui(index, last)  # unsigned, so safe even if the index is negative
    wrapped = arith.minui(index, arith.addi(index, size))
    return arith.maxsi(arith.minsi(wrapped, last), _like(size, 0))


def _convert(x: ir.Value, source: str, target: str) -> ir.Value:
    if source == target:
        return x
    widens, to = SCALARS[target].width > SCALARS[source].width, _type(target)
    unsigned = source in ("bool", "u8")
    if SCALARS[source].is_float:
        if target in FLOATS:
            return (arith.extf if widens else arith.truncf)(to, x)
        return llvm.freeze(arith.fptosi(to, x))  # on overflow, arbitrary but not poison
    if target in FLOATS:
        return (arith.uitofp if unsigned else arith.sitofp)(to, x)
    if widens:
        return (arith.extui if unsigned else arith.extsi)(to, x)
    return arith.trunci(to, x)


def _compare(node: Node, value_of: Values) -> ir.Value:
    operands = list(map(value_of, node.operands))
    on_integers, on_floats = _PREDICATES[node.op]
    if node.operands[0].type in FLOATS:
        return arith.cmpf(on_floats, *operands)
    # For `kv < lengths[b]` with int64 lengths, narrow the bound once instead of widening every
    # index.
    for side, (index, bound) in enumerate((node.operands, node.operands[::-1])):
        if index.op == "i64" and is_small(index.operands[0]) and not bound.inputs & PER_SCORE:
            wide = value_of(bound)
            wide = arith.maxsi(arith.minsi(wide, _like(wide, 2**31 - 1)), _like(wide, -(2**31)))
            operands[side] = value_of(index.operands[0])
            operands[1 - side] = arith.trunci(_type("i32"), wide)
            break
    return arith.cmpi(on_integers, *operands)


def _divide(x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Python's divmod. Dividing by 0 gives (0, 0), and INT_MIN // -1 wraps around."""
    zero, one = _like(x, 0), _like(x, 1)
    trivial = arith.cmpi(_I.ule, arith.addi(y, one), one)  # 0 or -1, on which hardware may trap
    safe = arith.select(trivial, one, y)
    quotient = arith.divsi(x, safe)
    rest = arith.subi(x, arith.muli(quotient, safe))
    signs_differ = arith.cmpi(_I.slt, arith.xori(rest, safe), zero)
    too_high = arith.andi(signs_differ, arith.cmpi(_I.ne, rest, zero))
    quotient = arith.select(too_high, arith.subi(quotient, one), quotient)
    return (
        arith.select(trivial, arith.muli(x, y), quotient),
        arith.select(too_high, arith.addi(rest, safe), rest),
    )


def _divide_by_multiplying(
    x: ir.Value, scalars: list[ir.Value], *, natural: bool
) -> tuple[ir.Value, ir.Value]:
    """Python's divmod for a positive divisor, using that x // d is ~(~x // d)."""
    divisor, multiplier, shift = scalars
    i32, i64 = x.type, multiplier.type
    sign = _like(x, 0) if natural else arith.shrsi(x, _like(x, 31))
    # Showing that both factors have 32 bits makes the product one instruction.
    multiplier = arith.extui(i64, arith.trunci(i32, multiplier))
    product = arith.muli(arith.extui(i64, arith.xori(x, sign)), multiplier)
    quotient = arith.trunci(i32, arith.shrui(product, arith.extui(i64, shift)))
    quotient = arith.xori(quotient, sign)
    return quotient, arith.subi(x, arith.muli(quotient, divisor))


def _shift(x: ir.Value, by: ir.Value, *, left: bool) -> ir.Value:
    """As in PyTorch, a negative or excessive count shifts every bit out."""
    most = _like(x, x.type.width - 1)
    bounded = arith.minui(by, most)
    if not left:
        return arith.shrsi(x, bounded)
    return arith.select(arith.cmpi(_I.ule, by, most), arith.shli(x, bounded), _like(x, 0))
