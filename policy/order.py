"""The order in which a tensor's dimensions lie in memory."""

from __future__ import annotations

from collections.abc import Sequence


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions by stride, slowest first. A broadcast dimension keeps its position."""
    placed = [dim for dim, stride in enumerate(strides) if stride]
    by_stride = iter(sorted(placed, key=lambda dim: -strides[dim]))
    return tuple(next(by_stride) if stride else dim for dim, stride in enumerate(strides))
