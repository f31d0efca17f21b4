"""What an op's `out=` tensors must be like."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dsl_kernels import Decline
from dsl_kernels.policy import overlap
from dsl_kernels.runtime.records.writing import footprint


def objection(
    x: Tensor, shape: Sequence[int], *outputs: tuple[Tensor | None, torch.dtype]
) -> Decline | None:
    """Returns why the `out=` tensors cannot be used, or None if they can.

    Each output is paired with the dtype that it must have. An empty output may have any shape.
    """
    for out, dtype in outputs:
        if out is None:
            continue
        if out.dtype != dtype or out.device != x.device:
            return Decline("out= has the wrong dtype or device")
        if out.numel() and tuple(out.shape) != tuple(shape):
            return Decline("out= has the wrong shape")
        if not out.is_contiguous() and overlap.overlaps_itself(footprint(out)):
            return Decline("out= has elements that share memory")
    return None
