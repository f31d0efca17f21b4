"""The site of a method that runs a layer of experts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import sites
from dsl_kernels.fusion.experts.miniature import stacked
from dsl_kernels.fusion.experts.plan import Plan
from dsl_kernels.fusion.experts.trial import OTHER_ARGUMENTS, Trial
from dsl_kernels.fusion.guards import STALE, Guarded
from dsl_kernels.fusion.patterns import is_served, kernel_of
from dsl_kernels.fusion.routines.site import outcome_of
from dsl_kernels.fusion.sites import TRIED_WHEN_FULL, Outcome, Site, Verdict
from dsl_kernels.ops.experts.binding import OP

TITLE = "stacked experts"
_HINTS = {"index_add", "one_hot", "where", "nonzero", "argsort", "sort", "bmm", "einsum", "any"}
_GUESSED_TOKENS, _MOST_CHOSEN = 5, 64

kernel = kernel_of(OP)


def is_hinted(words: set[str]) -> bool:
    return not _HINTS.isdisjoint(words)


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
        unknown = Verdict(False, OTHER_ARGUMENTS, is_near=True)
        return max([unknown, *misses], key=lambda miss: miss.is_whole)

    def _guess(self, module: nn.Module, args: tuple[Tensor, ...]) -> Verdict:
        for known in self._guesses:
            if (verdict := known(module, args, {})) is not STALE:
                return verdict
        trial = Trial(self.function, module, args, {}, None)
        if isinstance(found := outcome_of(trial), Plan):
            verdict = Verdict(True, found.form[0])
        else:
            is_whole = bool(trial.trace and not trial.trace.has_raised)
            verdict = Verdict(False, found, is_near=True, is_whole=is_whole)
        if trial.trace:
            known = trial.guards.compile([f"return {trial.guards.constant(verdict)}"])
            self._guesses[:] = known, *self._guesses[:TRIED_WHEN_FULL]
        return verdict

    def _traced(self, module: Any, args: Any, kwargs: Any) -> Outcome | None:
        if sites.is_capturing():
            return None
        trial = Trial(self.function, module, args, kwargs, sites.DEVICE_TYPE)
        found, guards = outcome_of(trial), trial.guards
        if trial.trace is None:  # That took no time, so there is nothing to remember.
            self._decline(str(found))
            return None
        if not isinstance(found, Plan):
            return self._declining(guards, found)
        call = (
            f"{guards.constant(functools.partial(self._serve, found))}({', '.join(found.sources)})"
        )
        body = [f"out = {call}", "return DECLINED if out is None else out"]
        return Outcome(guards, body, is_match=True)

    def _serve(self, plan: Plan, *tensors: Any) -> Any:
        _, ids, _, up, *_ = tensors
        if up.dtype != plan.product_dtype or (not plan.keeps_weights and torch.is_grad_enabled()):
            if ids.numel() < len(up):
                return self._decline("few tokens would not repay a copy of every expert")
            if not has_kernel(plan, *tensors):
                return self._decline("no kernel serves its products")
        return plan.serve(kernel, *tensors)


def has_kernel(plan: Plan, *tensors: Any) -> bool:
    """It copies nothing."""

    def like(x: Tensor | None) -> Tensor | None:
        return x if x is None else torch.empty_like(x, dtype=plan.product_dtype, device="meta")

    stand_ins: Any = [x if x is None else torch.empty_like(x, device="meta") for x in tensors]
    return is_served(OP, OP.describe(*plan.arguments(like, *stand_ins)), tensors[0].device)


def _guessed_calls(module: nn.Module, stacks: list[Tensor]) -> Iterator[Any]:
    """The layer's width is a size that all its weights have. An attribute may give `chosen`."""
    widths = [
        n for n in dict.fromkeys(stacks[0].shape[1:]) if all(n in x.shape[1:] for x in stacks)
    ]
    most = min(len(stacks[0]) - 1, _MOST_CHOSEN)
    counts = [each for each in vars(module).values() if type(each) is int and 0 < each <= most]
    options: Any = {"dtype": stacks[0].dtype, "device": "cpu"}
    leading = (_GUESSED_TOKENS,), (2, _GUESSED_TOKENS)
    for tokens, chosen, width in itertools.product(leading, dict.fromkeys([2, *counts]), widths):
        x, weights = (torch.empty(*tokens, n, **options) for n in (width, chosen))
        ids = torch.empty_like(weights, dtype=torch.int64)
        yield from ((x, ids, weights), (x, weights, ids))
