"""Joins each linear layer with the norm before it, its siblings, and what follows it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from dsl_kernels.fusion.decoding.program import Instruction, Memory, Operand
from dsl_kernels.fusion.decoding.rewrites.flow import Flow, covers, is_dense, is_settled, reshaped
from dsl_kernels.ops.gated import binding as gated
from dsl_kernels.ops.thin_linear.binding import OP

_LINEAR, _MOST_WEIGHTS = "aten::linear", 3
_NO_NORM = None, None, 0.0


@dataclass(frozen=True)
class _Product:
    at: Instruction
    """The instruction whose place it takes."""
    x: Operand
    weights: tuple[Operand, ...]
    biases: tuple[Operand | None, ...]
    results: tuple[Operand, ...]
    norm: tuple[Operand | None, float | None, float] = _NO_NORM
    activation: str = "none"
    residual: Operand | None = None

    def call(self, flow: Flow) -> Instruction | None:
        weights, biases = ((*each, None, None)[:3] for each in (self.weights, self.biases))
        held = *self.weights, *self.biases, self.norm[0]
        are_constant = all(each is None or each.memory.given is not None for each in held)
        args = self.x, *weights, *biases, *self.norm, self.activation, self.residual, are_constant
        return flow.call(OP, args, self.results)

    def ending_in(self, instruction: Instruction, **fields: Any) -> _Product | None:
        """This product, with one more step whose result is the instruction's."""
        result, product = instruction.results[0], replace(self, at=instruction, **fields)
        if result is None or not is_dense(result) or result.dtype is not self.x.dtype:
            return None
        shape = *self.x.shape[:-1], product.weights[0].shape[0]
        return replace(product, results=(reshaped(result, shape),))


def rewrite(flow: Flow) -> None:
    products = _Products(flow)
    for linear in flow.named(_LINEAR):
        products.add(_plain(linear))
    for product in products.all():
        products.add(_with_norm(flow, product), product)
    for gate in flow.named(gated.OP.name):
        _join_gate(flow, products, gate)
    for extended in _with_activation, _with_residual:
        for product in products.all():
            if reader := flow.only_reader(product.results[0]):
                products.add(extended(product, reader), product)
    _join_siblings(products)
    for product in products.all():
        flow.edits[product.at] = [products.calls[product.at]]


class _Products:
    """The products that the policy serves, by the memory of their first result."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self.by_result = flow, dict[Memory, _Product]()
        self.calls: dict[Instruction, Instruction] = {}

    def all(self) -> list[_Product]:
        return sorted(self.by_result.values(), key=lambda each: self._flow.place[each.at])

    def add(self, product: _Product | None, *parts: _Product) -> bool:
        """Has a product take the place of `parts`, if it has a kernel."""
        if product is None or (
            product.at in self.calls and all(product.at is not x.at for x in parts)
        ):
            return False
        if (call := product.call(self._flow)) is None:
            return False
        for each in parts:
            self.by_result.pop(each.results[0].memory, None)
            self._flow.edits[each.at] = []
        self.by_result[product.results[0].memory], self.calls[product.at] = product, call
        return True


def _plain(linear: Instruction) -> _Product | None:
    (x, weight, bias), result = linear.first_args(3), linear.results[0]
    if result is None or not (is_dense(result) and is_settled(x, weight, bias)):
        return None
    return _Product(linear, x, (weight,), (bias,), (result,))


def _with_norm(flow: Flow, product: _Product) -> _Product | None:
    x, norm = product.x, flow.norm(product.x)
    if not (
        norm and covers(x, norm.result) and is_dense(norm.x) and x.shape[-1] == norm.x.shape[-1]
    ):
        return None
    if any(each is None or each.name != _LINEAR for each in flow.readers[x.memory]):
        return None  # The norm must run anyway.
    return replace(product, x=reshaped(norm.x, x.shape), norm=(norm.weight, norm.eps, norm.offset))


def _join_gate(flow: Flow, products: _Products, instruction: Instruction) -> None:
    """`act(gate) * up`, where the two are whole products or the halves of one."""
    *factors, activation = instruction.args[:3]
    parts = [products.by_result.get(each.memory) for each in factors]
    if not (parts[0] and parts[1]) or (parts[0].x, parts[0].norm) != (parts[1].x, parts[1].norm):
        return
    if any(flow.only_reader(each) is not instruction for each in factors):
        return
    gate, up = _columns(parts[0], factors[0]), _columns(parts[1], factors[1])
    if gate and up:
        weights, biases = zip(gate, up, strict=True)
        joined = parts[0].ending_in(
            instruction, weights=weights, biases=biases, activation=activation
        )
        products.add(joined, parts[0], parts[1])


def _columns(product: _Product, part: Operand) -> tuple[Operand, Operand | None] | None:
    """The rows of the weight and the bias that give `part`, if that is a range of columns."""
    (result,), weight, bias = product.results, product.weights[0], product.biases[0]
    start, count = part.offset - result.offset, part.shape[-1]
    shape = *result.shape[:-1], count
    pairs = zip(part.shape, part.strides, result.strides, strict=False)
    if part.shape != shape or any(n != 1 and a != b for n, a, b in pairs):
        return None
    if (
        product.activation != "none"
        or part.dtype is not result.dtype
        or start + count > result.shape[-1]
    ):
        return None

    def rows(whole: Operand) -> Operand:
        offset = whole.offset + start * whole.strides[0]
        return replace(whole, shape=(count, *whole.shape[1:]), offset=offset)

    return rows(weight), bias and rows(bias)


def _with_activation(product: _Product, reader: Instruction) -> _Product | None:
    activation = {"aten::silu": "silu", "aten::gelu": "gelu"}.get(reader.name)
    if (
        not activation
        or product.activation != "none"
        or not covers(reader.args[0], product.results[0])
    ):
        return None
    is_approximate = reader.kwargs.get("approximate") == "tanh"
    return product.ending_in(reader, activation=activation + "_tanh" * is_approximate)


def _with_residual(product: _Product, reader: Instruction) -> _Product | None:
    terms, result = reader.args, product.results[0]
    if reader.name != "aten::add.Tensor" or reader.kwargs or {*map(type, terms)} != {Operand}:
        return None
    own, other = terms if terms[0].memory is result.memory else terms[::-1]
    is_like = (own.shape, own.dtype) == (other.shape, other.dtype) and is_dense(other)
    if not (is_like and covers(own, result) and is_settled(other)) or other.memory is own.memory:
        return None
    return product.ending_in(reader, residual=reshaped(other, result.shape))


def _join_siblings(products: _Products) -> None:
    """Products of one input run with the first of them, which needs weights that exist by then."""
    families = defaultdict[Any, list[_Product]](list)
    for each in products.all():
        held = *each.weights, *filter(None, each.biases)
        is_plain = each.activation == "none" and each.residual is None
        if is_plain and all(x.memory.given is not None for x in held):
            families[each.x, each.norm].append(each)
    for family in families.values():
        for start in range(0, len(family), _MOST_WEIGHTS):
            parts = family[start : start + _MOST_WEIGHTS]
            fields: Any = {
                name: tuple(getattr(each, name)[0] for each in parts)
                for name in ("weights", "biases", "results")
            }
            products.add(replace(parts[0], **fields), *parts)
