"""The FlexAttention calls that `dsl-kernels bench` times. Stock is PyTorch's, compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.ops.attention.accuracy import errors, modifying
from dsl_kernels.ops.attention.benchmarks import operands
from dsl_kernels.ops.flex_attention.function import flex_attention

BATCH, HEADS, LENGTH = 4, 16, 2048

ScoreMod = Callable[..., Tensor]


def alibi() -> ScoreMod:
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS)
    return lambda score, b, h, q, kv: score + slopes[h] * (kv - q)


def soft_cap() -> ScoreMod:
    return lambda score, b, h, q, kv: 50 * torch.tanh(score / 50)


def padded_causal() -> ScoreMod:
    lengths = torch.linspace(LENGTH // 4, LENGTH, BATCH, device="cuda").int()
    return lambda score, b, h, q, kv: torch.where((kv <= q) & (kv < lengths[b]), score, -torch.inf)


def cases() -> Iterator[Case]:
    for size in (64, 128):
        for make in (alibi, soft_cap, padded_causal):
            yield case(make, size)


def case(make: Callable[[], ScoreMod], size: int) -> Case:
    score_mod = functools.cache(make)  # Listing the cases must not need a GPU.

    def check(result: Tensor, *tensors: Tensor) -> bool:
        query, key, value = (each[:, :2] for each in tensors)
        ours, plain = errors(result[:, :2], query, key, value, modifying(score_mod()))
        return ours <= 2 * plain

    return Case(
        name=f"{make.__name__.replace('_', '-')}-{size}",
        dtype="bfloat16",
        shape=f"{BATCH} x {HEADS} x {LENGTH} x {size}",
        inputs=lambda: tuple(operands((BATCH, HEADS, HEADS, LENGTH, LENGTH, size))),
        run=lambda *tensors: flex_attention(*tensors, score_mod=score_mod()),  # type: ignore[misc]
        stock=lambda *tensors: compiled_stock((make, size))(*tensors, score_mod=score_mod()),
        check=check,
        bytes=8 * BATCH * HEADS * LENGTH * size,
        flops=4 * BATCH * HEADS * LENGTH * LENGTH * size,
    )


@functools.cache
def compiled_stock(case: Hashable) -> Any:
    """Returns a compiled copy for each case, since Dynamo limits the recompiles of one function."""
    from dsl_kernels.ops.flex_attention import original

    return torch.compile(original.copy_of(original.flex_attention), dynamic=False, fullgraph=True)
