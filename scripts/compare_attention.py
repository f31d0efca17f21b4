#!/usr/bin/env python3
"""Times causal attention, 4 x 32 x 4096 x 128, beside cuDNN, FlexAttention and FlashAttention-4."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import dsl_kernels
from dsl_kernels.bench import timing
from dsl_kernels.ops.attention.benchmarks import operands
from dsl_kernels.ops.flex_attention.benchmarks import compiled_stock

BATCH, HEADS, LENGTH, SIZE = 4, 32, 4096, 128


def contenders() -> Iterator[tuple[str, Callable[..., Any]]]:
    dense = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril()
    blocks = create_block_mask(lambda b, h, q, kv: kv <= q, None, None, LENGTH, LENGTH)
    causal = functools.partial(scaled_dot_product_attention, is_causal=True)
    yield "ours, dense mask", functools.partial(dsl_kernels.attention, attn_mask=dense)
    yield "ours, block mask", functools.partial(dsl_kernels.flex_attention, block_mask=blocks)
    yield "ours, is_causal", functools.partial(dsl_kernels.attention, is_causal=True)
    yield "cuDNN, is_causal", sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(causal)
    yield "FlexAttention, block mask", functools.partial(compiled_stock(), block_mask=blocks)
    try:
        from flash_attn.cute import flash_attn_func
    except Exception as error:
        print(f"FlashAttention-4 is left out: {error!r}", file=sys.stderr)
    else:
        yield (
            "FlashAttention-4, causal",
            lambda *tensors: flash_attn_func(*(t.transpose(1, 2) for t in tensors), causal=True),
        )


def main() -> None:
    sets = [tuple(operands((BATCH, HEADS, HEADS, LENGTH, LENGTH, SIZE)))]
    for name, run in contenders():
        run(*sets[0])
        us = timing.device_us(run, sets, replays=3)
        print(
            f"{name:28} {us:7.1f} us {2 * BATCH * HEADS * LENGTH**2 * SIZE / us / 1e6:5.0f} TFLOP/s"
        )
    print(dsl_kernels.cutedsl.stats()["calls"])


if __name__ == "__main__":
    main()
