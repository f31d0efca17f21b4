"""Tells the native hook how the router serves a call, where that is safe to repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.native.table import Table
from dsl_kernels.runtime.router import Router


def give(table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """For a call that the router has just seen, with routing on."""
    if not table.is_asking():
        return
    router = table.router
    # From the memos, since the route that this call takes may be a checkpoint's choice.
    route, is_stopgap = router.recall(router.signature(*args, **kwargs))
    if route is None:
        return
    if route.launch is not None or (router.has_pins and _may_be_pinned(router, args, kwargs)):
        table.answer(None)
    else:
        table.answer(route.tally, is_stopgap=is_stopgap)


def _may_be_pinned(router: Router, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `checkpoints.py` has a say in such a call."""
    if router.op.backward is None:
        return False
    is_random = router.is_random is not None and router.is_random(*args, **kwargs)
    return bool(is_random) or compat.saved_tensor_hooks(True) is not None
