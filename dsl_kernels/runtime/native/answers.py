"""Tells the native hook how the router serves a call, where that is safe to repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, signals, stats
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.native.table import Question, Table
from dsl_kernels.runtime.native.traced_calls import traced_call
from dsl_kernels.runtime.native.tracing import Trace, exact
from dsl_kernels.runtime.router import Route, Router, device_of

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


def give(table: Table, args: Args, kwargs: Kwargs) -> None:
    """For a call that the router has just seen, with routing on."""
    if (question := table.question()) is None:
        return
    router = table.router
    # From the memos, since the route that this call takes may be a checkpoint's choice.
    route, is_stopgap = router.recall(router.signature(*args, **kwargs))
    if route is None:
        return
    device = device_of(router.op, args, kwargs) if question.wants_rung else None
    if router.op.transparent and isinstance(device, torch.device):
        try:
            return _give_rung(table, question, route, is_stopgap, device, args, kwargs)
        except Exception as error:
            signals.reraise_if_from_handler(error)
            logger.debug("Cannot trace a call of %s", router.op.name, exc_info=error)
    table.answer(_tally(router, route, args, kwargs), is_stopgap=is_stopgap)


def _give_rung(
    table: Table,
    question: Question,
    route: Route,
    is_stopgap: bool,
    device: torch.device,
    args: Args,
    kwargs: Kwargs,
) -> None:
    """Decide again with traced sizes, which gives all the others that have the same route."""
    router, trace = table.router, Trace(question.numbers())
    args, kwargs = traced_call(trace, question.places(), args, kwargs)
    call = router.op.describe(*args, **kwargs)
    kernels = call if isinstance(call, Decline) else router.kernels(call, device)
    if isinstance(kernels, Decline):
        agrees = router.decline(kernels).tally is route.tally
    else:
        for _, spec in kernels:
            for _, value in spec.rung:
                exact(value)
        agrees = is_stopgap or (route.launch is not None and route.spec in (None, kernels[0][1]))
    if not agrees:
        raise ValueError("traced sizes took another route")
    table.answer(_tally(router, route, args, kwargs), trace, is_stopgap=is_stopgap)


def _tally(router: Router, route: Route, args: Args, kwargs: Kwargs) -> stats.Tally | None:
    """Where the native hook counts such calls, or None if they need Python."""
    if route.launch is not None or (router.has_pins and _may_be_pinned(router, args, kwargs)):
        return None
    return route.tally


def _may_be_pinned(router: Router, args: Args, kwargs: Kwargs) -> bool:
    """Whether `checkpoints.py` has a say in such a call."""
    if router.op.backward is None:
        return False
    is_random = router.is_random is not None and router.is_random(*args, **kwargs)
    return bool(is_random) or compat.saved_tensor_hooks(True) is not None
