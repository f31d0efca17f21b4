"""Deterministic sums by atomic addition.

Terms are scaled and added as 64-bit integers, whose sum does not depend on their order.
"""

from __future__ import annotations

from torch import Tensor

_LARGEST_SUM, _LARGEST_SCALE = 2.0**62, 2.0**126


def scale_for(bound: Tensor) -> Tensor:
    """Returns the largest float32 scale at which a sum of up to `bound` cannot overflow.

    A bound that is not finite makes the scale 0 or NaN, and so the unscaled sum NaN.
    """
    return (_LARGEST_SUM / bound).clamp(max=_LARGEST_SCALE).float()
