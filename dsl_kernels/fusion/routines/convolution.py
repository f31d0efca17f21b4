"""The causal depthwise convolution, and its step that shifts a token into the state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.routines.routine import Clues, Launch, Role, Routine, Sizes
from dsl_kernels.fusion.routines.tracing import viewed
from dsl_kernels.ops.causal_conv1d import binding, traced, update

SEQUENCE_NUMBERS = "seq_idx", lambda length: torch.arange(length, device="cpu") // 3
_X, _WEIGHT = Example((2, 16, 5), torch.float32), Example((16, 4), torch.float32)
_TOKEN, _STATE = Example((2, 16, 1), torch.float32), Example((2, 16, 4), torch.float32)


class Form(NamedTuple):
    silu: bool
    keeps_x: bool
    keeps_weight: bool
    """Whether the code's own backward keeps that very tensor, and not a copy."""


def forms(clues: Clues) -> Iterator[Form]:
    products = [each for each in clues.tape.actions if each.name == "conv1d"]
    kept = [
        viewed(x) for each in products for x in each.operands if x.result.dtype == each.result.dtype
    ]
    for silu in True, False:
        yield Form(silu, *(clues.actions[name] in kept for name in ("x", "weight")))


def whole(launch: Launch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    silu, keeps_x, keeps_weight = launch.form
    tensors = x, weight, bias
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        x, weight = x if keeps_x else x.clone(), weight if keeps_weight else weight.clone()
    out = launch.run(x, weight, bias, launch.packing, silu)
    return None if out is None else [out]


def one_step(launch: Launch, x: Tensor, state: Tensor, weight: Tensor, bias: Any = None) -> Any:
    out = launch.run(x, state, weight, bias, launch.form.silu)
    return None if out is None else [out]


def few_channels(sizes: Sizes, few: int) -> Sizes:
    return {"c": min(sizes["c"], 8 * few)}


_PARAMETERS = Role("weight", "cw"), Role("bias", "c", is_optional=True)

WHOLE = Routine(
    title="causal convolution",
    op=binding.OP,
    is_hinted=lambda words: "conv1d" in words and "copy" not in words,
    examples=[(_X, _WEIGHT)],
    roles=[Role("x", "bcl"), *_PARAMETERS],
    shrink=few_channels,
    vocabulary=["conv1d"],
    forms=forms,
    compute=whole,
    packing=SEQUENCE_NUMBERS,
    traced=traced.causal_conv1d,
)
STEP = Routine(
    title="causal convolution's step",
    op=update.OP,
    is_hinted=lambda words: {"conv1d", "copy"} <= words,
    examples=[(_TOKEN, _STATE, _WEIGHT)],
    roles=[Role("x", "bcl"), Role("state", "bcs"), *_PARAMETERS],
    shrink=few_channels,
    vocabulary=["conv1d"],
    forms=forms,
    compute=one_step,
)
