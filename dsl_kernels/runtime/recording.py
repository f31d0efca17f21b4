"""Collects the calls that a job makes, for a workload file."""

from __future__ import annotations

from typing import Any

from dsl_kernels.runtime.log import warn_once

MAX_CALLS = 100_000  # A workload file holds no more.

Calls = dict[tuple[str, Any], None]

active: dict[object, Calls] = {}
"""What each open `record` block has seen, in order."""


def note(op: str, call: Any) -> None:
    for calls in list(active.values()) if active else ():
        if len(calls) < MAX_CALLS:
            calls[op, call] = None
        elif (op, call) not in calls:
            warn_once("recording", f"Recorded {MAX_CALLS:,} distinct calls, and will add no more.")
