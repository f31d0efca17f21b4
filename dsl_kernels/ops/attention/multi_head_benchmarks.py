"""The calls to PyTorch's own attention modules that `dsl-kernels bench` and `tune` time."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor, nn

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.policy.attention.multi_head import MultiHeadCall

_LONGEST = 2048
"""The longest sequence that `tune` times."""


def cases() -> Iterator[Case]:
    call = MultiHeadCall(batch=16, heads=16, length=1024, head_dim=64)
    yield case(call, shortest=256, layers=0)
    yield case(call, shortest=256, layers=2)


def case(call: MultiHeadCall, *, shortest: int, layers: int) -> Case:
    """Times an encoder with `layers` layers, or `nn.MultiheadAttention` alone if `layers` is 0."""
    width, dtype = call.heads * call.head_dim, getattr(torch, call.dtype)

    @functools.cache
    def module() -> nn.Module:
        if not layers:
            return nn.MultiheadAttention(width, call.heads, batch_first=True, device="cuda")
        layer = nn.TransformerEncoderLayer(
            width, call.heads, 4 * width, batch_first=True, device="cuda"
        )
        return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def inputs() -> tuple[Tensor, ...]:
        module().to(dtype).eval()
        lengths = torch.linspace(call.length, shortest, call.batch, device="cuda")
        padding = torch.arange(call.length, device="cuda") >= lengths[:, None]
        return torch.randn(call.batch, call.length, width, dtype=dtype, device="cuda"), padding

    @torch.no_grad()
    def run(tokens: Tensor, padding: Tensor, model: nn.Module | None = None) -> Tensor:
        model = model or module()
        if layers:
            return model(tokens, src_key_padding_mask=padding)
        return model(tokens, tokens, tokens, key_padding_mask=padding, need_weights=False)[0]

    def check(result: Tensor, tokens: Tensor, padding: Tensor) -> bool:
        tokens, padding = tokens[-1:], padding[-1:]
        exact = run(tokens.float(), padding, copy.deepcopy(module()).float())
        ours, stock = ((x - exact).abs().max() for x in (result[-1:], run(tokens, padding)))
        return bool(ours <= 2 * stock + torch.finfo(dtype).eps * exact.abs().max())

    tokens = call.batch * call.length
    return Case(
        name="encoder" if layers else "layer",
        dtype=call.dtype,
        shape=f"{call.batch} x {call.length} x {width}",
        inputs=inputs,
        run=run,
        check=check,
        bytes=4 * tokens * width,
        flops=tokens * width * width * (24 * layers or 8),
    )


def _draw(rng: Random) -> MultiHeadCall:
    heads, length = rng.choice([2, 4, 8, 12, 16]), log_uniform(rng, 2, _LONGEST)
    batch = log_uniform(rng, 1, max(min(16384 // length, (1 << 26) // (heads * length**2)), 1))
    size = rng.choice([16, 32, 64, 64, 64, 128])
    return MultiHeadCall(batch=batch, heads=heads, length=length, head_dim=size)


def _draw_large(rng: Random) -> MultiHeadCall:
    call = _draw(rng)
    return dataclasses.replace(
        call, batch=log_uniform(rng, 1, 64), length=log_uniform(rng, 2 * _LONGEST, 8 * _LONGEST)
    )


TRIALS = Trials(
    draw=_draw,
    draw_large=_draw_large,
    case=lambda call, rng: case(call, shortest=call.length, layers=0),
    calls=300,
)
