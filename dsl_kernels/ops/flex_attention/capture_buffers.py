"""The buffers in which the backward kernel sums the gradients of captured tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from dsl_kernels.ops.attention import fixed_point
from dsl_kernels.ops.flex_attention.bound import Bound
from dsl_kernels.ops.flex_attention.evaluate import most_turns
from dsl_kernels.policy.attention.backward_arguments import (
    ADD_FLOATS,
    ADD_INTEGERS,
    FIND_PEAKS,
    CaptureBuffer,
)
from dsl_kernels.policy.expression.text import parse
from dsl_kernels.runtime import compat

T = TypeVar("T")

_MOST_COPIES, _MOST_COPIED = 128, 1 << 18


def summing(
    launch: Callable[[tuple[CaptureBuffer, ...]], T],
    function: Bound,
    learned: Sequence[int],
    scores: int,
) -> tuple[T, list[Tensor]]:
    """Runs `launch` with gradient buffers. Returns its result and the learned tensors' gradients.

    `scores` is the number of scores in the call.
    """
    tensors = [function.tensors[number] for number in learned]
    buffers = [_zeros(tensor, torch.float32) for tensor in tensors]
    if not compat.is_deterministic():
        result = launch(_arguments(buffers, ADD_FLOATS, buffers))
        totals = [buffer.sum(0) if len(buffer) > 1 else buffer[0] for buffer in buffers]
    else:
        launch(_arguments(buffers, FIND_PEAKS, buffers))
        loads = sum(node.op == "load" for node in parse(function.expression).nodes)
        terms = float(scores * loads * most_turns(function))
        factors = [fixed_point.scale_for(peaks.max().double() * terms) for peaks in buffers]
        buffers = [_zeros(tensor, torch.int64) for tensor in tensors]
        result = launch(_arguments(buffers, ADD_INTEGERS, factors))
        totals = [
            each.sum(0).float() / factor for each, factor in zip(buffers, factors, strict=True)
        ]
    return result, [total.to(x.dtype) for total, x in zip(totals, tensors, strict=True)]


def _zeros(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    fitting = min(max(_MOST_COPIED // tensor.numel(), 1), _MOST_COPIES)
    return tensor.new_zeros((1 << (fitting.bit_length() - 1), *tensor.shape), dtype=dtype)


def _arguments(
    buffers: list[Tensor], mode: int, factors: list[Tensor]
) -> tuple[CaptureBuffer, ...]:
    """The kernel reads the factor in every mode, so its address must be valid even if unused."""
    return tuple(
        CaptureBuffer(
            each.data_ptr(), each.numel() // len(each), len(each), mode, factor.data_ptr()
        )
        for each, factor in zip(buffers, factors, strict=True)
    )
