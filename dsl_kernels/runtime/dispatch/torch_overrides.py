"""Coexists with the overrides that PyTorch, from 2.12 on, registers for its own ops.

`torch._native` keeps a list of candidates for each op and dispatch key, and registers one
dispatcher kernel that picks among them. Whenever one of its switches changes, it destroys that
kernel and registers a new one on top of whatever is there. That would hide our hook, and invalidate
the kernel that we fall back to. It offers no notification, so this module wraps two of its
functions.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Op

_DSL = "cutedsl"
_SWITCHES = "torch.backends.python_native"

_is_bypassed = False
_has_masked_aot = False


def veto(op: Op) -> Decline | None:
    """Which of PyTorch's switches turns the op off, if one does."""
    if _DSL in compat.native_disabled_dsls:
        return Decline(f"{_SWITCHES}.{_DSL} is disabled")
    if compat.native_disabled_ops and op.overridden_names & compat.native_disabled_ops:
        return Decline(f"{_SWITCHES} has disabled the operation")
    if compat.native_disabled_keys and op.device.upper() in compat.native_disabled_keys:
        return Decline(f"{_SWITCHES} has disabled the dispatch key")
    return None


def bypass(overloads: Collection[str]) -> None:
    """Turn off PyTorch's CuTe kernels, also those inside ATen, and all its overrides of these ops.

    PyTorch's own switch is unsafe for this: each change destroys kernels that other threads may be
    calling. Instead, each candidate gets one extra condition, once, and after that only a flag
    changes.
    """
    global _is_bypassed, _has_masked_aot
    _is_bypassed = True
    if obstacle := compat.BYPASS.obstacle():
        warn_once(obstacle, f"PyTorch's own kernels stay on: {obstacle.reason}.")
        return
    if compat.native_aot_enabled():
        _has_masked_aot = True
        compat.set_native_aot_enabled(False)
    for key, candidates in list(compat.native_candidates.items()):
        overload = _place(key)[0]
        ungated = [
            candidate
            for candidate in candidates
            if (candidate.dsl_name == _DSL or overload in overloads) and _needs_gate(candidate)
        ]
        for candidate in ungated:
            candidate.cond_fn = functools.partial(_unless_bypassed, candidate.cond_fn)
        if ungated and (problem := _rebuild(key)):
            warn_once(problem, f"PyTorch's own override of {overload} stays on: {problem}.")


def resume() -> None:
    """Undo `bypass`."""
    global _is_bypassed, _has_masked_aot
    _is_bypassed = False
    if _has_masked_aot:
        _has_masked_aot = False
        compat.set_native_aot_enabled(True)


def cute_overloads() -> list[str]:
    """The overloads for which PyTorch has CuTe kernels of its own in this environment."""
    if compat.BYPASS.missing:
        return []
    found = compat.native_candidates.items()
    return [_place(key)[0] for key, each in found if any(c.dsl_name == _DSL for c in each)]


def after_each_switch(callback: Callable[[], None]) -> None:
    def update_and_tell(update: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        callback()

    compat.intercept(compat.NATIVE_UPDATE, update_and_tell)


def around_each_rebuild(context: Callable[[str, str], AbstractContextManager[None]]) -> None:
    """Have PyTorch rebuild each override inside `context(overload, key)`."""

    def rebuild_inside(rebuild: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(rebuild).bind(*args, **kwargs).arguments
        overload = f"{given.get('lib_symbol', 'aten')}::{given['op_symbol']}"
        with context(overload, given["dispatch_key"]):
            rebuild(*args, **kwargs)

    compat.intercept(compat.NATIVE_REBUILD, rebuild_inside)


def _place(key: tuple[str, ...]) -> tuple[str, str]:
    """The overload and the dispatch key. Before 2.15, PyTorch's key has no namespace."""
    namespace, name, dispatch_key = ("aten", *key)[-3:]
    return f"{namespace}::{name}", dispatch_key


def _needs_gate(candidate: Any) -> bool:
    """Whether the candidate still needs the bypass condition.

    An unconditional override is its op's only implementation, so it is never bypassed.
    """
    is_gated = getattr(candidate.cond_fn, "func", None) is _unless_bypassed
    return not (is_gated or candidate.unconditional_override)


def _unless_bypassed(condition: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    return not _is_bypassed and condition(*args, **kwargs)


def _rebuild(key: tuple[str, ...]) -> str | None:
    """Rebuild PyTorch's kernel with its candidates' new conditions. Returns why not, on failure."""
    if _is_shared(*_place(key)):
        return "another library overrides it too, and may rely on that kernel"
    try:
        compat.rebuild_native_override(key)
    except Exception as error:
        signals.reraise_if_from_handler(error)
        return f"rebuilding it raised {error!r}"
    return None


def _is_shared(overload: str, dispatch_key: str) -> bool:
    """Whether any kernel besides ATen's, PyTorch's override and our hook is registered there."""
    kernels = [
        line
        for line in compat.dispatch_table(overload).splitlines()
        if line.startswith((f"{dispatch_key}:", f"{dispatch_key} (inactive):"))
        and str(Path(__file__).parents[1]) not in line
    ]
    return len(kernels) > 2
