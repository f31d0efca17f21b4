"""`act(gate) * up`, inside a function that also computes `gate` and `up` and uses the product.

The actions before the product and after it are run again as they were recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from torch import Tensor, nn

from dsl_kernels.fusion import vocabulary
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
from dsl_kernels.fusion.vocabulary import PRODUCTS, REDUCTIONS
from dsl_kernels.ops.gated import formula
from dsl_kernels.ops.gated.binding import OP
from dsl_kernels.policy.gated import ACTIVATIONS

kernel = kernel_of(OP)

_POINTWISE = (Kind.ANALYTIC, Kind.CAST, Kind.RANDOM, Kind.OTHER)
_PROJECTIONS = (Kind.CHILD, Kind.MATMUL)
_GATES = vocabulary.ACTIVATIONS - {"exp", "sigmoid", "tanh"}


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    if module is not None and arguments in (1, 2):
        widths = (getattr(child, "in_features", None) for child in module.children())
        known = [each for each in widths if type(each) is int][:1]
        for width in known or [*sizes, *(2 * each for each in sizes), 64]:
            yield (Example((3, 5, width), dtype_of(module)),) * arguments


def is_near(tape: Tape) -> bool:
    is_dense = "Linear" in tape.words and not any(each.startswith("Conv") for each in tape.words)
    if tape.refusal and is_dense and not _GATES.isdisjoint(tape.words):
        return True
    products = (factors for action, factors in _products(tape) if action.name in PRODUCTS)
    return any(a.result.shape == b.result.shape for a, b in products)


def match(tape: Tape) -> Rewrite:
    mismatch = Mismatch("it does not multiply two tensors")
    for product, factors in reversed(list(_products(tape))):
        try:
            return _rewrite(tape, product, *_roles(tape, product, factors))
        except Mismatch as error:
            mismatch = error if product.name in PRODUCTS else mismatch
    raise mismatch


def _products(tape: Tape) -> Iterator[tuple[Action, list[Action]]]:
    """Each action that is a pointwise function of just two tensors, with those two."""
    origins: dict[Action, list[Action]] = {}
    for action in tape.actions:
        if action.result and action.kind in _POINTWISE and action.name not in REDUCTIONS:
            found = (origin for each in action.operands for origin in origins.get(each, [each]))
            origins[action] = factors = list(dict.fromkeys(found))
            if len(factors) == 2 and all(each.kind is not Kind.HELD for each in factors):
                yield action, factors


def _roles(tape: Tape, product: Action, factors: list[Action]) -> tuple[Action, Action, str]:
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
    vocabulary.check_unreplaced([activation.removesuffix("_tanh")])
    return [formula.gated_activation(gate, up, activation)]


def _rewrite(tape: Tape, product: Action, gate: Action, up: Action, activation: str) -> Rewrite:
    only_result(tape)
    early = [each for each in tape.between((), [gate, up]) if each.kind in _PROJECTIONS]
    reused = tape.after([*early, gate, up]).difference(tape.after([product]))
    if not reused.isdisjoint(tape.between([product], [tape.result])):
        raise Mismatch("it uses a factor again after the product")

    keeps_inputs = is_kept(tape, gate, gate) and is_kept(tape, up, gate)

    def launch(gate: Tensor, up: Tensor) -> Tensor | None:
        return kernel(gate, up, activation, keeps_inputs)

    return Rewrite(activation, launch, [gate, up], product)


PATTERN = Pattern(
    title="gated activation",
    op=OP,
    where=Where.FORWARD,
    is_hinted=lambda words: not words.isdisjoint(["*", *PRODUCTS]),
    examples=examples,
    is_near=is_near,
    match=match,
)
