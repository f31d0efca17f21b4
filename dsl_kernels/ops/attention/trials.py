"""The attention calls that `dsl-kernels tune` measures.

A policy cannot see a mask's values, so these masks are our worst case: no tile can be skipped.
"""

from __future__ import annotations

from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.ops.attention.accuracy import agree
from dsl_kernels.policy.attention import AttentionCall, MaskLayout, backward_call

_MOST_SCORES, _MOST_ELEMENTS = 1 << 31, 1 << 27
_FEW_QUERIES = 16
_HEAD_DIMS = (32, 64, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256)
_MASKS = ("none", "causal", "causal", "bool", "bool", "bool", "bfloat16", "bfloat16", "bfloat16")


def draw(rng: Random) -> AttentionCall:
    while not _fits(call := _any_call(rng)):
        pass
    return call


def draw_large(rng: Random) -> AttentionCall:
    while _fits(call := _any_call(rng)) or not _fits(call, times=32):
        pass
    return call


def _fits(call: AttentionCall, times: int = 1) -> bool:
    """Whether the call is at most `times` as large as the largest that is timed."""
    rows, kv_heads = call.batch * call.heads * call.q_len, call.kv_heads or call.heads
    elements = max(rows, call.batch * kv_heads * call.kv_len) * call.head_dim
    # For some calls, stock keeps several float32 copies of all the scores in memory.
    is_plain = call.mask_layout in ("shared", "keys") and not call.mask_gradient
    most_scores = _MOST_SCORES >> (0 if call.mask_dtype is None else 3 if is_plain else 5)
    is_small = rows * call.kv_len <= times * most_scores and elements <= times * _MOST_ELEMENTS
    return call.heads <= 128 and is_small


def _any_call(rng: Random) -> AttentionCall:
    def spread(low: int, high: int) -> int:
        size = log_uniform(rng, low, high)
        return size if size < 16 or rng.random() < 0.3 else size // 16 * 16

    training, mask = rng.random() < 0.35, rng.choice(_MASKS)
    kv_heads, group = spread(1, 32), rng.choice([1, 1, 1, 4, 8, spread(2, 128)])
    q_len = rng.choice([spread(2, 128), spread(64, 8192), spread(64, 8192), spread(256, 4096)])
    if rng.random() < (0.05 if training else 0.3):
        q_len = 1
    kv_len = q_len if q_len > 16 and rng.random() < 0.6 else spread(rng.choice([2, 64]), 65536)
    head_dim = rng.choice(_HEAD_DIMS)
    layout: MaskLayout = "shared"
    if has_mask := mask not in ("none", "causal"):
        layout = rng.choice(["shared", "shared", "shared", "keys", "keys", "heads", "heads"])
        layout = "strided" if rng.random() < 0.05 else "keys" if q_len == 1 else layout
        layout = "shared" if layout in ("heads", "strided") and kv_heads * group == 1 else layout
        layout = "keys" if layout == "shared" and q_len == 1 else layout
    is_common = head_dim in (64, 128)  # Each rare option has kernels of its own.
    learns = training and is_common and mask == "bfloat16" and layout == "heads"
    return AttentionCall(
        batch=spread(1, rng.choice([16, 64, 2048])),
        heads=kv_heads * group,
        kv_heads=None if group == 1 else kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        mask_dtype=mask if has_mask else None,
        mask_layout=layout,
        expanded_keys=kv_heads > 1 and not training and rng.random() < 0.08,
        causal=mask == "causal",
        dropout=training and is_common and not learns and rng.random() < 0.25,
        gradients="qkv" if training else "",
        mask_gradient="full" if learns and rng.random() < 0.6 else None,
    )


def case(call: AttentionCall, rng: Random) -> Case:
    options: dict[str, Any] = {"dtype": getattr(torch, call.dtype), "device": "cuda"}
    kv_heads, value_dim = call.kv_heads or call.heads, call.value_dim or call.head_dim
    is_projected = rng.random() < 0.5

    def operand(heads: int, length: int, size: int, expanded: bool = False) -> Tensor:
        if expanded:
            return torch.randn(call.batch, 1, length, size, **options).expand(-1, heads, -1, -1)
        if is_projected:
            return torch.randn(call.batch, length, heads, size, **options).transpose(1, 2)
        return torch.randn(call.batch, heads, length, size, **options)

    def inputs() -> tuple[Any, ...]:
        tensors = [
            operand(call.heads, call.q_len, call.head_dim),
            operand(kv_heads, call.kv_len, call.head_dim, call.expanded_keys),
            operand(kv_heads, call.kv_len, value_dim, call.expanded_keys),
        ]
        for name, tensor in zip("qkv", tensors, strict=True):
            tensor.requires_grad_(name in call.gradients)
        return operand(call.heads, call.q_len, value_dim), *tensors, _mask(call)

    def run(grad_out: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        query, key, value, mask = tensors
        out = scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            0.1 * call.dropout,
            call.causal,
            enable_gqa=kv_heads != call.heads,
        )
        if not out.requires_grad:
            return (out,)
        leaves = [each for each in tensors if each is not None and each.requires_grad]
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    def check(results: tuple[Tensor, ...], *arguments: Any) -> bool:
        if call.dropout:  # Stock draws a different dropout mask.
            return all(bool(each.isfinite().all()) for each in results)
        return agree(results, run(*arguments))

    shape = f"{call.batch} x {call.heads}/{kv_heads} x {call.q_len} x {call.kv_len}"
    return Case(
        name="attention",
        dtype=call.dtype,
        shape=shape,
        inputs=inputs,
        run=run,
        check=check,
        bytes=0,
    )


def _mask(call: AttentionCall) -> Tensor | None:
    if call.mask_dtype is None:
        return None
    batch = 1 if call.mask_gradient == "summed" else call.batch
    heads = call.heads if call.mask_layout in ("heads", "strided") else 1
    rows = 1 if call.mask_layout == "keys" else call.q_len
    if call.mask_layout == "strided":
        noise = torch.randn(batch, rows, call.kv_len, heads, device="cuda").permute(0, 3, 1, 2)
    else:
        noise = torch.randn(batch, heads, rows, call.kv_len, device="cuda")
    noise[..., 0] = 0  # Stock's backends disagree about fully masked rows.
    if call.mask_dtype == "bool":
        return noise > -1
    return noise.to(getattr(torch, call.mask_dtype)).requires_grad_(bool(call.mask_gradient))


def _trains(call: AttentionCall) -> bool:
    return backward_call(call) is not None


def _follows_inference(call: AttentionCall) -> bool:
    """Whether the call is routed in training as in inference, whatever its host time.

    A training call that launches from Python, as with dropout, may take more host time than
    stock's. Two kinds of call are routed all the same. Those with few queries are seldom trained.
    Boolean masks come with lengths that keep changing, and stock makes a new plan for each length.
    """
    return call.mask_dtype == "bool" or call.q_len <= _FEW_QUERIES


TRIALS = Trials(
    draw=draw,
    draw_large=draw_large,
    case=case,
    calls=3000,
    gain_counts=lambda call: _trains(call) or _follows_inference(call),
    host_counts=lambda call: not (_trains(call) and _follows_inference(call)),
)
