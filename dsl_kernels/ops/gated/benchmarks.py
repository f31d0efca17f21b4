"""The gated activations that `dsl-kernels bench` times, and that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from random import Random

from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import as_accurate, both_passes, random_tensor
from dsl_kernels.ops.gated import formula
from dsl_kernels.ops.gated.binding import gated_activation
from dsl_kernels.policy.gated import ACTIVATIONS, ITEM_SIZES, GatedCall


def cases() -> Iterator[Case]:
    for gradients in (False, True):
        for activation in ACTIVATIONS:
            yield case(GatedCall((8192, 14336), "bfloat16", activation, gradients=gradients))
        yield case(GatedCall((8192, 4096), "float32", gradients=gradients))
        halves = (16384, 1)
        yield case(GatedCall((8192, 8192), "bfloat16", "silu", halves, halves, gradients=gradients))


def case(call: GatedCall, rng: Random | None = None) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        return tuple(
            random_tensor(call.shape, call.dtype, strides, call.aligned, call.gradients)
            for strides in (call.gate_strides, call.up_strides)
        )

    run, stock = (
        both_passes(functools.partial(function, activation=call.activation))
        for function in (gated_activation, formula.gated_activation)
    )
    labels = call.activation, call.gate_strides and "halves", call.gradients and "training"
    return Case(
        name="-".join([*filter(None, labels), call.dtype]),  # type: ignore[list-item]
        dtype=call.dtype,
        shape=" x ".join(map(str, call.shape)),
        inputs=inputs,
        run=run,
        check=functools.partial(as_accurate, stock),
        bytes=(8 if call.gradients else 3) * math.prod(call.shape) * ITEM_SIZES[call.dtype],
    )


def draw(rng: Random) -> GatedCall:
    width = log_uniform(rng, 8, 2048) * 8 + rng.choice([0, 0, 0, 1])
    shape = log_uniform(rng, 1, 2**26 // width), width
    strides = rng.choice([None, (2 * width, 1)])
    dtype, activation = rng.choice(["bfloat16", "bfloat16", "float32"]), rng.choice(ACTIVATIONS)
    return GatedCall(shape, dtype, activation, strides, strides, gradients=rng.random() < 0.5)


TRIALS = Trials(draw=draw, case=case, calls=100)
