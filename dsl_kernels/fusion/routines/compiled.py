"""Puts a routine's op in a function's place while Dynamo traces the function's caller.

The trial runs when the graph is compiled, on tensors like those that Dynamo sees.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.compiler import assume_constant_result, is_dynamo_compiling, is_exporting

from dsl_kernels import Op
from dsl_kernels.fusion import huggingface, sites
from dsl_kernels.fusion.patterns import is_served
from dsl_kernels.fusion.routines import likeness
from dsl_kernels.fusion.routines.routine import BATCH, LENGTH, Plan, Routine
from dsl_kernels.fusion.routines.trial import Trial
from dsl_kernels.fusion.tape import leaves_of
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.graphs import guards

conditions = SimpleNamespace()
"""Each has a property `holds`. They are attributes, since a guard follows those from a module."""
_numbers = itertools.count()


class Condition:
    """A graph that has asked whether it holds is compiled again when the answer changes."""

    def __init__(self, test: Callable[[], bool], plan: Plan | None = None) -> None:
        self.name, self._test, self.plan = f"c{next(_numbers)}", test, plan
        setattr(conditions, self.name, self)

    @property
    def holds(self) -> bool:
        return self._test()


def may_use(op: Op) -> bool:
    """Whether the graph that is being compiled may hold the op."""
    if is_exporting():  # An exported program stays portable.
        return False
    if compat.under_transform():  # The op has no rule for forward-mode derivatives.
        return False
    guards.direct_calls(switches.router_of(op))
    return not compat.tracing().is_precompiling()  # The process that loads it may lack our ops.


@assume_constant_result
def holds(name: str) -> bool:
    compat.tracing().guard(__name__, "conditions", name, "holds")
    return bool(getattr(conditions, name).holds)


@functools.cache
def in_place_of(function: Any, routine: Routine) -> Callable[..., Any]:
    find_hub = huggingface.hub_finder(function)

    @assume_constant_result
    def condition_for(hub: Any, args: Any, kwargs: Any) -> str | None:
        if not may_use(routine.op):
            return None
        found = _tried(routine, function, hub, args, kwargs)
        return found.name if found and holds(found.name) else None

    def traced(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            name = condition_for(find_hub(), *likeness.describe(args, kwargs))
            if name is not None:
                return getattr(conditions, name).plan.serve(routine.traced, args, kwargs)
        return function(*args, **kwargs)

    return traced


def _tried(routine: Routine, function: Any, hub: Any, args: Any, kwargs: Any) -> Condition | None:
    call = likeness.call_like(args, kwargs)
    if not any(map(sites.is_served, sites.tensors_in(*call))):
        return None
    callee = huggingface.with_forward(function, hub) if hub else function
    trial = Trial(routine, callee, *call, sites.DEVICE_TYPE)
    plan = sites.outcome_of(trial)
    if not (isinstance(plan, Plan) and _is_served(plan, *call)):
        return None
    described = {**dict(enumerate(args)), **dict(kwargs)}
    unknown = [place for place, each in described.items() if likeness.UNKNOWN in leaves_of(each)]
    if any(isinstance(place, int) or trial.mentions(place) for place in unknown):
        return None
    for place, role in trial.reading.roles.items():
        sizes = zip(role.dims, described[place][1], strict=True)
        if any(n is None and letter not in (BATCH, LENGTH) for letter, n in sizes):
            return None
    # Dynamo guards the modes itself, and they may be others where the graph starts.
    check = trial.guards.compile_for_any_mode(["return None"])
    likeness.hollow(call)
    return Condition(lambda: check(None, *call) is None, plan)


def _is_served(plan: Plan, args: Any, kwargs: Any) -> bool:
    op, calls = plan.routine.op, list[Any]()
    plan.serve(lambda *given: calls.append((op.describe(*given), given[0].device)), args, kwargs)
    return is_served(op, *calls[0])
