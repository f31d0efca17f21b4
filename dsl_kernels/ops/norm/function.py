"""`dsl_kernels.rms_norm`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.norm.formula import Form
from dsl_kernels.ops.norm.general_rms import OP

# Ignore the profile: it compares our kernel with stock's fused kernel, but this function's fallback
# is a chain of small ops.
_run = direct(OP, use_profile=False)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.rms_norm` on our kernels, and the forms of it that models write out by hand.

    The normalised input, rounded to its own dtype if `round_before_weight`, is multiplied by
    `weight + weight_offset`. The result has `out_dtype`, or the input's, and the input's order of
    dimensions in memory.
    """
    form = Form(weight_offset, round_before_weight, out_dtype, input.dtype == torch.float32)
    result: Tensor = _run(input, normalized_shape, weight, eps, *form)
    return result
