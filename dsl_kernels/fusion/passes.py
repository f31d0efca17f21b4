"""Keeps a fused call on one route when a checkpoint runs it for the second time.

A hook or a mode may be there for only one of the passes. A kernel saves other tensors than the
original code does, so the second pass repeats the first one's choice, whatever the guards say now.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from dsl_kernels.fusion.guards import Guards
from dsl_kernels.runtime import compat

_first_passes = WeakKeyDictionary[Any, dict[Hashable, set[Any]]]()


def saving_source(guards: Guards) -> str:
    """A source that is true wherever a checkpoint may be active."""
    if compat.CHECKPOINTS.missing:
        return "False"
    return f"{guards.constant(compat.saved_tensor_hooks)}(False)"


def position() -> compat.CheckpointPosition | None:
    saving = None if compat.CHECKPOINTS.missing else compat.saved_tensor_hooks(False)
    return compat.checkpoint_position(saving[0]) if saving else None


def choices(at: compat.CheckpointPosition, site: Hashable) -> set[Any]:
    """What served the site's calls at this place in the first pass. Add to it during that pass.

    A place has several calls only if they save nothing.
    """
    return _first_passes.setdefault(at.frame, {}).setdefault((site, at.saved), set())
