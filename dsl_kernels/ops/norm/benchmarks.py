"""The norms that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.cases.passes import random_tensor
from dsl_kernels.ops import rowwise_cases as cases
from dsl_kernels.ops.norm.function import rms_norm
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.runtime import compat


def rms_norm_cases() -> Iterator[Case]:
    for name, shape in ("hidden", (32768, 4096)), ("heads", (524288, 128)):
        yield case("rms_norm", NormCall(shape, "bfloat16", gradients="xw"), name)


def layer_norm_cases() -> Iterator[Case]:
    for name, shape, dtype in (
        ("bert", (65536, 768), "bfloat16"),
        ("wide", (16384, 4096), "float32"),
        ("convnext", (802816, 96), "bfloat16"),
    ):
        yield case("layer_norm", NormCall(shape, dtype, parameters=2, gradients="xwb"), name)


def case(op: str, call: NormCall, name: str = "trial") -> Case:
    function = getattr(torch, op)
    if call.out_dtype:  # Only the direct function and fused layers make such a call.
        function = partial(rms_norm, out_dtype=getattr(torch, call.out_dtype))

    def norm(x: Tensor, *parameters: Tensor) -> Tensor:
        result: Tensor = function(x, call.shape[-call.dims :], *parameters, eps=call.eps)
        return result

    if not call.gradients:
        return cases.case(call, lambda: _inputs(call), norm, 2, name)
    return cases.case(
        call,
        lambda: (*_inputs(call), random_tensor(call.shape, call.out_dtype or call.dtype)),
        cases.ForwardAndBackward(norm),
        5,
        name,
    )


def layer_norm_backward(call: NormCall) -> Case:
    def inputs() -> tuple[Any, ...]:
        x, weight, bias = _inputs(replace(call, parameters=2))
        _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, call.eps)
        mask = [each in call.gradients for each in "xwb"]
        return _gradient(call), x, list(weight.shape), mean, rstd, weight, bias, mask

    return cases.case(call, inputs, torch.ops.aten.native_layer_norm_backward.default, 3)


def rms_norm_backward(call: NormCall) -> Case:
    def inputs() -> tuple[Any, ...]:
        x, weight = _inputs(replace(call, parameters=1))
        _, rstd = compat.overload_named("aten::_fused_rms_norm")(x, weight.shape, weight, call.eps)
        mask = [each in call.gradients for each in "xw"]
        return _gradient(call), x, list(weight.shape), rstd, weight, mask

    return cases.case(call, inputs, compat.overload_named("aten::_fused_rms_norm_backward"), 3)


def _gradient(call: NormCall) -> Tensor:
    return random_tensor(call.shape, call.dtype, call.grad_strides)


def _inputs(call: NormCall) -> tuple[Tensor, ...]:
    shape, dtype = call.shape[-call.dims :], call.weight_dtype or call.dtype
    parameters = [random_tensor(shape, dtype) for _ in range(call.parameters)]
    return random_tensor(call.shape, call.dtype, call.strides), *parameters


def _draw(rng: Random, most_n: int, **fields: Any) -> NormCall:
    shape, strides = cases.draw_rows(rng, most_n)
    return NormCall(shape, cases.draw_dtype(rng), strides=strides, **fields)


def _draw_plain(rng: Random, most_n: int, **fields: Any) -> NormCall:
    """Stock makes the input contiguous before its fused RMS norm."""
    return replace(_draw(rng, most_n, **fields), strides=None)


def _draw_general(rng: Random) -> NormCall:
    call = _draw(rng, 1 << 16, gradients=rng.choice(["", "xw", "xw"]))
    if call.shape[0] > 1 and (call.dtype == "float32" or rng.random() < 0.3):
        return replace(call, strides=call.strides or (call.shape[1] + 8, 1))
    return replace(call, dtype="bfloat16", weight_dtype="float32")


RMS_NORM_TRIALS = cases.trials(lambda rng: _draw_plain(rng, 1 << 22), partial(case, "rms_norm"))
RMS_NORM_BACKWARD_TRIALS = cases.trials(
    lambda rng: _draw_plain(rng, 1 << 16, gradients=rng.choice(["x", "xw", "xw"])),
    rms_norm_backward,
)
GENERAL_RMS_NORM_TRIALS = cases.trials(_draw_general, partial(case, "rms_norm"), has_node=True)
LAYER_NORM_TRIALS = cases.trials(
    lambda rng: _draw(rng, 1 << 22, parameters=2), partial(case, "layer_norm")
)
LAYER_NORM_BACKWARD_TRIALS = cases.trials(
    lambda rng: _draw(rng, 1 << 16, parameters=2, gradients=rng.choice(["x", "xwb", "xwb"])),
    layer_norm_backward,
)
