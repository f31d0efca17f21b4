"""The site of a function that a routine replaces."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from dsl_kernels.fusion import code, huggingface, sites
from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import kernel_of
from dsl_kernels.fusion.routines.routine import Plan, Routine
from dsl_kernels.fusion.routines.trial import Trial
from dsl_kernels.fusion.sites import Outcome, Site, Verdict
from dsl_kernels.fusion.tape import Kind
from dsl_kernels.runtime import compat

kernel_for = functools.cache(kernel_of)


class RoutineSite(Site):
    def __init__(self, routine: Routine, function: Any) -> None:
        super().__init__(routine.op, function)
        self.routine = routine

    def guess(self, module: nn.Module | None) -> Verdict:
        return self._verdict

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
        serve = guards.constant(functools.partial(found.serve, kernel_for(self.routine.op)))
        body = [f"out = {serve}(args, kwargs)", "return DECLINED if out is None else out"]
        return Outcome(guards, body, is_match=True)


def outcome_of(trial: Any) -> Any:
    """The trial's plan, or why there is none."""
    try:
        with compat.DisableTorchFunction():
            return trial.plan()
    except Exception as error:
        return sites.reason_of(error, "its steps are unusual")
