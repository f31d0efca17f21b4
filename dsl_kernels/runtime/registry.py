"""The ops that have been registered."""

from __future__ import annotations

from collections.abc import Callable, Collection

from dsl_kernels.runtime.op import Op

ops: dict[str, Op] = {}

listeners: list[Callable[[], None]] = []
"""Called after each registration, so that an op added inside `enabled()` is served at once."""


def register(op: Op) -> Op:
    """Give an op caching, locking, prewarm, bundles, `explain` and `stats`. Returns the op.

    Its backward is registered with it.
    """
    if ops.get(op.name) is op:
        return op
    if op.name in ops:
        raise ValueError(f"an op named {op.name!r} is already registered")
    for other in ops.values():
        if shared := set(other.places) & set(op.places):
            raise ValueError(f"{op.name}: {other.name} already overrides {min(shared)[0]}")
    for later in op.with_backward()[1:]:
        register(later)
    ops[op.name] = op
    for listener in listeners:
        listener()
    return op


def forward_of(op: Op) -> Op:
    """The op that declares this one as its backward, or else the op itself."""
    forwards = (each for each in list(ops.values()) if each.backward and each.backward.op is op)
    return next(map(forward_of, forwards), op)


def as_called(op: Op, call: object) -> Op:
    """The op that a workload file's call belongs to.

    The file lists an op that has no kernel of its own under the name of its backward.
    """
    forward = forward_of(op)
    return forward if not forward.builder and isinstance(call, forward.call) else op


def paired(names: Collection[str]) -> frozenset[str]:
    """These names, with the forwards, backwards and companions that are enabled with them."""
    families = ({each.name for each in op.with_backward()} for op in list(ops.values()))
    return frozenset(names).union(*(each for each in families if not each.isdisjoint(names)))
