"""Rotary embedding of one or two tensors. The actions that prepare its tables run unchanged."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels import Decline
from dsl_kernels.fusion import code
from dsl_kernels.fusion.examples import Example, batch_rank, zeros
from dsl_kernels.fusion.patterns import Batch, Examples, Pattern, Rewrite, Where, kernel_of
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.symbols import size_of
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Needless, Tape
from dsl_kernels.fusion.vocabulary import CUTS, JOINS, PRODUCTS
from dsl_kernels.ops.rotary import formula
from dsl_kernels.ops.rotary.binding import LEARNED, OP, describe
from dsl_kernels.ops.rotary.formula import Form
from dsl_kernels.ops.rotary.tables import ALL, PLAIN, Tables
from dsl_kernels.runtime import signals
from dsl_kernels.runtime.dispatch import switches

kernel = kernel_of(OP)

VOCABULARY = dict.fromkeys(["view_as_complex", "view_as_real", "empty_like", "setitem"], Kind.MOVE)
_JOINS = JOINS | {"empty_like"}


def is_hinted(words: set[str]) -> bool:
    is_paired = not words.isdisjoint(["view_as_complex", code.SHAPES_PAIRS])
    is_crossed = not (words.isdisjoint(_JOINS) or words.isdisjoint(["-", "neg", "sub"]))
    return (is_paired or is_crossed) and not words.isdisjoint(["*", *PRODUCTS])


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    """Guessed calls. All batch dimensions have one size, so that any order of dimensions fits."""
    own = (*module.buffers(), *vars(module).values()) if module is not None else ()
    tables = (each for each in own if isinstance(each, Tensor) and each.ndim > 1)
    held = [each.shape[max(1, each.ndim - 1 - _twos(each))] for each in tables]
    widths = dict.fromkeys([*held, *(2 * each for each in held), *sizes, 64])
    positions = [Example((3, 3), torch.int64)] * (arguments - 4)
    for width, heads, rank in itertools.product(widths, (2, 1), (4, 3)):
        if not 0 <= (count := arguments - len(positions) - heads) <= 2 or arguments > 5:
            continue
        head = Example((3,) * (rank - 1) + (width,), torch.bfloat16)
        for batch in (3, 3), (3,), (3, 1, 3), (3, 3, 1):
            for table in _example_tables(batch, width, is_alone=count == 1):
                yield (head,) * heads + (table,) * count + tuple(positions)


def _example_tables(batch: tuple[int, ...], width: int, *, is_alone: bool) -> Iterator[Any]:
    real = [Example((*batch, size), torch.bfloat16) for size in (width, width // 2, 2 * width)]
    yield from real
    if is_alone:
        yield from ((each, each) for each in real[:2])
        yield Example((*batch, width // 2), torch.complex64)
        yield from (Example((*batch, width // 2, *pair), torch.float32) for pair in ([2], [2, 2]))


def batches(tensors: list[Tensor]) -> Iterator[Batch]:
    if any(map(_twos, tensors)):
        yield Batch(tensors, lambda each: range(batch_rank(each) - _twos(each)))
    yield Batch(tensors)


def _twos(table: Tensor) -> int:
    """A table may end in a pair or a 2 x 2 matrix for each pair of a head's elements."""
    count = 2 if table.shape[-2:] == (2, 2) else int(table.shape[-1:] == (2,))
    return count * table.is_floating_point()


def is_near(tape: Tape) -> bool:
    function = tape.function.forward if isinstance(tape.function, nn.Module) else tape.function
    if tape.refusal and inspect.signature(function).parameters.keys() >= {"cos", "sin"}:
        return True
    names = tape.names()
    if code.SHAPES_PAIRS in tape.words and not tape.refusal:
        return not names.isdisjoint(PRODUCTS)
    return "view_as_complex" in names or not any(map(names.isdisjoint, (CUTS, _JOINS, PRODUCTS)))


def match(tape: Tape) -> Rewrite:
    results = [tape.result] if isinstance(tape.result, Action) else tape.result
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
    tables = _tables([each for each in read if each not in (*rotation, *heads)])
    tables, kind, form = _variety(Probe(tape, [*heads, *tables], results), tables)

    layouts = [action.result for action in results]
    keeps_order = all(a.order == b.result.order for a, b in zip(layouts, heads, strict=True))
    if len({each.dtype for each in layouts}) > 1:
        raise Mismatch("its results differ in dtype")
    if not (keeps_order or all(each.is_contiguous for each in layouts)):
        raise Mismatch("it lays its results out differently from its inputs")
    form = form._replace(out_dtype=layouts[0].dtype, contiguous=not keeps_order)
    _take_sizes_from(heads, tape, rotation)
    if not rotation.isdisjoint(tape.between((), tables, by="inputs")):
        raise Mismatch("its tables depend on what it rotates")
    _check_fit(heads, tables, kind, form)
    if sum(map(_is_launch, rotation)) <= kind.launches + 1:
        raise Needless("it takes as few kernels as ours would, with those that convert its table")

    pairing = "interleaved" if form.interleaved else "halves"
    inputs = *[*heads, None][:2], *map(_broadcast, tables)
    name = ", ".join(filter(None, [pairing, kind.name]))
    is_pair = type(results) is tuple and len(results) == 2  # As the kernel's own result is.
    return Rewrite(name, _launcher(kind, form), inputs, results if is_pair else [*results])


def _tables(factors: list[Action]) -> list[Action]:
    """What the factors are taken from, such as `sin` for `-sin` and a matrix for its columns."""

    def source(factor: Action) -> Action:
        if factor.name == "neg" and factor.operands[0] in factors:
            return factor.operands[0]
        is_part = factor.name in CUTS and factor.operands[0].result.shape[-2:] == (2, 2)
        return factor.operands[0] if is_part else factor

    if len(tables := [*dict.fromkeys(map(source, factors))]) not in (1, 2):
        raise Mismatch("it does not multiply by one table or two")
    return tables


def _launcher(kind: Tables, form: Form) -> Callable[..., Any]:
    router = switches.router_of(OP)

    def converting(q: Tensor, k: Tensor | None, *tables: Tensor) -> Any:
        if router.off and not router.has_pins:  # A checkpoint must repeat its first pass.
            return None
        if torch.is_grad_enabled() and (tables[0].requires_grad or tables[-1].requires_grad):
            router.decline(LEARNED).tally.count += not router.off
            return None
        return kernel(q, k, *kind.convert(*tables), *form)

    def plain(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Any:
        if cos.stride(-1) == 1 == sin.stride(-1):
            return kernel(q, k, cos, sin, *form)
        return converting(q, k, cos, sin)

    return plain if kind is PLAIN else converting


def _variety(probe: Probe, found: list[Action]) -> tuple[list[Action], Tables, Form]:
    """Finds what kind the tables are of, in which order, and how the elements are paired."""
    kinds, count = [each for each in ALL if each.number == len(found)], len(found)
    orders, flags = itertools.permutations(range(count)), (False, True)
    for kind, order, *pairing in itertools.product(kinds, orders, flags, flags):
        form = Form(*pairing)

        def candidate(*inputs: Tensor, variety: Any = (kind, order, form)) -> list[Tensor]:
            kind, order, form = variety
            cos, sin = kind.convert(*(inputs[place - count] for place in order))
            return [formula.rotary_embedding(x, None, cos, sin, form)[0] for x in inputs[:-count]]

        try:
            if probe.agrees_with(candidate):
                return [found[place] for place in order], kind, form
        except (RuntimeError, IndexError, TypeError) as error:  # The tables are of another kind.
            signals.reraise_if_from_handler(error)
    raise Mismatch("its values are not those of x * cos + rotated(x) * sin")


def _take_sizes_from(heads: Sequence[Action], tape: Tape, rotation: set[Action]) -> None:
    """A table may be shaped by the sizes of a tensor that the kernel will not make."""
    sizes = {
        pair: (head, dim)
        for head in heads
        for dim, pair in enumerate(zip(head.result.shape, head.resized.shape, strict=True))
    }
    for action in tape.actions:
        if action.function is not size_of or action.args[0] not in rotation:
            continue
        if not action.varying:
            action.become(action.name, int, (action.result,), {})
        elif source := sizes.get((action.result, action.resized)):
            action.become(action.name, size_of, source, {})


def _check_fit(heads: Sequence[Action], tables: list[Action], kind: Tables, form: Form) -> None:
    """Raises `Mismatch` for shapes that the kernel would decline, so that no work is wasted."""
    made = [zeros(each.result, torch.device("cpu")) for each in (*heads, *tables)]
    q, k, *_ = *made[: len(heads)], None
    cos, sin = kind.convert(*made[len(heads) :])
    call = describe(q, k, cos, sin, *form)
    if isinstance(found := call if isinstance(call, Decline) else call.plan, Decline):
        raise Mismatch(f"for the kernel, {found.reason}")


def _is_launch(action: Action) -> bool:
    """Whether the action is sure to run a kernel."""
    if action.kind is Kind.CAST:
        return action.result.dtype != action.operands[0].result.dtype
    return action.kind is Kind.ANALYTIC or action.name in (*JOINS, "setitem")


def _broadcast(table: Action) -> Action:
    """The table, without a first dimension of 1 that the kernel would add by broadcasting."""
    given = table.operands[0] if table.name == "unsqueeze" else table
    if given.kind is Kind.ARGUMENT and table.result.shape == (1, *given.result.shape):
        return given
    return table


PATTERN = Pattern(
    title="rotary embedding",
    op=OP,
    where=Where.FORWARD | Where.METHOD | Where.FUNCTION | Where.HELPER,
    is_hinted=is_hinted,
    examples=examples,
    batches=batches,
    is_near=is_near,
    match=match,
    vocabulary=VOCABULARY,
)
