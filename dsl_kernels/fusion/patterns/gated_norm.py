"""An RMS norm in groups, whose input or whose result is multiplied by `silu(gate)`."""

from __future__ import annotations

import functools
import itertools

from torch import Tensor, nn

from dsl_kernels.fusion.patterns import (
    Examples,
    Pattern,
    Rewrite,
    Where,
    is_kept,
    kernel_of,
    norm,
    only_result,
)
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape
from dsl_kernels.fusion.vocabulary import REDUCTIONS
from dsl_kernels.ops.gated_rms_norm import formula
from dsl_kernels.ops.gated_rms_norm.binding import OP
from dsl_kernels.ops.gated_rms_norm.formula import Form

kernel = kernel_of(OP)


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    """The gate may be optional."""
    return (2 * each for each in norm.examples(module, 1, sizes) if arguments in (1, 2))


def is_near(tape: Tape) -> bool:
    return len(tape.arguments) == 2 and not tape.names().isdisjoint(["silu", "sigmoid"])


def match(tape: Tape) -> Rewrite:
    result = only_result(tape)
    used = tape.between((), [result])
    given = [each for each in tape.arguments if each in used]
    held = [each for each in used if each.kind is Kind.HELD]
    if tape.of_kind(Kind.CHILD, Kind.MATMUL) or (len(given), len(held)) != (2, 1):
        raise Mismatch("it does not have one input, one gate and one weight")
    shape = result.result.shape
    if [each.result.shape for each in (*given, *held)] != [shape, shape, shape[-1:]]:
        raise Mismatch("its input, its gate and its weight do not have one width")
    if not result.result.is_contiguous:
        raise Mismatch("its result is not contiguous")
    (x, gate), form = _form(tape, given, held[0], result)
    keeps_inputs = is_kept(tape, x, x) and is_kept(tape, gate, gate)
    form = form._replace(out_dtype=result.result.dtype, keeps_inputs=keeps_inputs)

    def launch(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor | None:
        return kernel(x, gate, weight, *form)

    variety = "gate first" if form.gate_first else "gate last"
    variety += f", {form.groups} groups" * (form.groups > 1)
    return Rewrite(variety, launch, [x, gate, *held], result)


def _form(
    tape: Tape, given: list[Action], weight: Action, result: Action
) -> tuple[list[Action], Form]:
    """The input and the gate, and the form that gives the tape's values."""
    width = result.result.shape[-1]
    sizes = {each.operands[0].result.shape[-1] for each in tape.actions if each.name in REDUCTIONS}
    for pair, size in itertools.product([given, given[::-1]], sizes):
        probe = Probe(tape, [*pair, weight], [result])
        for eps, gate_first in itertools.product(norm.epsilons(probe, size), (False, True)):
            form = Form(eps, width // size, gate_first)
            if not width % size and probe.agrees_with(functools.partial(_formula, form)):
                return pair, form
    raise Mismatch("its values are not those of a norm with silu(gate) before or after it")


def _formula(form: Form, x: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
    return [formula.result(x, gate, weight, form)]


PATTERN = Pattern(
    title="gated RMS norm",
    op=OP,
    where=Where.FORWARD,
    is_hinted=norm.is_hinted,
    examples=examples,
    is_near=is_near,
    match=match,
)
