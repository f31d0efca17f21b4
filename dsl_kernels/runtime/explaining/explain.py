"""Says how a call would be served. It compiles nothing, loads nothing and counts nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import registry, signals
from dsl_kernels.runtime.compiling import toolchain
from dsl_kernels.runtime.dispatch import checking, profiles
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting.stats import RouteName
from dsl_kernels.runtime.resolving import layers
from dsl_kernels.runtime.settings import CompileMode, Environment


@dataclass(frozen=True)
class Explanation:
    route: RouteName
    kernel: str | None
    reason: str
    backward: Explanation | None = None
    """How the backward would be served, if the call needs gradients and runs our kernel."""

    @classmethod
    def stock(cls, why: Decline) -> Explanation:
        return cls("stock", None, why.reason)

    def __str__(self) -> str:
        text = f"{self.route}{f' {self.kernel}' if self.kernel else ''}: {self.reason}"
        return f"{text}; backward: {self.backward}" if self.backward else text


def explain_call(
    op: Op,
    call: Any,
    arch: str,
    mode: CompileMode = "wait",
    *,
    card: str | None = None,
    gpu: Gpu | None = None,
) -> Explanation:
    """Explain a call given as plain data, on a card given by name. Needs no torch and no GPU."""
    op, environment = registry.as_called(op, call), Environment.read()
    found = Card(op.target(arch), card, gpu)
    kernels = profiles.kernels(op, call, found, environment)
    if isinstance(kernels, Decline):
        return Explanation.stock(kernels)
    return signals.sheltered(lambda: _explain_kernels(kernels, found, environment, mode))


def _explain_kernels(
    kernels: list[tuple[Op, Spec]], card: Card, environment: Environment, mode: CompileMode
) -> Explanation:
    (op, spec), *later = kernels
    try:
        first = _explain_spec(op, spec, card, environment, mode)
    except (toolchain.Missing, ImportError, OSError, SyntaxError) as error:
        return Explanation.stock(Decline(f"{spec} is unavailable: {error}"))
    if first.route == "stock" or not later:
        return first
    backward = _explain_kernels(later, card, environment, mode)
    if backward.route == "stock":
        return Explanation.stock(Decline(f"for the backward, {backward.reason}"))
    return replace(first, backward=backward)


def _explain_spec(
    op: Op, spec: Spec, card: Card, environment: Environment, mode: CompileMode
) -> Explanation:
    if spec in layers.failed:
        return Explanation.stock(layers.failed[spec])
    seen = layers.look(layers.ordered(environment, mode), op, spec)
    if isinstance(seen, Decline):
        return Explanation.stock(seen)
    reason = seen.reason
    if checking.is_needed(op, spec, environment):
        from dsl_kernels.runtime.dispatch.checking import verdicts

        if (verdict := verdicts.look(verdicts.Subject(spec, card, environment))) is None:
            reason += "; it serves once it has passed a check against stock on this card"
        elif why := verdict.objection(spec):
            return Explanation.stock(why)
    return Explanation(seen.route, seen.kernel, reason)
