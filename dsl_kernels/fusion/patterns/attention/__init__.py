"""softmax(Q K^T) V, written out in small ops. The actions that prepare its inputs run unchanged.

calls     guesses how such code is called, and which sizes of a call are free
products  finds the queries, keys and values of the two products, before any repeat over the heads
scores    reads what happens between those products
masking   turns the code's masks into the one that a kernel takes
launch    runs the kernels
"""

from __future__ import annotations

import itertools

from dsl_kernels.fusion.examples import SMALL_SIZES
from dsl_kernels.fusion.patterns import Pattern, Rewrite, Where
from dsl_kernels.fusion.patterns.attention import calls, launch, products, scores
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape, actions_in
from dsl_kernels.ops.attention.binding import OP

_PRODUCTS = {"@", *products.NAMES}
_OTHERS = """softmax logsumexp masked_fill where max amax einsum eq ne lt le gt ge invert and or
    logical_not logical_and logical_or tril triu arange tensor full ones zeros ones_like zeros_like
    full_like new_ones new_zeros new_full"""
VOCABULARY = dict.fromkeys(_OTHERS.split(), Kind.OTHER) | {"bmm": Kind.MATMUL, "bool": Kind.CAST}


def is_hinted(words: set[str]) -> bool:
    return not words.isdisjoint(_PRODUCTS) and any("softmax" in each.lower() for each in words)


def is_near(tape: Tape) -> bool:
    """Whether the trace got as far as scores, which have two dimensions that follow the length."""
    found = (each for each in tape.actions if each.name in products.NAMES and each.result)
    shapes = [each.result.shape for each in found]
    return not tape.has_raised and any(len(x) > 2 and x[-1] in SMALL_SIZES for x in shapes)


def match(tape: Tape) -> Rewrite:
    mismatch = Mismatch("it has no softmax between two products")
    found = [each for each in tape.actions if each.name in products.NAMES]
    for first, second in itertools.combinations(found, 2):
        within = tape.after([first]).intersection(tape.between([first], [second]))
        if sum(each.name == "softmax" for each in within) == 1:
            try:
                return _rewrite(tape, first, second)
            except Mismatch as error:
                mismatch = error
    raise mismatch


def _rewrite(tape: Tape, first: Action, second: Action) -> Rewrite:
    live = tape.after([first])
    operands = products.operands(tape, first, second, live)
    found = scores.read(tape, first, operands.weights, live)
    result = scores.read_gate(tape, found, second, live) or second
    products.measure_operands(tape, first, operands, live - tape.after([second]))
    weights = live - tape.after([result])
    items = tape.result if type(tape.result) in (tuple, list) else ()
    unread = tuple(at for at, each in enumerate(items) if type(each) is Action and each in weights)
    rest = [x for at, x in enumerate(items) if at not in unread] if unread else tape.result
    inputs = [*(each.action for each in operands.heads), found.sinks, *found.tensors]
    if not weights.isdisjoint(tape.between([result], actions_in([rest, inputs]), by="inputs")):
        raise Mismatch("it uses its scores or its weights again")
    plan = launch.plan(
        tape, operands, found, products.memory_order(tape, result) or result.result.dims
    )
    return Rewrite(found.form(), plan, inputs, result, proven=found.actions, unread=unread)


PATTERN = Pattern(
    title="attention",
    op=OP,
    where=Where.FORWARD | Where.METHOD | Where.FUNCTION,
    is_hinted=is_hinted,
    examples=calls.examples,
    batches=calls.batches,
    is_near=is_near,
    match=match,
    vocabulary=VOCABULARY,
    is_too_small=launch.is_too_small,
    is_part=True,
)
