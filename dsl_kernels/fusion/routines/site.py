"""The site of a function that a routine replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from dsl_kernels.fusion import code, huggingface, sites
from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import kernel_of
from dsl_kernels.fusion.routines import compiled
from dsl_kernels.fusion.routines.routine import Plan, Routine
from dsl_kernels.fusion.routines.trial import Trial
from dsl_kernels.fusion.sites import Outcome, Site, Verdict, outcome_of
from dsl_kernels.fusion.tape import Kind

kernel_for = functools.cache(kernel_of)


class RoutineSite(Site):
    def __init__(self, routine: Routine, function: Any) -> None:
        super().__init__(routine.op, function)
        self.routine = routine

    def guess(self, module: nn.Module | None) -> Verdict:
        return self._verdict

    def in_graph(self, module: nn.Module) -> Callable[..., Any] | None:
        return compiled.in_place_of(self.function, self.routine) if self.routine.traced else None

    @functools.cached_property
    def _verdict(self) -> Verdict:
        count = code.required_arguments(huggingface.function_in(self.function))
        verdict = Verdict(False, "it takes other arguments")
        for example in (each for each in self.routine.examples if len(each) == count):
            args = [each.make() if type(each) is Example else each for each in example]
            trial = Trial(self.routine, self.function, args, {}, None)
            if isinstance(found := outcome_of(trial), Plan):
                return Verdict(True, "the whole function")
            trace = trial.trace
            is_near = trace and not trace.tape.has_raised and trace.tape.of_kind(Kind.ANALYTIC)
            verdict = Verdict(False, found, is_near=bool(is_near))
        return verdict

    def _traced(self, module: Any, args: Any, kwargs: Any) -> Outcome | None:
        if sites.is_capturing():
            return None
        trial = Trial(self.routine, self.function, args, kwargs, sites.DEVICE_TYPE)
        found = outcome_of(trial)
        if trial.trace is None:  # That took no time, so there is nothing to remember.
            self._decline(str(found))
            return None
        trial.reading.guard(guards := trial.guards)
        if not isinstance(found, Plan):
            return self._declining(guards, found)
        serve = functools.partial(found.serve, kernel_for(self.routine.op))
        return self._serving(guards, serve, "args", "kwargs")
