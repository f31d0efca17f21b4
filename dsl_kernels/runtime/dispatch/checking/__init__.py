"""On a kind of card that we have never run, compares a kernel with stock before it first serves.

    verdicts.py   the job's side: finds a kernel's verdict in the cache, or asks for one
    comparing.py  the checker's side: chooses calls that need the kernel, and runs them
    process.py    starts the checker, and the workers of `tune`

A job on any other card imports none of those.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dsl_kernels.policy import arch
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.settings import Environment, Switch

if TYPE_CHECKING:
    import torch

    from dsl_kernels.cases import Trials

PENDING = Decline("the kernel is being checked against stock in the background")


def trials_of(op: Op) -> Trials:
    assert op.trials
    trials: Trials = pkgutil.resolve_name(op.trials)
    return trials


def is_needed(op: Op, spec: Spec, environment: Environment) -> bool:
    """An op with no trials gives us nothing to compare, so its author vouches for it."""
    if spec.arch in arch.PROVEN or not environment.checks:
        return False
    return registry.forward_of(op).trials is not None


def objection(
    kernels: Sequence[tuple[Op, Spec]],
    call: Any,
    device: torch.device,
    environment: Environment,
    switch: Switch,
    on_ready: Callable[[], None] = lambda: None,
) -> Decline | None:
    """Why a call's kernels may not serve on this device, or None if they may.

    `call` is tried among others, unless it is None. `on_ready` is called when a check that was
    left `PENDING` has ended.
    """
    if not is_needed(*kernels[0], environment):
        return None
    from dsl_kernels.runtime.dispatch import devices
    from dsl_kernels.runtime.dispatch.checking import verdicts

    card = devices.card(device)
    assert not isinstance(card, Decline)
    for _, spec in kernels:
        subject = verdicts.Subject(spec, card, environment)
        if why := verdicts.objection(subject, call, device, switch, on_ready):
            return why
    return None
