"""`x / sqrt(mean(x²) + eps) * (weight + offset)`, over the last dimension."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor, nn

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import (
    Examples,
    Pattern,
    Rewrite,
    Where,
    dtype_of,
    is_kept,
    kernel_of,
    only_result,
)
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape
from dsl_kernels.fusion.vocabulary import REDUCTIONS
from dsl_kernels.ops.norm import formula
from dsl_kernels.ops.norm.formula import Form
from dsl_kernels.ops.norm.general_rms import OP

kernel = kernel_of(OP)


def is_hinted(words: set[str]) -> bool:
    has_root = not words.isdisjoint(["rsqrt", "sqrt", "pow", "**"])
    has_mean = not words.isdisjoint(["mean", "sum", "var"])
    return (has_root and has_mean) or not words.isdisjoint(["norm", "vector_norm", "normalize"])


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    if module is not None and arguments == 1 and not any(True for _ in module.children()):
        held = [each.shape[-1] for each in module.parameters() if each.ndim]
        for width, batch in itertools.product(held or [*sizes, 64], [(3, 5), (3, 3, 5)]):
            if width > 1:
                yield (Example((*batch, width), dtype_of(module)),)


def is_near(tape: Tape) -> bool:
    """A norm keeps every row, where a layer that pools them also has a mean and a root."""
    shapes = [each.result.shape for each in tape.of_kind(Kind.ARGUMENT)][:1]
    if isinstance(tape.result, Action):
        return [tape.result.result.shape] == shapes
    reduced = (x.result.shape for x in tape.actions if x.name in REDUCTIONS and x.result)
    if any(each[:2] != shape[:2] for each in reduced for shape in shapes):
        return False
    is_pool = any("pool" in each for each in tape.words)
    return bool(tape.refusal) and not is_pool and ("rsqrt" in tape.words or not tape.has_raised)


def match(tape: Tape) -> Rewrite:
    result = only_result(tape)
    if tape.of_kind(Kind.CHILD, Kind.MATMUL):
        raise Mismatch("it calls a child")
    used = tape.between((), [result])
    given = [action for action in used if action.kind is Kind.ARGUMENT]
    held = [action for action in used if action.kind is Kind.HELD]
    if len(given) != 1:
        raise Mismatch("it does not have one input")
    x, shape = given[0], given[0].result.shape[-1:]
    if len(held) > 1:
        raise Mismatch(
            f"it uses {' and '.join(action.name for action in held)}, and not one weight"
        )
    if not shape or any(action.result.shape != shape for action in held):
        raise Mismatch("its weight does not have one value for each element of a row")
    eps, offset = _constants(Probe(tape, [x, *held], [result]), shape, bool(held))
    if result.result.order != x.result.order:
        raise Mismatch("it lays its result out differently from its input")

    # The kernel rounds once, at the end, which is never further from the exact value.
    form = Form(offset, False, result.result.dtype, is_kept(tape, x, x))

    def launch(x: Tensor, weight: Tensor | None = None) -> Tensor | None:
        return kernel(x, shape, weight, eps, *form)

    variety = f"{offset:g} + weight" if offset else "weight" if held else "no weight"
    return Rewrite(variety, launch, [x, *held], result)


def epsilons(probe: Probe, width: int) -> list[float]:
    """What eps may be. The code may add it to a row's sum, and not to its mean."""
    return sorted({each / n for each in (0.0, *probe.constants()) if each >= 0 for n in (1, width)})


def _constants(probe: Probe, shape: tuple[int, ...], has_weight: bool) -> tuple[float, float]:
    """Finds eps and the weight's offset, by trying zero and the constants in the traced actions."""
    offsets = [0.0, *probe.constants()] if has_weight else [0.0]
    for offset, eps in itertools.product(offsets, epsilons(probe, shape[0])):

        def candidate(x: Tensor, weight: Any = None, eps: float = eps, by: float = offset) -> Any:
            return [formula.result(x, shape, weight, eps, Form(by))]

        if probe.agrees_with(candidate):
            return eps, offset
    raise Mismatch("its values are not those of x / sqrt(mean(x ** 2) + eps) * weight")


PATTERN = Pattern(
    title="RMS norm",
    op=OP,
    where=Where.FORWARD,
    is_hinted=is_hinted,
    examples=examples,
    is_near=is_near,
    match=match,
)
