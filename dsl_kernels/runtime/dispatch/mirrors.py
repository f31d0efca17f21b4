"""Tells the native hook how a router serves a call, where that is safe to repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch.router import MAX_SIGNATURES, Route, Router, device_of
from dsl_kernels.runtime.launch_record import LaunchRecord
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.native.launches import NativeLaunch, needs_python
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.native.table import Mode, Question, Table
from dsl_kernels.runtime.records.traced_calls import exact_call, traced_call
from dsl_kernels.runtime.records.tracing import Trace, exact
from dsl_kernels.runtime.reporting import recording, stats

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Mirror(Table):
    """A table that follows a router: it has the same switches, and forgets when the router does.

    This one is for an overload that the op overrides. The op's own overloads have subclasses.
    """

    use_rules = True

    def __init__(self, library: Library, router: Router, overload: str) -> None:
        super().__init__(library, compat.schema_of(overload), MAX_SIGNATURES)
        self.router = router
        router.mirrors.append(self)
        self.follow()

    def follow(self) -> None:
        """Copy the router's mode to C++. It needs no lock: each writer rechecks after writing."""
        written = None
        while (mode := self._mode()) != written:
            self.set_mode(written := mode)

    def give(self, question: Question, args: Args, kwargs: Kwargs) -> None:
        """Answer the native hook's question about a call that the router has just routed."""
        router, op = self.router, self.router.op
        given = self.as_op(args, kwargs)
        # Read the router's cache, since a checkpoint may have chosen another route for this call.
        route, is_stopgap = router.recall(router.key(*given, self.use_rules))
        if route is None:
            return
        may_launch = route.launch is not None and op.launch_record is not None
        if may_launch and question.is_first:
            return  # A launch record is worth making only if another call of this kind comes.
        answer = _Answer(self, question, route, is_stopgap)
        device = op.transparent and (question.wants_bracket or may_launch) and device_of(op, *given)
        if isinstance(device, torch.device):
            try:
                return answer.give_from_stand_ins(device, args, kwargs)
            except Exception as error:
                signals.reraise_if_from_handler(error)
                logger.debug("Cannot trace a call of %s", op.name, exc_info=error)
        answer.give(*given)

    def is_on(self) -> bool:
        return self.router.hooked

    def as_op(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The overload's arguments, as the op takes them."""
        return args, kwargs

    def declining(self, tally: stats.Tally) -> stats.Tally | None:
        """What counts a declined call in C++, or None to leave such calls to Python."""
        return tally

    def fits(self, record: LaunchRecord, args: Args) -> bool:
        """Whether the record's results are what the overload must return."""
        return True

    def _mode(self) -> Mode:
        router = self.router
        if recording.active and not router.off:
            return Mode.ASK_PYTHON
        if not self.is_on():
            return Mode.ASK_PYTHON if router.has_pins else Mode.PASS_ON
        # An op's custom signature may depend on anything, such as a variable in its module, which
        # C++ cannot see.
        is_knowable = router.op.signature is None or router.op.transparent
        return Mode.LOOK_UP if is_knowable else Mode.ASK_PYTHON


@dataclass
class _Answer:
    mirror: Mirror
    question: Question
    route: Route
    is_stopgap: bool

    def give(
        self,
        args: Args,
        kwargs: Kwargs,
        trace: Trace | None = None,
        launch: NativeLaunch | None = None,
    ) -> None:
        tally: stats.Tally | None = self.route.tally
        if self.route.launch is None:
            is_pinned = self.mirror.router.has_pins and self._may_be_pinned(args, kwargs)
            tally = None if is_pinned else self.mirror.declining(self.route.tally)
        elif launch is None or self._may_be_pinned(args, kwargs):
            tally = None
        if tally is None:
            self.mirror.answer(self.question, None, trace, is_stopgap=self.is_stopgap)
        else:
            self.mirror.answer(self.question, tally, trace, launch, is_stopgap=self.is_stopgap)

    def give_from_stand_ins(self, device: torch.device, args: Args, kwargs: Kwargs) -> None:
        """Run the policy again, and ask the op for its launch record.

        If a bracket is wanted, the sizes are traced, and the answer holds for all that share this
        route. Otherwise it holds for this signature alone.
        """
        mirror, route, question, trace = self.mirror, self.route, self.question, None
        if question.wants_bracket:
            trace = Trace(question.numbers())
            stand_ins = traced_call(trace, question.places(), args, kwargs)
        else:
            stand_ins = exact_call(question.parameters, args, kwargs)
        router, op, (args, kwargs) = mirror.router, mirror.router.op, mirror.as_op(*stand_ins)
        call = op.describe(*args, **kwargs)
        is_declined = isinstance(call, Decline)
        kernels = call if is_declined else router.kernels(call, device, use_rules=mirror.use_rules)
        if isinstance(kernels, Decline):
            _agree(router.decline(kernels).tally is route.tally)
            return self.give(args, kwargs, trace)
        for _, spec in kernels:
            for _, value in spec.rung:
                exact(value)
        _agree(
            self.is_stopgap or (route.launch is not None and route.spec in (None, kernels[0][1]))
        )
        if not (op.launch_record and route.spec) or self._may_be_pinned(args, kwargs):
            return self.give(args, kwargs, trace)
        record = op.launch_record(route.spec, call, device, *args, **kwargs)
        if record is None or not mirror.fits(record, stand_ins[0]):
            return mirror.answer(question, None, trace, asks_again=True)
        # Without `gradients` in its record, an op makes its autograd node in `bind`.
        if needs_python(record) or (op.bind and len(kernels) > 1 and not record.gradients):
            return self.give(args, kwargs, trace)
        backward = router.backward().in_cpp() if record.gradients else None
        return self.give(args, kwargs, trace, NativeLaunch(record, route.kernel, device, backward))

    def _may_be_pinned(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether `checkpoints.py` may choose the route of such a call."""
        router = self.mirror.router
        if router.op.backward is None:
            return False
        is_random = router.is_random is not None and router.is_random(*args, **kwargs)
        return bool(is_random) or compat.saved_tensor_hooks(True) is not None


def _agree(does: bool) -> None:
    if not does:
        raise ValueError("traced sizes took another route than the real ones")
