"""The buffer that the backward kernel writes an additive mask's gradient to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dsl_kernels.ops import host
from dsl_kernels.ops.attention import fixed_point
from dsl_kernels.policy.attention.arguments import RowStrides
from dsl_kernels.policy.attention.backward_arguments import MaskGradient
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat


class MaskGradientBuffer:
    """Holds the mask's gradient while the kernel writes it.

    The gradient of a broadcast mask is summed with atomic additions. In deterministic mode these
    add fixed-point integers, whose sum does not depend on the order.
    """

    def __init__(self, mask: Tensor, inputs: Sequence[Tensor], dropout_p: float) -> None:
        query, key, value, out, grad_out = inputs
        scores = (*query.shape[:3], key.shape[2])
        terms, self._dtype = math.prod(scores) // mask.numel(), mask.dtype
        self._factor: Tensor | None = None
        if terms == 1:
            self._buffer = host.allocate(tuple(mask.shape), dense_strides(mask.shape), mask.dtype)
        elif compat.is_deterministic():
            self._buffer = mask.new_zeros(mask.shape, dtype=torch.int64)
            self._factor = _fixed_point_factor(value, out, grad_out, terms / (1 - dropout_p))
        else:
            self._buffer = mask.new_zeros(mask.shape, dtype=torch.float32)
        *strides, key_stride = self._buffer.expand(scores).stride()
        factor = 0 if self._factor is None else self._factor.data_ptr()
        self.argument = MaskGradient(
            self._buffer.data_ptr(), RowStrides(*strides), key_stride, factor
        )

    def result(self) -> Tensor:
        total = self._buffer if self._factor is None else self._buffer / self._factor
        return total.to(self._dtype)


def _fixed_point_factor(value: Tensor, out: Tensor, grad_out: Tensor, terms: float) -> Tensor:
    """The bound on a sum comes from |dS| <= |dO| * (|V| + |O|)."""
    v, o, do = (torch.linalg.vector_norm(x, math.inf).double() for x in (value, out, grad_out))
    return fixed_point.scale_for(do * (v + o) * (value.shape[3] * terms))
