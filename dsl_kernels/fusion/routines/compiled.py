"""Puts a routine's op in a function's place while Dynamo traces the function's caller.

The trial runs when the graph is compiled, on tensors like those that Dynamo sees.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_dynamo_compiling, is_exporting
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value

from dsl_kernels.fusion import huggingface, sites
from dsl_kernels.fusion.patterns import is_served
from dsl_kernels.fusion.routines.routine import BATCH, LENGTH, Plan, Routine
from dsl_kernels.fusion.routines.site import outcome_of
from dsl_kernels.fusion.routines.trial import Trial
from dsl_kernels.fusion.tape import leaves_of
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.graphs import guards

_TENSOR, _OTHER = "<tensor>", "<other>"
_DYNAMIC_SIZE = 5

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


@assume_constant_result
def holds(name: str) -> bool:
    if compat.tracing().is_precompiling():  # The process that loads the code may lack our ops.
        return False
    compat.tracing().guard(__name__, "conditions", name, "holds")
    return bool(getattr(conditions, name).holds)


@functools.cache
def in_place_of(function: Any, routine: Routine) -> Callable[..., Any]:
    find_hub = huggingface.hub_finder(function)

    @assume_constant_result
    def condition_for(hub: Any, args: Any, kwargs: Any) -> str | None:
        if is_exporting():  # An exported program stays portable.
            return None
        if compat.under_transform():  # The op has no rule for forward-mode derivatives.
            return None
        guards.direct_calls(switches.router_of(routine.op))
        found = _tried(routine, function, hub, args, kwargs)
        return found.name if found and holds(found.name) else None

    def traced(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            named = tuple([(key, _described(each)) for key, each in kwargs.items()])
            if (name := condition_for(find_hub(), _described(args), named)) is not None:
                return getattr(conditions, name).plan.serve(routine.traced, args, kwargs)
        return function(*args, **kwargs)

    return traced


def _described(value: Any) -> Any:
    """A constant that says all that a trial may know of the value."""
    if isinstance(value, Tensor):
        shape = tuple([guard_scalar(n) if has_static_value(n) else None for n in value.shape])
        strides = value.stride()
        ranks = tuple([len([b for b in strides if guard_or_false(b < a)]) for a in strides])
        return _TENSOR, shape, ranks, value.dtype, value.device, value.requires_grad
    if isinstance(value, (tuple, list)):
        return tuple([_described(each) for each in value])
    if value is None or isinstance(value, (bool, str, torch.dtype)):
        return value
    is_number = isinstance(value, (int, float)) and has_static_value(value)
    return guard_scalar(value) if is_number else _OTHER


def _example(described: Any) -> Any:
    if not isinstance(described, tuple):
        return object() if described == _OTHER else described
    if described[:1] != (_TENSOR,):
        return tuple(map(_example, described))
    _, shape, ranks, dtype, device, requires_grad = described
    sizes = [_DYNAMIC_SIZE if n is None else n for n in shape]
    strides = [rank + 1 for rank in ranks]  # They have the real order, and span little memory.
    example = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return example.requires_grad_(requires_grad)


def _call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return _example(args), {key: _example(each) for key, each in kwargs}


def _tried(routine: Routine, function: Any, hub: Any, args: Any, kwargs: Any) -> Condition | None:
    call = _call(args, kwargs)
    if not any(map(sites.is_served, sites.tensors_in(*call))):
        return None
    callee = huggingface.with_forward(function, hub) if hub else function
    trial = Trial(routine, callee, *call, sites.DEVICE_TYPE)
    plan = outcome_of(trial)
    if not (isinstance(plan, Plan) and _is_served(plan, *call)):
        return None
    described = {**dict(enumerate(args)), **dict(kwargs)}
    unknown = [place for place, each in described.items() if _OTHER in leaves_of(each)]
    if any(isinstance(place, int) or trial.mentions(place) for place in unknown):
        return None
    for place, role in trial.reading.roles.items():
        sizes = zip(role.dims, described[place][1], strict=True)
        if any(n is None and letter not in (BATCH, LENGTH) for letter, n in sizes):
            return None
    # Dynamo guards the modes itself, and they may be others where the graph starts.
    check = trial.guards.compile_for_any_mode(["return None"])
    for each in sites.tensors_in(*call):  # The guards keep it, and read none of its elements.
        each.untyped_storage().resize_(0)
    return Condition(lambda: check(None, *call) is None, plan)


def _is_served(plan: Plan, args: Any, kwargs: Any) -> bool:
    op, calls = plan.routine.op, list[Any]()
    plan.serve(lambda *given: calls.append((op.describe(*given), given[0].device)), args, kwargs)
    return is_served(op, *calls[0])
