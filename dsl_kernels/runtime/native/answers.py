"""Tells the native hook how the router serves a call, where that is safe to repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch.router import Route, device_of
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.native.launches import NativeLaunch
from dsl_kernels.runtime.native.table import Question, Table
from dsl_kernels.runtime.native.traced_calls import exact_call, traced_call
from dsl_kernels.runtime.native.tracing import Trace, exact


def give(table: Table, question: Question, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Answer the native hook's question about a call that the router has just routed."""
    router, op = table.router, table.router.op
    # Read the router's cache, since a checkpoint may have chosen a different route for this call.
    route, is_stopgap = router.recall(router.signature(*args, **kwargs))
    if route is None:
        return
    may_launch = route.launch is not None and op.launch_record is not None
    if may_launch and question.is_first:
        return  # A launch record is worth making only if another call of this kind comes.
    answer = _Answer(table, question, route, is_stopgap)
    device = op.transparent and (question.wants_rung or may_launch) and device_of(op, args, kwargs)
    if isinstance(device, torch.device):
        try:
            return answer.give_from_stand_ins(device, args, kwargs)
        except Exception as error:
            signals.reraise_if_from_handler(error)
            logger.debug("Cannot trace a call of %s", op.name, exc_info=error)
    answer.give(args, kwargs)


@dataclass
class _Answer:
    table: Table
    question: Question
    route: Route
    is_stopgap: bool

    def give(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        trace: Trace | None = None,
        launch: NativeLaunch | None = None,
    ) -> None:
        if self.route.launch is None:
            needs_python = self.table.router.has_pins and self._may_be_pinned(args, kwargs)
        else:
            needs_python = launch is None or self._may_be_pinned(args, kwargs)
        if needs_python:
            self.table.answer(self.question, None, trace)
        else:
            self.table.answer(
                self.question, self.route.tally, trace, launch, is_stopgap=self.is_stopgap
            )

    def give_from_stand_ins(
        self, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Run the policy again, and ask the op for its launch record.

        If a rung is wanted, the sizes are traced, and the answer holds for all that share this
        route. Otherwise it holds for this signature alone.
        """
        router, route, question, trace = self.table.router, self.route, self.question, None
        if question.wants_rung:
            trace = Trace(question.numbers())
            args, kwargs = traced_call(trace, question.places(), args, kwargs)
        else:
            args, kwargs = exact_call(question.parameters, args, kwargs)
        op, launch = router.op, None
        call = op.describe(*args, **kwargs)
        kernels = call if isinstance(call, Decline) else router.kernels(call, device)
        if isinstance(kernels, Decline):
            _agree(router.decline(kernels).tally is route.tally)
            return self.give(args, kwargs, trace)
        for _, spec in kernels:
            for _, value in spec.rung:
                exact(value)
        _agree(
            self.is_stopgap or (route.launch is not None and route.spec in (None, kernels[0][1]))
        )
        # A call that also has a backward kernel needs an autograd node, which only Python can
        # create.
        if op.launch_record and route.spec and len(kernels) == 1 and self.table.result_count:
            record = op.launch_record(route.spec, call, device, *args, **kwargs)
            if record is None:
                return self.table.answer(question, None, trace, asks_again=True)
            launch = NativeLaunch(record, route.kernel, device)
        return self.give(args, kwargs, trace, launch)

    def _may_be_pinned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether `checkpoints.py` may choose the route of such a call."""
        router = self.table.router
        if router.op.backward is None:
            return False
        is_random = router.is_random is not None and router.is_random(*args, **kwargs)
        return bool(is_random) or compat.saved_tensor_hooks(True) is not None


def _agree(does: bool) -> None:
    if not does:
        raise ValueError("traced sizes took another route than the real ones")
