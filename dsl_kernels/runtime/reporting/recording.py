"""Collects the calls that a job makes, for a workload file."""

from __future__ import annotations

from typing import Any

from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Op

MAX_CALLS = 100_000  # A workload file holds no more.

Calls = dict[tuple[str, Any], None]

active: dict[object, Calls] = {}
"""What each open `record` block has seen, in order."""


def note(op: Op, call: Any) -> None:
    """Record a call. A forward implies its backward, which prewarm and bundles derive from it."""
    if op.backward and not op.builder:
        if (backward_call := op.backward.call(call)) is not None:
            note(op.backward.op, backward_call)
        return
    for calls in list(active.values()):
        if len(calls) < MAX_CALLS:
            calls[op.name, call] = None
        elif (op.name, call) not in calls:
            warn_once("recording", f"Recorded {MAX_CALLS:,} distinct calls, and will add no more.")
