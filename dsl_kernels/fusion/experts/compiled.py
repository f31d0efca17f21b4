"""Puts the op in the place of a layer of experts while Dynamo traces it.

The trial runs when the graph is compiled. Its guards are then asked of whichever layer the graph is
about to run for, so layers that are alike can share one graph.
"""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import assume_constant_result
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dsl_kernels.fusion import sites
from dsl_kernels.fusion.experts.trial import Match, Trial
from dsl_kernels.fusion.guards import Guarded
from dsl_kernels.fusion.routines import likeness
from dsl_kernels.fusion.routines.compiled import may_use
from dsl_kernels.fusion.routines.routine import argument
from dsl_kernels.fusion.simulation import autocast_dtype
from dsl_kernels.fusion.tape import leaves_of
from dsl_kernels.ops.experts import traced
from dsl_kernels.ops.experts.binding import OP
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import switches


class _Finding(NamedTuple):
    key: Any
    call: likeness.Call
    check: Guarded
    match: Match
    places: tuple[Any, ...]
    """Where the call has its tensors."""
    paths: tuple[tuple[str, ...], ...]
    """The attributes that lead from the module to each of the frame's other tensors."""

    def holds_for(self, module: nn.Module | None) -> bool:
        return self.check(module, *self.call) is None

    def serve(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        frame, plan = self.match

        def core(*tensors: Any) -> Any:
            return plan.serve(traced.experts, *tensors) if plan.is_worthwhile(*tensors) else None

        passed = [argument(place, args, kwargs) for place in self.places]
        held = [functools.reduce(getattr, path, module) for path in self.paths]
        return frame.run(core, *passed, *held)


findings: dict[str, _Finding] = {}
_numbers = itertools.count()


class InGraph:
    """What Dynamo traces for one layer. Its attribute of a finding's name says if that holds."""

    def __init__(self, function: Any, module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for each in sites.tensors_in(args, kwargs):
            guard_scalar(each.shape[-1] if each.ndim else 0)  # With `dynamic=True`, it is a symbol.
        name = _finding_for(*likeness.describe(args, kwargs))  # It reads `self` and `module`.
        result = None if name is None else findings[name].serve(module, args, kwargs)
        return self.function(module, *args, **kwargs) if result is None else result

    def __getattr__(self, name: str) -> bool:
        if name not in findings:
            raise AttributeError(name)
        return findings[name].holds_for(self.module())


@assume_constant_result
def _finding_for(args: Any, kwargs: Any) -> str | None:
    if not may_use(OP) or switches.router_of(OP).off:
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
    compat.tracing().guard_variable("self", name)
    return name


def _tried(key: Any, module: nn.Module) -> _Finding | None:
    function, args, kwargs, _ = key
    call, described = likeness.call_like(args, kwargs), [*args, *dict(kwargs).values()]
    if likeness.UNKNOWN in leaves_of(described):
        return None
    if not any(map(sites.is_served, given := sites.tensors_in(*call))):
        return None
    trial = Trial(function, module, *call, sites.DEVICE_TYPE)
    if not (isinstance(match := sites.outcome_of(trial), Match) and trial.trace):
        return None
    by_source = {each.source: tuple(re.findall(r"\w+", each.name)) for each in trial.trace.held}
    paths = tuple(by_source[source] for source in match.frame.sources[len(given) :])
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if not own.issuperset(map(".".join, paths)):
        return None
    if match.plan.obstacle(trial.example, given[0].device):
        return None
    likeness.hollow(call)
    # Dynamo guards the modes itself, and they may be others where the graph starts.
    check = trial.guards.compile_for_any_mode(["return None"])
    return _Finding(key, call, check, match, tuple(trial.places), paths)
