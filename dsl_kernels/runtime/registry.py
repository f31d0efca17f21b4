"""The ops that have been registered."""

from __future__ import annotations

from collections.abc import Callable

from dsl_kernels.runtime.op import Op

ops: dict[str, Op] = {}

listeners: list[Callable[[], None]] = []
"""Called after each registration, so that an op added inside `enabled()` is served at once."""


def register(op: Op) -> Op:
    """Give an op caching, locking, prewarm, bundles, `explain` and `stats`. Returns the op."""
    if ops.get(op.name) is op:
        return op
    if op.name in ops:
        raise ValueError(f"an op named {op.name!r} is already registered")
    for other in ops.values():
        if other.device == op.device and (shared := set(other.overrides) & set(op.overrides)):
            raise ValueError(f"{op.name}: {other.name} already overrides {min(shared)}")
    ops[op.name] = op
    for listener in listeners:
        listener()
    return op
