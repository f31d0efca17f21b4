"""The site of a method that runs a layer of experts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import code, patterns, sites
from dsl_kernels.fusion.experts.compiled import InGraph
from dsl_kernels.fusion.experts.miniature import stacked
from dsl_kernels.fusion.experts.plan import Plan
from dsl_kernels.fusion.experts.trial import OTHER_ARGUMENTS, Match, Trial
from dsl_kernels.fusion.guards import STALE, Guarded
from dsl_kernels.fusion.sites import TRIED_WHEN_FULL, Outcome, Site, Verdict, outcome_of
from dsl_kernels.ops.experts.binding import OP

TITLE = "stacked experts"
_OF_ROUTING = {"topk", "one_hot", "where", "nonzero", "index_add", "argsort", "bincount"}
"""A method with none of these words is tried too, but is no near miss."""
_GUESSED_TOKENS, _MOST_CHOSEN = 5, 64

kernel = patterns.kernel_of(OP)


def is_hinted(module: nn.Module) -> bool:
    """Only the module's weights tell, and it may be about to get its second stack."""
    return bool(stacked(module))


class ExpertsSite(Site):
    def __init__(self, function: Any) -> None:
        super().__init__(OP, function)
        self._guesses: list[Guarded] = []

    def guess(self, module: Any) -> Verdict:
        if len(stacks := stacked(module)) < 2 or len({len(each) for each in stacks}) > 1:
            return Verdict(False, "it has no stacked weights")
        misses = []
        for args in _guessed_calls(module, stacks):
            if (verdict := self._guess(module, args)).is_match:
                return verdict
            misses.append(verdict)
        unfit = Verdict(False, OTHER_ARGUMENTS, has_raised=True)
        best = max([unfit, *misses], key=lambda x: (x.is_whole, not x.has_raised))
        words = code.words(self.function, type(module))
        return best._replace(is_near=not _OF_ROUTING.isdisjoint(words))

    def in_graph(self, module: nn.Module) -> InGraph:
        return InGraph(self.function, module)

    def _guess(self, module: nn.Module, args: tuple[Tensor, ...]) -> Verdict:
        for known in self._guesses:
            if (verdict := known(module, args, {})) is not STALE:
                return verdict
        trial = Trial(self.function, module, args, {}, None)
        if isinstance(found := outcome_of(trial), Match):
            verdict = Verdict(True, found.plan.form[0])
        else:
            has_raised = not trial.trace or trial.trace.tape.has_raised
            is_whole = bool(trial.trace and not trial.trace.tape.refusal)
            verdict = Verdict(False, found, is_whole=is_whole, has_raised=has_raised)
        if trial.trace:
            known = trial.guards.compile([f"return {trial.guards.constant(verdict)}"])
            self._guesses[:] = known, *self._guesses[:TRIED_WHEN_FULL]
        return verdict

    def _traced(self, module: Any, args: Any, kwargs: Any) -> Outcome | None:
        if sites.is_capturing() or self._router.off:
            return None
        trial = Trial(self.function, module, args, kwargs, sites.DEVICE_TYPE)
        found, guards = outcome_of(trial), trial.guards
        if trial.trace is None:  # That took no time, so there is nothing to remember.
            self._decline(str(found))
            return None
        if not isinstance(found, Match):
            return self._declining(guards, found)
        if reason := found.plan.obstacle(trial.example, sites.tensors_in(args, kwargs)[0].device):
            return self._declining(guards, reason)
        run = functools.partial(found.frame.run, functools.partial(self._core, found.plan))
        return self._serving(guards, run, *found.frame.sources)

    def _core(self, plan: Plan, *tensors: Any) -> Any:
        if not plan.is_worthwhile(*tensors):
            self._decline("few tokens would not repay a copy of every expert")
            return None
        return plan.serve(kernel, *tensors)


def _guessed_calls(module: nn.Module, stacks: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """The layer's width is a size that all its weights have. An attribute may give `chosen`."""
    widths = dict.fromkeys(n for n in stacks[0].shape[1:] if all(n in x.shape[1:] for x in stacks))
    most = min(len(stacks[0]) - 1, _MOST_CHOSEN)
    counts = [each for each in vars(module).values() if type(each) is int and 0 < each <= most]
    options: Any = {"dtype": stacks[0].dtype, "device": "cpu"}
    for tokens, width in itertools.product([(_GUESSED_TOKENS,), (2, _GUESSED_TOKENS)], widths):
        x = torch.empty(*tokens, width, **options)
        for chosen in dict.fromkeys([2, *counts]):
            weights = torch.empty(*tokens, chosen, **options)
            yield from ((x, weights.long(), weights), (x, weights, weights.long()))
        yield (x,)
