"""The calls that `dsl-kernels bench` times, and that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import as_accurate, both_passes, random_tensor
from dsl_kernels.ops.causal_conv1d.function import causal_conv1d, causal_conv1d_update
from dsl_kernels.policy.causal_conv1d import ITEM_SIZES, LAYOUTS, ConvCall, UpdateCall

_PACKED_LENGTH = 300


def cases() -> Iterator[Case]:
    for gradients in "", "xwb":
        call = functools.partial(ConvCall, gradients=gradients)
        yield case(call(1, 8192, 8192))
        yield case(call(1, 8192, 8192, packed=True))
        yield case(call(4, 4352, 2048, bias=True))
        yield case(call(1, 6144, 512))
        yield case(call(1, 8192, 8192, layout="length_last"))
        yield case(call(4, 2048, 2047, width=3, layout="length_last", silu=False))
        yield case(call(2, 4096, 4096, "float32"))


def update_cases() -> Iterator[Case]:
    for batch in 1, 64:
        yield update_case(UpdateCall(batch, 8192))


def case(call: ConvCall, rng: Random | None = None) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        x = random_tensor(call.shape, call.dtype, call.strides, requires_grad="x" in call.gradients)
        shapes = {"w": (call.channels, call.width)} | ({"b": (call.channels,)} if call.bias else {})
        dtype = call.weight_dtype or call.dtype
        return x, *(
            random_tensor(shape, dtype, requires_grad=letter in call.gradients)
            for letter, shape in shapes.items()
        )

    @functools.cache
    def seq_idx() -> Tensor | None:
        tokens = torch.arange(call.length, dtype=torch.int32, device="cuda").repeat(call.batch, 1)
        return tokens // _PACKED_LENGTH if call.packed else None

    @both_passes
    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return causal_conv1d(x, weight, bias, "silu" if call.silu else None, seq_idx=seq_idx())

    labels = call.layout, call.packed and "packed", call.gradients and "training", call.dtype
    return Case(
        name="-".join(str(each) for each in labels if each),
        dtype=call.dtype,
        shape=" x ".join(map(str, (*call.shape, call.width))),
        inputs=inputs,
        run=run,
        check=functools.partial(as_accurate, run),
        bytes=(5 if call.gradients else 2) * math.prod(call.shape) * ITEM_SIZES[call.dtype],
    )


def update_case(call: UpdateCall, rng: Random | None = None) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        x = random_tensor((call.batch, call.channels, 1), call.dtype)
        # A state that is full of the new token stays as it is, however often the case runs.
        state = x.repeat(1, 1, call.kept)
        return x, state, random_tensor((call.channels, call.width), call.weight_dtype or call.dtype)

    run = both_passes(
        functools.partial(causal_conv1d_update, activation="silu" if call.silu else None)
    )
    elements = call.channels * (2 * call.batch * (1 + call.kept) + call.width)
    return Case(
        name=f"update-{call.dtype}",
        dtype=call.dtype,
        shape=f"{call.batch} x {call.channels} x {call.width}",
        inputs=inputs,
        run=run,
        check=functools.partial(as_accurate, run),
        bytes=elements * ITEM_SIZES[call.dtype],
    )


def draw(rng: Random) -> ConvCall:
    batch, channels = log_uniform(rng, 1, 32), 8 * log_uniform(rng, 8, 2048)
    length = log_uniform(rng, 2, 2**26 // (batch * channels))
    bias, packed, learns = (rng.random() < 0.5 for _ in range(3))
    return ConvCall(
        batch,
        channels,
        length,
        rng.choice(["bfloat16", "bfloat16", "float32"]),
        layout=rng.choice(LAYOUTS),
        bias=bias,
        packed=packed,
        gradients="xw" if learns else "",
    )


def draw_update(rng: Random) -> UpdateCall:
    return UpdateCall(log_uniform(rng, 1, 256), log_uniform(rng, 64, 16384))


TRIALS = Trials(draw=draw, case=case, calls=100)
UPDATE_TRIALS = Trials(draw=draw_update, case=update_case, calls=30)
