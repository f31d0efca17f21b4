"""The norms that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.bench import Case, Trials
from dsl_kernels.ops import rowwise_cases as cases
from dsl_kernels.policy.norm import NormCall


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
    def norm(x: Tensor, *parameters: Tensor) -> Tensor:
        result: Tensor = getattr(torch, op)(x, call.shape[-call.dims :], *parameters, eps=call.eps)
        return result

    if not call.gradients:
        return cases.case(call, lambda: _inputs(call), norm, 2, name)
    return cases.case(
        call,
        lambda: (*_inputs(call), cases.randn(call.shape, call.dtype)),
        cases.differentiated(norm),
        5,
        name,
    )


def layer_norm_backward(call: NormCall, rng: Random) -> Case:
    def inputs() -> tuple[Any, ...]:
        x, weight, bias = _inputs(replace(call, parameters=2))
        _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, call.eps)
        grad = cases.randn(call.shape, call.dtype, call.grad_strides)
        mask = [each in call.gradients for each in "xwb"]
        return grad, x, list(weight.shape), mean, rstd, weight, bias, mask

    return cases.case(call, inputs, torch.ops.aten.native_layer_norm_backward.default, 3)


def _inputs(call: NormCall) -> tuple[Tensor, ...]:
    shape, dtype = call.shape[-call.dims :], call.weight_dtype or call.dtype
    parameters = [cases.randn(shape, dtype) for _ in range(call.parameters)]
    return cases.randn(call.shape, call.dtype, call.strides), *parameters


def _draw(rng: Random, most_n: int, **fields: Any) -> NormCall:
    shape, strides = cases.draw_rows(rng, most_n)
    return NormCall(shape, cases.draw_dtype(rng), strides=strides, **fields)


def _draw_rms_norm(rng: Random) -> NormCall:
    call = _draw(rng, 1 << 16, gradients=rng.choice(["", "xw", "xw"]))
    is_mixed = call.dtype != "float32" and rng.random() < 0.3
    return replace(call, weight_dtype="float32") if is_mixed else call


RMS_NORM_TRIALS = Trials(draw=_draw_rms_norm, case=lambda call, rng: case("rms_norm", call))
LAYER_NORM_TRIALS = Trials(
    draw=lambda rng: _draw(rng, 1 << 18, parameters=2),
    case=lambda call, rng: case("layer_norm", call),
)
LAYER_NORM_BACKWARD_TRIALS = Trials(
    draw=lambda rng: _draw(rng, 1 << 16, parameters=2, gradients=rng.choice(["x", "xwb", "xwb"])),
    case=layer_norm_backward,
)
