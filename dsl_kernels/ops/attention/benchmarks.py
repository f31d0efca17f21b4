"""The attention calls that `dsl-kernels bench` times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dsl_kernels.cases import Case
from dsl_kernels.ops.attention import bias_benchmarks
from dsl_kernels.ops.attention.accuracy import is_accurate

Visible = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps broadcastable batch, query and key positions to a boolean mask."""


def ring(start: int, slots: int = 1500, window: int = 750) -> Visible:
    """A sliding window over a ring-buffer KV cache that is filled up to the last query."""

    def visible(b: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        newest = start + q.shape[-2] - 1
        position = newest - (newest - kv) % slots
        age = start + q - position
        return (position >= 0) & (age >= 0) & (age < window)

    return visible


def lengths(shortest: int, longest: int, batch: int) -> Visible:
    return lambda b, q, kv: (kv < shortest + b * (longest - shortest) // (batch - 1)) & (q >= 0)


# Batch, heads, key heads, queries, keys and head size; then the mask.
CALLS: dict[str, tuple[tuple[int, int, int, int, int, int], Visible]] = {
    "ring": ((1, 4, 4, 4, 1500, 64), ring(812)),
    "d80": ((1, 4, 4, 4, 200, 80), lambda b, q, kv: (kv < 100).expand(1, 1, 4, -1)),
    "decode-static": ((8, 32, 8, 1, 8192, 128), lengths(1024, 8192, 8)),
    "decode-long": ((1, 32, 8, 1, 65536, 128), lambda b, q, kv: kv < 60000),
    "bert-padded": ((32, 12, 12, 512, 512, 64), lengths(64, 512, 32)),
    "window": ((1, 32, 32, 8192, 8192, 128), lambda b, q, kv: (kv <= q) & (q - kv < 1024)),
    "documents": (
        (2, 16, 16, 8192, 8192, 128),
        lambda b, q, kv: (kv <= q) & (q // 1000 == kv // 1000),
    ),
    "causal-as-mask": ((4, 32, 32, 4096, 4096, 128), lambda b, q, kv: kv <= q),
}


def cases() -> Iterator[Case]:
    for name, (sizes, visible) in CALLS.items():
        yield case(name, sizes, visible)
    yield from bias_benchmarks.cases(trains=False)


def case(name: str, sizes: tuple[int, ...], visible: Visible) -> Case:
    batch, heads, kv_heads, q_len, kv_len, size = sizes

    def inputs() -> tuple[Tensor, ...]:
        return *operands(sizes), mask_of(visible, batch, q_len, kv_len)

    def shown() -> Tensor:
        """Only visible scores count toward the floor, and only keys that some query sees."""
        return mask_of(visible, batch, q_len, kv_len).expand(batch, 1, q_len, kv_len)

    return Case(
        name=name,
        dtype="bfloat16",
        shape=f"{batch} x {heads}/{kv_heads} x {q_len} x {kv_len} x {size}",
        inputs=inputs,
        run=functools.partial(scaled_dot_product_attention, enable_gqa=heads != kv_heads),
        check=lambda result, q, k, v, mask: is_accurate(result, q, k, v, mask, most_heads=2),
        bytes=lambda: 4 * size * (batch * heads * q_len + kv_heads * int(shown().any(2).sum())),
        flops=lambda: 4 * size * heads * int(shown().sum()),
    )


def operands(sizes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    batch, heads, kv_heads, q_len, kv_len, size = sizes
    shapes = [(batch, heads, q_len, size), *[(batch, kv_heads, kv_len, size)] * 2]
    return [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]


def mask_of(visible: Visible, batch: int, q_len: int, kv_len: int) -> Tensor:
    b, q, kv = (torch.arange(count, device="cuda") for count in (batch, q_len, kv_len))
    return visible(b.view(-1, 1, 1, 1), q.view(1, 1, -1, 1), kv.view(1, 1, 1, -1))
