"""Attention with a soft cap and a mask tensor, on FlexAttention's kernels.

The score function caps a score and then applies the mask. The cap bounds the scores, so the mask
alone tells which blocks have no weight at all, and a block mask skips those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsl_kernels.ops.attention import general
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.ops.attention.general import Kernels, Results, or_nothing
from dsl_kernels.ops.flex_attention import backward, binding
from dsl_kernels.ops.flex_attention.backward import Scores
from dsl_kernels.ops.flex_attention.blocks import Blocks
from dsl_kernels.ops.flex_attention.mods import Mods
from dsl_kernels.ops.flex_attention.trace import trace_mask_mod, trace_score_mod

_BLOCK = 128
_LEAST_LENGTH = 1024
"""With fewer queries or keys, there is too little to skip for the launches that list the blocks."""
_UNDERFLOW = 104.0
"""exp(-104) rounds to 0 in float32."""

_run, _run_backward = or_nothing(binding.OP), or_nothing(backward.OP)


def _forward(call: Formula, is_trained: bool) -> Results | None:
    if is_trained and call.mask is not None and call.mask.requires_grad:
        return None
    mods, blocks = _functions(call)
    options = None, blocks, call.scale, True, False, None, binding.FOR_BACKWARD, mods
    args = call.query, call.key, call.value, *options
    if is_trained and not general.finds_both_passes(binding.OP, *args):
        return None
    found = _run(*args)
    return found and (found[0], found[2])


def _backward(call: Formula, results: Results, grad_out: Tensor, wanted: str) -> Any:
    if "m" in wanted:
        return None
    mods, blocks = _functions(call)
    scores = Scores.of(mods.score, mods.mask, blocks, call.scale)
    inputs = call.query, call.key, call.value, results[0], grad_out
    found = _run_backward(inputs, results[1], None, scores, wanted, ())
    return found and [*found, None]


KERNELS = Kernels(binding.OP, _forward, _backward)
"""For a call with a `cap`, and with no dropout or `is_causal`."""


def _functions(call: Formula) -> tuple[Mods, Blocks | None]:
    assert call.cap and not (call.dropout_p or call.is_causal)
    mods, device, blocks = Mods(raises=False), call.query.device, None
    scores = *call.query.shape[:3], call.key.shape[2]
    mask = None if call.mask is None else call.mask.detach()
    function = _score_function(call.cap, None if mask is None else mask.expand(scores))
    mods.score = trace_score_mod(function, device)
    if mask is not None and min(mask.shape[2:]) >= _LEAST_LENGTH:
        mods.mask, blocks = trace_mask_mod(_shows_all, device), blocks_of(mask, call.cap)
    return mods, blocks


def _score_function(cap: float, mask: Tensor | None) -> Callable[..., Tensor]:
    def function(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        score = torch.tanh(score * (1 / cap)) * cap
        if mask is None:
            return score
        if mask.dtype == torch.bool:
            return torch.where(mask[b, h, q, kv], score, -torch.inf)
        return score + mask[b, h, q, kv]

    return function


def _shows_all(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return kv >= 0


def blocks_of(mask: Tensor, cap: float) -> Blocks:
    """Lists as full each block in which a key may have some weight, and no block as partial."""
    q_len, kv_len = mask.shape[2:]
    whole = kv_len - kv_len % _BLOCK
    peaks = mask[..., :whole].unflatten(-1, (-1, _BLOCK)).amax(-1)
    if whole < kv_len:
        peaks = torch.cat([peaks, mask[..., whole:].amax(-1, keepdim=True)], -1)
    if mask.dtype != torch.bool:  # A NaN compares false, so it keeps its block.
        peaks = ~(peaks.amax(-1, keepdim=True).float() - peaks > 2 * cap + _UNDERFLOW)
    needed = F.pad(peaks, (0, 0, 0, -q_len % _BLOCK)).unflatten(2, (-1, _BLOCK)).any(3)
    counts = needed.sum(-1, dtype=torch.int32)
    indices = needed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True).int()
    lists = torch.zeros_like(counts), indices, counts, indices
    return Blocks((q_len, kv_len), (_BLOCK, _BLOCK), *lists)
