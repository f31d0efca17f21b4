"""The group norms that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, log_uniform
from dsl_kernels.cases.passes import random_tensor
from dsl_kernels.ops import rowwise_cases
from dsl_kernels.ops.rowwise_cases import FEWEST_ELEMENTS, MOST_ELEMENTS
from dsl_kernels.policy.group_norm import GroupNormCall
from dsl_kernels.policy.rows.layouts import Matrix

UNET = GroupNormCall((16, 512, 64, 64), 32, "bfloat16")
DECODER = GroupNormCall((2, 128, 512, 512), 32, "bfloat16")


def cases() -> Iterator[Case]:
    yield case(UNET, "unet")
    yield case(DECODER, "decoder")


def channels_last_cases() -> Iterator[Case]:
    yield case(UNET, "unet", is_channels_last=True)


def case(call: GroupNormCall, name: str = "trial", *, is_channels_last: bool = False) -> Case:
    strides = Matrix.along(call.shape, 1).dense_strides() if is_channels_last else None

    def norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return torch.group_norm(x, call.groups, weight, bias, call.eps)

    def inputs() -> tuple[Tensor, ...]:
        parameters = random_tensor((2, call.shape[1]), call.dtype).unbind() if call.affine else ()
        grad = [random_tensor(call.shape, call.dtype)] if call.gradients else []
        return random_tensor(call.shape, call.dtype, strides), *parameters, *grad

    run = rowwise_cases.ForwardAndBackward(norm) if call.gradients else norm
    return rowwise_cases.case(call, inputs, run, 5 if call.gradients else 2, name)


def backward(call: GroupNormCall) -> Case:
    def inputs() -> tuple[Any, ...]:
        x, weight = (
            random_tensor(call.shape, call.dtype),
            random_tensor(call.shape[1:2], call.dtype),
        )
        sizes = call.shape[0], call.shape[1], call.pixels, call.groups
        _, mean, rstd = torch.native_group_norm(x, weight, None, *sizes, call.eps)
        mask = [each in call.gradients for each in "xwb"]
        return torch.randn_like(x), x, mean, rstd, weight, *sizes, mask

    return rowwise_cases.case(call, inputs, torch.ops.aten.native_group_norm_backward.default, 3)


def _draw(rng: Random, *gradients: str) -> GroupNormCall:
    channels, side = 32 * log_uniform(rng, 1, 64), log_uniform(rng, 2, 512)
    side = min(side, math.isqrt(MOST_ELEMENTS // channels))
    side = side if side < 8 or rng.random() < 0.3 else side // 8 * 8
    images = max(log_uniform(rng, FEWEST_ELEMENTS, MOST_ELEMENTS) // (channels * side**2), 1)
    groups, dtype = rng.choice([1, 8, 32, 32, 32, channels]), rowwise_cases.draw_dtype(rng)
    shape = images, channels, side, side
    return GroupNormCall(shape, groups, dtype, gradients=rng.choice(gradients))


TRIALS = rowwise_cases.trials(lambda rng: _draw(rng, ""), case)
BACKWARD_TRIALS = rowwise_cases.trials(lambda rng: _draw(rng, "x", "xwb", "xwb"), backward)
CHANNELS_LAST_TRIALS = rowwise_cases.trials(
    lambda rng: _draw(rng, "", "xwb"), lambda call: case(call, is_channels_last=True), has_node=True
)
