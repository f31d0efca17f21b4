"""Lets one of a host's processes have something, such as a core, that the others then leave alone.

A claim is a name in Linux's abstract namespace. It needs no folder, and dies with its holder.
Nothing is ever sent to it.
"""

from __future__ import annotations

import hashlib
import os
import socket
from weakref import WeakSet

_held = WeakSet[socket.socket]()


def claim(*thing: object) -> socket.socket | None:
    """Something to close when the thing is free again, or None if it is not free now."""
    name = hashlib.sha256(repr((os.geteuid(), thing)).encode()).hexdigest()
    _held.add(held := socket.socket(socket.AF_UNIX))
    try:
        held.bind(f"\0dsl-kernels-{name}")
    except OSError:
        held.close()
        return None
    return held


def _let_go_after_fork() -> None:
    for held in list(_held):
        held.close()


os.register_at_fork(after_in_child=_let_go_after_fork)
