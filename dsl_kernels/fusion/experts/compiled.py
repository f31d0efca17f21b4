"""Puts the op in the place of a layer of experts while Dynamo traces it.

The trial runs when the graph is compiled. Its guards are then asked of whichever layer the graph is
about to run for, so layers that are alike can share one graph.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import assume_constant_result

from dsl_kernels.fusion import sites
from dsl_kernels.fusion.experts.plan import Plan
from dsl_kernels.fusion.experts.site import has_kernel
from dsl_kernels.fusion.experts.trial import Trial
from dsl_kernels.fusion.guards import Guarded
from dsl_kernels.fusion.routines import likeness
from dsl_kernels.fusion.routines.compiled import may_use
from dsl_kernels.fusion.routines.routine import argument
from dsl_kernels.fusion.routines.site import outcome_of
from dsl_kernels.fusion.simulation import autocast_dtype
from dsl_kernels.fusion.tape import leaves_of
from dsl_kernels.ops.experts import traced
from dsl_kernels.ops.experts.binding import OP
from dsl_kernels.runtime import compat


class _Finding(NamedTuple):
    key: Any
    call: likeness.Call
    check: Guarded
    plan: Plan
    places: tuple[Any, ...]

    def holds_for(self, module: nn.Module | None) -> bool:
        return self.check(module, *self.call) is None


findings: dict[str, _Finding] = {}
_numbers = itertools.count()


class InGraph:
    """What Dynamo traces for one layer. Its attribute of a finding's name says if that holds."""

    def __init__(self, function: Any, module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (name := _finding_for(*likeness.describe(args, kwargs))) is None:
            return self.function(module, *args, **kwargs)
        found = findings[name]
        return found.plan.serve(traced.experts, *_tensors(found.places, module, args, kwargs))

    def __getattr__(self, name: str) -> bool:
        if name not in findings:
            raise AttributeError(name)
        return findings[name].holds_for(self.module())


def _tensors(places: tuple[Any, ...], module: nn.Module, args: Any, kwargs: Any) -> list[Any]:
    passed = [argument(place, args, kwargs) for place in places[:3]]
    return passed + [name and getattr(module, name) for name in places[3:]]


@assume_constant_result
def _finding_for(args: Any, kwargs: Any) -> str | None:
    if not may_use(OP):
        return None
    layer, module = map(compat.tracing().variable, ("self", "module"))
    if module is None or layer.module() is not module:
        return None
    key = layer.function, args, kwargs, (autocast_dtype(sites.DEVICE_TYPE), torch.is_grad_enabled())
    known = (name for name, x in findings.items() if x.key == key and x.holds_for(module))
    if (name := next(known, None)) is None:
        if (found := _tried(key, module)) is None:
            return None
        findings[name := f"finding_{next(_numbers)}"] = found
    found = findings[name]
    if not has_kernel(found.plan, *_tensors(found.places, module, *found.call)):
        return None
    compat.tracing().guard_variable("self", name)
    return name


def _tried(key: Any, module: nn.Module) -> _Finding | None:
    function, args, kwargs, _ = key
    call, described = likeness.call_like(args, kwargs), [*args, *dict(kwargs).values()]
    shapes = [each[1] for each in described if type(each) is tuple and each[1:]]
    if likeness.UNKNOWN in leaves_of(described) or any(each[-1:] == (None,) for each in shapes):
        return None
    if not any(map(sites.is_served, sites.tensors_in(*call))):
        return None
    trial = Trial(function, module, *call, sites.DEVICE_TYPE)
    if not isinstance(plan := outcome_of(trial), Plan):
        return None
    places = trial.places(plan)
    if not all(name is None or hasattr(module, str(name)) for name in places[3:]):
        return None
    likeness.hollow(call)
    # Dynamo guards the modes itself, and they may be others where the graph starts.
    return _Finding(key, call, trial.guards.compile_for_any_mode(["return None"]), plan, places)
