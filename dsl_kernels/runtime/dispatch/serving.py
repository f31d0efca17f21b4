"""Runs one call by its route, for hooks and direct functions alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import checkpoints, tensors
from dsl_kernels.runtime.dispatch.router import Route, Router
from dsl_kernels.runtime.records import modes

Outcome = tuple[Route | None, Any]
"""None and the result of a call that has been served, or else the route that declined it."""


def serve(
    router: Router,
    is_on: bool,
    use_rules: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    stock: Callable[..., Any],
) -> Outcome:
    """`stock` is called only if the op's own code raises."""
    route = None
    try:
        if router.op.backward is None:
            route = router.find(args, kwargs, use_rules)[1]
        else:
            route = checkpoints.route(router, is_on, args, kwargs, use_rules)
        if route.launch is None:
            return route, None
        result = route.launch(*args, **kwargs)
    except Exception as error:
        return None, router.rescue(error, route, functools.partial(stock, *args, **kwargs))
    route.tally.count += 1
    return None, result


def under_modes(
    router: Router,
    is_on: bool,
    use_rules: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    stock: Callable[..., Any],
) -> Outcome:
    """`serve`, for an op with a backward, where dispatch modes may be all that is unusual.

    A mode is there to see stock's ops, so it gets them, with two exceptions. A selective checkpoint
    only chooses what to keep. And a recomputation must take the route of its first pass, which the
    mode may not have been there for.
    """
    if not (compat.count_modes() and (watching := modes.watching())):
        return checkpoints.NOT_ROUTED, None
    inputs = tensors.among(args, kwargs)
    # Only calls that need gradients are sure to take one route in both passes.
    is_on = is_on and modes.are_selective(watching) and tensors.need_gradients(inputs)
    if is_on or router.has_pins:
        with modes.hiding(watching):
            if tensors.are_plain(inputs) and not compat.under_transform():
                return serve(router, is_on, use_rules, args, kwargs, stock)
    return checkpoints.NOT_ROUTED, None
