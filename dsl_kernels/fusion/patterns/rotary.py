"""Rotary embedding of one or two tensors. The steps that prepare cos and sin run unchanged."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import Examples, Pattern, Plan, kernel_of
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.tape import Kind, Mismatch, Step, Tape, replay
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
    names = tape.names()
    return "view_as_complex" in names or not any(map(names.isdisjoint, (CUTS, JOINS, PRODUCTS)))


def match(tape: Tape) -> Plan:
    results = [tape.result] if isinstance(tape.result, Step) else tape.result
    if "view_as_complex" in tape.names():
        raise Mismatch("it multiplies complex numbers")
    if len(results) > 2 or any(step.kind is Kind.PROJECTION for step in tape.steps):
        raise Mismatch("it does more than rotate one tensor or two")
    mismatch = Mismatch("its results are not shaped like its inputs")
    tensors = [step for step in tape.arguments if step.result]
    for heads in itertools.permutations(tensors, len(results)):
        if all(a.result.shape == b.result.shape for a, b in zip(heads, results, strict=True)):
            try:
                return _plan(tape, heads, results)
            except Mismatch as error:
                mismatch = error if heads[0] is tensors[0] or len(tensors) == 1 else mismatch
    raise mismatch


def _plan(tape: Tape, heads: Sequence[Step], results: Sequence[Step]) -> Plan:
    rotation = tape.after(heads).intersection(tape.between(heads, results))
    read = (each for step in tape.steps if step in rotation for each in step.sources)
    tables = list(dict.fromkeys(each for each in read if each not in (*rotation, *heads)))
    if len(tables) != 2:
        raise Mismatch("it does not multiply by one table of cosines and one of sines")
    cos, sin, form = _variety(Probe(tape, [*heads, *tables], results), tables)

    layouts = [step.result for step in results]
    keeps_order = all(a.order == b.result.order for a, b in zip(layouts, heads, strict=True))
    if len({each.dtype for each in layouts}) > 1:
        raise Mismatch("its results differ in dtype")
    if not (keeps_order or all(each.is_contiguous for each in layouts)):
        raise Mismatch("it lays its results out differently from its inputs")
    form = form._replace(out_dtype=layouts[0].dtype, contiguous=not keeps_order)
    preparation = tape.part((), tables)
    if not rotation.isdisjoint(preparation):
        raise Mismatch("its tables depend on what it rotates")
    q, k, container = heads[0], heads[1] if heads[1:] else None, type(tape.result)

    def run(module: nn.Module | None, arguments: Sequence[Any]) -> Any:
        values = tape.start(module, arguments)
        replay(preparation, values)
        pair = kernel(values[q], k and values[k], values[cos], values[sin], *form)
        if pair is None:
            return None
        return pair[0] if container is Step else container(pair[: len(heads)])

    return Plan("interleaved" if form.interleaved else "halves", run)


def _variety(probe: Probe, tables: list[Step]) -> tuple[Step, Step, Form]:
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
    is_hinted=is_hinted,
    examples=examples,
    is_near=is_near,
    match=match,
)
