"""The queries, keys and values of attention's two products, and the layout of its result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.examples import SMALL_SIZES
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.symbols import size_of
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape, actions_in

NAMES = {"matmul", "bmm", "einsum"}
_ORDERS = (0, 1, 2, 3), (0, 2, 1, 3)
_UNUSUAL = "its products are not those of queries, keys and values"


class Heads(NamedTuple):
    """With its dimensions in `order`, the action's result is [batch, heads, length, size].

    One of three dimensions has no batch.
    """

    action: Action
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *(self.action.result.shape[dim] for dim in self.order))[-4:]


class Operands(NamedTuple):
    heads: tuple[Heads, Heads, Heads]
    weights: Action
    dtype: torch.dtype
    """That of the result, in which the kernel takes all three."""
    result_order: tuple[int, ...]
    """Turns [batch, heads, length, size] into the result."""


def operands(tape: Tape, first: Action, second: Action, live: set[Action]) -> Operands:
    """`live` are the actions that follow from the first product."""
    factors, (*batch, row, column) = _letters(first)
    (query, of_query), (key, of_key) = factors if row in factors[0][1] else factors[::-1]
    inner = set(of_query).difference(batch, row)
    q = _heads(query, of_query, [*batch, row, *inner])
    k = _heads(key, of_key, [*batch, column, *inner])

    factors, of_result = _letters(second)
    (weights, of_weights), (value, of_value) = factors if factors[0][0] in live else factors[::-1]
    *batch, row, column = of_weights
    inner = set(of_value).difference(batch, column)
    v = _heads(value, of_value, [*batch, column, *inner])
    if value in live or sorted(of_result) != sorted([*batch, row, *inner]) or column in of_result:
        raise Mismatch(_UNUSUAL)
    order = tuple(map([*batch, row, *inner].index, of_result))

    dtype = second.result.dtype
    if first.result.dtype != dtype:  # Some code widens q and k, which the kernel does too.
        q, k = (_narrow(tape, each, dtype) for each in (q, k))
    _check_sizes(tape, first, q, k, v)
    return Operands((q, *unrepeated(tape, k, v)), weights, dtype, order)


def _check_sizes(tape: Tape, first: Action, q: Heads, k: Heads, v: Heads) -> None:
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or k.shape[1] not in (1, q.shape[1]):
        raise Mismatch("it broadcasts its queries, keys or values")
    if q.shape[3] in SMALL_SIZES or v.shape[3] in SMALL_SIZES:
        raise Mismatch("the size of its heads follows the batch")
    # A length that was taken for the heads would need a trace for each of its values.
    has_heads = any(len(each.result.shape) == 4 for each in tape.arguments)
    sizes = [*enumerate(first.result.shape)][-2:]
    if has_heads and any(size > 1 and dim not in first.varying for dim, size in sizes):
        raise Mismatch("it has a length that is fixed")


def unrepeated(tape: Tape, key: Heads, value: Heads) -> tuple[Heads, Heads]:
    """The keys and values with the fewest heads that give these when each head is repeated."""
    keys, values = ({x.shape[1]: x for x in _sources(tape, each)} for each in (key, value))
    heads = min(keys.keys() & values.keys())
    return (key, value) if heads == key.shape[1] else (keys[heads], values[heads])


def measure_operands(tape: Tape, first: Action, operands: Operands, scores: set[Action]) -> None:
    """Has the code take from q and k the sizes and dtype of its scores, which are not made."""
    (query, key, _), rank = operands.heads, len(first.result.shape)
    for number in tape.of_kind(Kind.NUMBER):
        if number.function is size_of and number.args[0] in scores:
            source, dim = number.args
            if source.resized.shape == first.resized.shape:
                heads, dim = (key, dim - 1) if dim == rank - 1 else (query, dim)
                number.become("size", size_of, (heads.action, heads.order[dim]), {})
    for cast in set(tape.of_kind(Kind.CAST)).difference(scores):
        x, like = (*cast.args, None)[:2]
        if like in scores and like.result.dtype == query.action.result.dtype:
            cast.become(cast.name, cast.function, (x, query.action), cast.kwargs)


def memory_order(tape: Tape, result: Action) -> tuple[int, ...] | None:
    """The result's dimensions in the order of a contiguous copy, if only such a copy is used."""
    order, last = [*range(len(result.result.shape))], result
    while True:
        readers = [each for each in tape.actions if last in each.operands]
        if len(readers) != 1 or last in actions_in(tape.result):
            return None
        before, last = last.result, readers[0]
        numbers = [each for each in last.leaves[1:] if type(each) is int]
        if last.name == "transpose" and len(numbers) == 2:
            order[numbers[0]], order[numbers[1]] = order[numbers[1]], order[numbers[0]]
        elif last.name == "permute" and len(numbers) == len(order):
            order = [order[dim] for dim in numbers]
        elif last.name != "reshape" or last.result.shape != before.shape:
            is_copy = last.name in ("contiguous", "reshape", "flatten")
            return tuple(order) if is_copy and last.result.is_contiguous else None


def _letters(product: Action) -> tuple[list[tuple[Action, list[str]]], list[str]]:
    """Each factor with its subscripts, and those of the result."""
    rank = len(product.result.shape)
    if rank not in (3, 4) or [len(each.result.shape) for each in product.operands] != [rank] * 2:
        raise Mismatch("its products do not have three or four dimensions")
    equation = product.args[0] if product.name == "einsum" else "...ij,...jk->...ik"
    if type(equation) is not str or product.kwargs:
        raise Mismatch(_UNUSUAL)
    terms = [each.replace(" ", "") for each in equation.replace("->", ",").split(",")]
    terms = [each.replace("...", "0123"[: rank + 3 - len(each)]) for each in terms]
    if [len(set(each)) for each in terms] != [rank] * 3:
        raise Mismatch(_UNUSUAL)
    return [*zip(product.operands, map(list, terms), strict=False)], list(terms[2])


def _heads(action: Action, letters: Sequence[str], wanted: Sequence[str]) -> Heads:
    if sorted(letters) != sorted(wanted):
        raise Mismatch(_UNUSUAL)
    return Heads(action, tuple(map(letters.index, wanted)))


def _narrow(tape: Tape, heads: Heads, dtype: torch.dtype) -> Heads:
    """The same values, from before they were widened."""
    for each in _sources(tape, heads):
        if each.action.result.dtype == dtype and each.shape == heads.shape:
            return each
    raise Mismatch("its two products differ in dtype")


def _sources(tape: Tape, heads: Heads) -> Iterator[Heads]:
    """`heads`, and each earlier tensor that has only been moved, widened or repeated into it."""
    yield heads
    action, rank = heads.action, len(heads.order)
    orders = dict.fromkeys([heads.order, *(_ORDERS if rank == 4 else [(0, 1, 2)])])
    while action.kind in (Kind.MOVE, Kind.CAST) and len(action.operands) == 1:
        source = action.operands[0]
        if source.result is None or not _holds(action.result.dtype, source.result.dtype):
            return
        action = source
        for each in (Heads(action, x) for x in orders if len(action.result.shape) == rank):
            (batch, count, *rest), (wanted_batch, wanted, *wanted_rest) = each.shape, heads.shape
            is_like = (batch, rest) == (wanted_batch, wanted_rest) and wanted % count == 0
            if is_like and _repeats(tape, each, heads):
                yield each
                break


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return narrow.is_floating_point and torch.promote_types(wide, narrow) == wide


def _repeats(tape: Tape, source: Heads, heads: Heads) -> bool:
    back = [heads.order.index(dim) for dim in range(len(heads.order))]
    group = heads.shape[1] // source.shape[1]

    def repeated(x: Tensor) -> list[Tensor]:
        return [x.permute(source.order).repeat_interleave(group, -3).permute(back)]

    with suppress(Mismatch):
        return Probe(tape, [source.action], [heads.action]).agrees_with(repeated)
    return False
