"""The decoding steps that `dsl-kernels bench` times."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.ops.step_attention import formula
from dsl_kernels.ops.step_attention.binding import step_attention
from dsl_kernels.ops.step_attention.formula import Arguments
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.step_attention import StepCall

STEPS = {
    "chat": (StepCall(1, 16, 8, 128, 1024), 700),
    "chat-32": (StepCall(32, 16, 8, 128, 1024), 700),
    "small-heads": (StepCall(8, 32, 8, 64, 4096), 3000),
    "ungrouped": (StepCall(4, 32, 32, 128, 2048), 2000),
    "long": (StepCall(1, 32, 8, 128, 32768), 32768),
    "long-one-head": (StepCall(1, 4, 1, 256, 32768), 32768),
}
"""By name, a call and the number of keys that it attends to."""


def cases() -> Iterator[Case]:
    return (case(name, *step) for name, step in STEPS.items())


def case(name: str, call: StepCall, length: int) -> Case:
    return Case(
        name=name,
        dtype=call.dtype,
        shape=f"{call.batch} x {call.heads}/{call.key_heads} x {length} x {call.size}",
        inputs=lambda: random_step(call, length - 1),
        run=step_attention,
        check=_is_accurate,
        bytes=2 * call.batch * call.key_heads * length * call.size * FLOAT_SIZES[call.dtype],
    )


def random_step(call: StepCall, slot: int, device: str = "cuda") -> Arguments:
    """A step with a norm and a rotation, whose q, k and v are parts of one projection."""
    dtype = getattr(torch, call.dtype)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    heads = [call.heads, call.key_heads, call.key_heads]
    q, k, v = normal(call.batch, sum(heads), 1, call.size).split(heads, 1)
    keys, values = (normal(call.batch, call.key_heads, call.capacity, call.size) for _ in "kv")
    angles = 3 * torch.randn(call.batch, 1, 1, call.size, device=device)
    table_dtype = getattr(torch, call.table_dtype or call.dtype)
    return Arguments(
        *(q, k, v, keys, values),
        slot=torch.tensor([slot], device=device),
        mask=None,
        scale=call.size**-0.5,
        q_weight=1 + normal(call.size) / 4,
        k_weight=1 + normal(call.size) / 4,
        eps=1e-6,
        cos=angles.cos().to(table_dtype),
        sin=angles.sin().to(table_dtype),
    )


def in_float64(*args: Any) -> Arguments:
    """The same step, with caches of its own."""
    floats = [isinstance(x, Tensor) and x.is_floating_point() for x in args]
    return Arguments(*(x.double() if wide else x for x, wide in zip(args, floats, strict=True)))


def _is_accurate(result: Tensor, *args: Any) -> bool:
    exact, stock = (formula.step_attention(*each) for each in (in_float64(*args), args))
    rounding = torch.finfo(result.dtype).eps * exact.norm()
    return bool((result - exact).norm() <= (stock - exact).norm() + rounding)


def draw(rng: Random) -> StepCall:
    batch, key_heads = log_uniform(rng, 1, 64), rng.choice([1, 2, 4, 8])
    heads, size = key_heads * rng.choice([1, 2, 4, 7, 16]), rng.choice([64, 128, 256])
    return StepCall(batch, heads, key_heads, size, 64 * log_uniform(rng, 1, 512 // batch))


TRIALS = Trials(draw=draw, case=lambda call, rng: case("trial", call, call.capacity), calls=100)
