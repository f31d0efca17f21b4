"""`act(gate) * up`, inside a function that also computes `gate` and `up` and uses the product.

The steps before the product and after it are run again as they were recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import Examples, Pattern, Plan, dtype_of, kernel_of, only_result
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.resuming import Resumed
from dsl_kernels.fusion.tape import Kind, Mismatch, Step, Tape, replay
from dsl_kernels.fusion.tracing import call_child
from dsl_kernels.fusion.vocabulary import PRODUCTS, REDUCTIONS
from dsl_kernels.ops.gated import formula
from dsl_kernels.ops.gated.binding import OP
from dsl_kernels.policy.gated import ACTIVATIONS

kernel = kernel_of(OP)

_POINTWISE = (Kind.ANALYTIC, Kind.CAST, Kind.OTHER)


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    if module is not None and arguments in (1, 2):
        widths = (getattr(child, "in_features", None) for child in module.children())
        known = [each for each in widths if type(each) is int][:1]
        for width in known or [*sizes, *(2 * each for each in sizes), 64]:
            yield (Example((1, 3, width), dtype_of(module)),) * arguments


def is_near(tape: Tape) -> bool:
    products = (factors for step, factors in _products(tape) if step.name in PRODUCTS)
    return any(a.result.shape == b.result.shape for a, b in products)


def match(tape: Tape) -> Plan:
    if tape.is_enclosed:
        raise Mismatch("it runs inside a checkpoint, a with or a try")
    mismatch = Mismatch("it does not multiply two tensors")
    for product, factors in reversed(list(_products(tape))):
        try:
            return _plan(tape, product, *_roles(tape, product, factors))
        except Mismatch as error:
            mismatch = error if product.name in PRODUCTS else mismatch
    raise mismatch


def _products(tape: Tape) -> Iterator[tuple[Step, list[Step]]]:
    """Each step that is a pointwise function of just two tensors, with those two."""
    origins: dict[Step, list[Step]] = {}
    for step in tape.steps:
        if step.result and step.kind in _POINTWISE and step.name not in REDUCTIONS:
            found = (origin for each in step.sources for origin in origins.get(each, [each]))
            origins[step] = factors = list(dict.fromkeys(found))
            if len(factors) == 2 and all(each.kind is not Kind.ATTRIBUTE for each in factors):
                yield step, factors


def _roles(tape: Tape, product: Step, factors: list[Step]) -> tuple[Step, Step, str]:
    """The gate, the other factor, and the activation."""
    if not factors[0].result == factors[1].result == product.result:
        raise Mismatch("its factors and their product differ in shape or dtype")
    for gate, up in factors, factors[::-1]:
        probe = Probe(tape, [gate, up], [product])
        for activation in ACTIVATIONS:
            if probe.agrees_with(functools.partial(_formula, activation)):
                return gate, up, activation
    if wrapped := [each.name for each in factors if each in tape.wrapped]:
        raise Mismatch(f"its {wrapped[0]} has a hook or a wrapper")
    raise Mismatch("its values are not those of act(gate) * up, with SiLU or a GELU")


def _formula(activation: str, gate: Tensor, up: Tensor) -> list[Tensor]:
    return [formula.gated_activation(gate, up, activation)]


def _plan(tape: Tape, product: Step, gate: Step, up: Step, activation: str) -> Plan:
    result = only_result(tape)
    before, after = tape.part((), [gate, up]), tape.part([product], [result])
    early, late = ([s for s in part if s.kind is Kind.PROJECTION] for part in (before, after))
    if any(step.name == "dropout" for step in before):
        raise Mismatch("it draws random numbers before its projections")
    if not tape.after([*early, gate, up]).difference(tape.after([product])).isdisjoint(after):
        raise Mismatch("it uses a factor again after the product")
    if early + late != [step for step in tape.steps if step.kind is Kind.PROJECTION]:
        raise Mismatch("it calls a child apart from the product")
    if not tape.after(late).isdisjoint(tape.inspected):
        raise Mismatch("it depends on the shape or dtype of its last projection")
    # The trace only guessed what the projections before the product return. Real calls check the
    # dtype, and also the width if the function may have looked at it.
    is_inspected = not tape.after(early).isdisjoint(tape.inspected)
    expected = {s: (s.result.dtype, s.result.shape[-1] if is_inspected else None) for s in early}
    children = [step for step in early if step.function is call_child]
    spent = [step for step in before if step not in after and step.kind is not Kind.ATTRIBUTE]

    def run(module: nn.Module, arguments: Sequence[Any]) -> Any:
        values, out = tape.start(module, arguments), None
        for step in before:
            values[step] = value = step.repeat(values)
            if step in expected and not _is_as_guessed(value, expected[step]):
                break
        else:
            out = kernel(values[gate], values[up], activation, True)
        if out is None:
            return Resumed(module, [(s.name, values[s]) for s in children if s in values])
        for step in spent:
            del values[step]
        values[product] = out
        replay(after, values)
        return values[result]

    return Plan(activation, run)


def _is_as_guessed(value: Any, guess: tuple[torch.dtype, int | None]) -> bool:
    dtype, width = guess
    is_like = isinstance(value, Tensor) and value.dtype is dtype
    return is_like and (width is None or value.shape[-1:] == (width,))


PATTERN = Pattern(
    title="gated activation",
    op=OP,
    is_hinted=lambda words: not words.isdisjoint(["*", *PRODUCTS]),
    examples=examples,
    is_near=is_near,
    match=match,
)
