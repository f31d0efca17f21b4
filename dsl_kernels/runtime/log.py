"""One warning for each fault.

These go through `logging`, since `-W error` would turn a `warnings.warn` into a crash.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable

logger = logging.getLogger("dsl_kernels")

_warned: dict[Hashable, object] = {}


def warn_once(fault: Hashable, message: str) -> None:
    """Log `message`, unless `fault` has been reported before."""
    ticket = object()
    if _warned.setdefault(fault, ticket) is ticket:  # atomic, so one thread wins
        logger.warning("dsl-kernels: %s", message)
