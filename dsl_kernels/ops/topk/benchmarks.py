"""The top-k calls that `dsl-kernels bench` times."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dsl_kernels.cases import Case

# Rows, their length, k and dtype: a plain grid, then expert routing, sampling, indexers and search.
SHAPES = {
    "grid-s": (256, 2048, 64, "float32"),
    "grid-m": (256, 4096, 64, "float32"),
    "grid-m-bf16": (256, 4096, 128, "bfloat16"),
    "grid-l": (256, 16384, 256, "float32"),
    "grid-tall": (4096, 8192, 128, "float32"),
    "grid-tall-bf16": (4096, 16384, 64, "bfloat16"),
    "grid-k512": (1024, 6140, 512, "float32"),
    "grid-k1024": (1024, 32772, 1024, "float32"),
    "register": (65536, 256, 16, "float32"),
    "register-wide": (16384, 2048, 16, "float32"),
    "moe-8of256": (16384, 256, 8, "float32"),
    "moe-8of128": (32768, 128, 8, "bfloat16"),
    "moe-decode": (64, 256, 8, "float32"),
    "moe-2of8": (32768, 8, 2, "float32"),
    "points": (32768, 1024, 20, "float32"),
    "imagenet": (256, 1000, 5, "float32"),
    "sample-1": (1, 128256, 50, "float32"),
    "sample-32": (32, 151936, 50, "float32"),
    "sample-256": (256, 128256, 50, "bfloat16"),
    "sample-gpt2": (8, 50257, 40, "float16"),
    "indexer-decode": (64, 131072, 2048, "float32"),
    "indexer-prefill": (2048, 32768, 2048, "float32"),
    "knn": (1024, 1000000, 100, "float32"),
    "knn-1": (1, 10000000, 100, "float32"),
    "sae": (4096, 65536, 32, "bfloat16"),
    "detect": (16, 201600, 1000, "float32"),
}


def cases() -> Iterator[Case]:
    for name, shape in SHAPES.items():
        yield case(name, *shape)


def case(name: str, rows: int, n: int, k: int, dtype_name: str) -> Case:
    dtype = getattr(torch, dtype_name)
    return Case(
        name=name,
        dtype=dtype_name,
        shape=f"{rows} x {n}, k={k}",
        inputs=lambda: (torch.randn(rows, n, dtype=dtype, device="cuda"), k),
        run=torch.topk,
        check=matches_stock,
        bytes=rows * ((n + k) * dtype.itemsize + k * 8),
    )


def matches_stock(result: tuple[Tensor, Tensor], x: Tensor, k: int) -> bool:
    """Whether the values and the set of indices match stock's, which orders ties differently."""
    (values, indices), stock = result, torch.topk(x, k)
    return (
        torch.equal(values, stock.values)
        and torch.equal(values, x.gather(-1, indices))
        and torch.equal(indices.sort().values, stock.indices.sort().values)
    )
