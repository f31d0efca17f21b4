"""Rotary embedding of one or two tensors. The actions that prepare cos and sin run unchanged."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import Examples, Pattern, Rewrite, Where, kernel_of
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape
from dsl_kernels.fusion.vocabulary import CUTS, JOINS, PRODUCTS
from dsl_kernels.ops.rotary import formula
from dsl_kernels.ops.rotary.binding import OP
from dsl_kernels.ops.rotary.formula import Form

kernel = kernel_of(OP)


def is_hinted(words: set[str]) -> bool:
    needed = JOINS, {"*", *PRODUCTS}, {"-", "neg", "sub"}
    return "view_as_complex" in words or not any(map(words.isdisjoint, needed))


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    """Guessed calls. All batch dimensions have one size, so that any order of dimensions fits."""
    held = [each.shape[-1] for each in (module.buffers() if module else ()) if each.ndim > 1]
    widths = dict.fromkeys([*held, *(2 * each for each in held), *sizes, 64])
    positions = [Example((3, 3), torch.int64)] * (arguments - 4)
    for width, heads, rank in itertools.product(widths, (2, 1), (4, 3)):
        if not 0 <= (tables := arguments - len(positions) - heads) <= 2 or arguments > 5:
            continue
        head = Example((3,) * (rank - 1) + (width,), torch.bfloat16)
        for batch, size in itertools.product((2, 1, 3), (width, width // 2, 2 * width)):
            table = Example((3,) * batch + (size,), torch.bfloat16)
            yield (head,) * heads + (table,) * tables + tuple(positions)


def is_near(tape: Tape) -> bool:
    function = tape.function.forward if isinstance(tape.function, nn.Module) else tape.function
    if tape.refusal and inspect.signature(function).parameters.keys() >= {"cos", "sin"}:
        return True
    names = tape.names()
    return "view_as_complex" in names or not any(map(names.isdisjoint, (CUTS, JOINS, PRODUCTS)))


def match(tape: Tape) -> Rewrite:
    results = [tape.result] if isinstance(tape.result, Action) else tape.result
    if "view_as_complex" in tape.names():
        raise Mismatch("it multiplies complex numbers")
    are_tensors = isinstance(results, (tuple, list)) and all(type(x) is Action for x in results)
    if not are_tensors or len(results) > 2 or tape.of_kind(Kind.CHILD, Kind.MATMUL):
        raise Mismatch("it does more than rotate one tensor or two")
    mismatch = Mismatch("its results are not shaped like its inputs")
    tensors = tape.arguments
    for heads in itertools.permutations(tensors, len(results)):
        if all(a.result.shape == b.result.shape for a, b in zip(heads, results, strict=True)):
            try:
                return _rewrite(tape, heads, results)
            except Mismatch as error:
                mismatch = error if heads[0] is tensors[0] or len(tensors) == 1 else mismatch
    raise mismatch


def _rewrite(tape: Tape, heads: Sequence[Action], results: Sequence[Action]) -> Rewrite:
    rotation = tape.after(heads).intersection(tape.between(heads, results))
    read = (each for action in tape.actions if action in rotation for each in action.operands)
    tables = list(dict.fromkeys(each for each in read if each not in (*rotation, *heads)))
    if len(tables) != 2:
        raise Mismatch("it does not multiply by one table of cosines and one of sines")
    cos, sin, form = _variety(Probe(tape, [*heads, *tables], results), tables)

    layouts = [action.result for action in results]
    keeps_order = all(a.order == b.result.order for a, b in zip(layouts, heads, strict=True))
    if len({each.dtype for each in layouts}) > 1:
        raise Mismatch("its results differ in dtype")
    if not (keeps_order or all(each.is_contiguous for each in layouts)):
        raise Mismatch("it lays its results out differently from its inputs")
    form = form._replace(out_dtype=layouts[0].dtype, contiguous=not keeps_order)
    if not rotation.isdisjoint(tape.between((), tables, by="inputs")):
        raise Mismatch("its tables depend on what it rotates")

    def launch(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Any:
        return kernel(q, k, cos, sin, *form)

    inputs = *[*heads, None][:2], _broadcast(cos), _broadcast(sin)
    return Rewrite("interleaved" if form.interleaved else "halves", launch, inputs, results)


def _broadcast(table: Action) -> Action:
    """The table, without a first dimension of 1 that the kernel would add by broadcasting."""
    given = table.operands[0] if table.name == "unsqueeze" else table
    if given.kind is Kind.ARGUMENT and table.result.shape == (1, *given.result.shape):
        return given
    return table


def _variety(probe: Probe, tables: list[Action]) -> tuple[Action, Action, Form]:
    """Finds which table is cos and which is sin, and how the elements are paired."""
    for is_swapped, interleaved, per_pair in itertools.product((False, True), repeat=3):
        form, order = Form(interleaved, per_pair), slice(None, None, -1 if is_swapped else 1)

        def candidate(*inputs: Tensor, form: Form = form, order: slice = order) -> list[Tensor]:
            cos, sin = inputs[-2:][order]
            return [formula.rotary_embedding(x, None, cos, sin, form)[0] for x in inputs[:-2]]

        with suppress(RuntimeError):  # The tables are too wide for this variety.
            if probe.agrees_with(candidate):
                cos, sin = tables[order]
                return cos, sin, form
    raise Mismatch("its values are not those of x * cos + rotated(x) * sin")


PATTERN = Pattern(
    title="rotary embedding",
    op=OP,
    where=Where.FORWARD | Where.METHOD | Where.FUNCTION,
    is_hinted=is_hinted,
    examples=examples,
    is_near=is_near,
    match=match,
)
