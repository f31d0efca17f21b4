"""Dropout on the torch side: draws a seed, and reproduces the kernels' mask in torch ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels.policy.attention.arguments import (
    DROPOUT_LEVELS,
    NO_DROPOUT,
    PHILOX_MULTIPLIER,
    PHILOX_ROUNDS,
    PHILOX_STEP,
    DropoutArguments,
)

_WORD = (1 << 32) - 1


def new_seed(device: torch.device) -> Tensor:
    """Draws on the device, so `manual_seed`, checkpoints and CUDA graphs see a normal random op."""
    return torch.randint((1 << 63) - 1, (), device=device)


def arguments(seed: Any, probability: float) -> DropoutArguments:
    """For a launch record. `seed` is None without dropout."""
    if seed is None:
        return NO_DROPOUT
    return DropoutArguments(seed, _threshold(probability), 1 / (1 - probability))


def kept(seed: Tensor, probability: float, scores: tuple[int, ...], queries: slice) -> Tensor:
    """Returns which scores of `queries` the kernels keep. `kernels/dropout.py` has the scheme."""
    batch, heads, q_len, kv_len = scores
    planes, query, key = (
        torch.arange(n, device=seed.device) for n in (batch * heads, q_len, kv_len)
    )
    query = query[queries, None]
    left = planes.view(batch, heads, 1, 1) * q_len + (query & ~8)
    right = (key & ~8) ^ (seed >> 32)
    for number in range(PHILOX_ROUNDS):
        product, round_key = left * PHILOX_MULTIPLIER, seed + number * PHILOX_STEP
        left, right = ((product >> 32) ^ right ^ round_key) & _WORD, product & _WORD
    word = torch.where((query & 8) == 0, left, right)
    return ((word >> 2 * (key & 8)) & (DROPOUT_LEVELS - 1)) >= _threshold(probability)


def _threshold(probability: float) -> int:
    return round(probability * DROPOUT_LEVELS)
