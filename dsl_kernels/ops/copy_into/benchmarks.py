"""The copies that `dsl-kernels bench` times."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.ops.copy_into.function import copy_into

# Each entry has the shape of a contiguous source, the order in which the destination holds the
# source's dimensions, and the dtype.
PERMUTATIONS = {
    "heads-first": ((8, 4096, 32, 128), (0, 2, 1, 3), "bfloat16"),
    "transpose": ((8192, 8192), (1, 0), "float32"),
    "transpose-odd": ((8191, 8193), (1, 0), "bfloat16"),
    "channels-last": ((64, 256, 56, 56), (0, 2, 3, 1), "float16"),
}


def cases() -> Iterator[Case]:
    for name, permutation in PERMUTATIONS.items():
        yield case(name, *permutation)


def case(name: str, shape: tuple[int, ...], order: tuple[int, ...], dtype_name: str) -> Case:
    dtype = getattr(torch, dtype_name)

    def inputs() -> tuple[Tensor, Tensor]:
        src = torch.randn(shape, device="cuda").to(dtype).permute(order)
        return src.new_empty(src.shape), src

    return Case(
        name=name,
        dtype=dtype_name,
        shape=f"{' x '.join(map(str, shape))}, to order {order}",
        inputs=inputs,
        run=copy_into,
        stock=Tensor.copy_,
        check=lambda result, dst, src: torch.equal(result, src),
        bytes=2 * math.prod(shape) * dtype.itemsize,
    )
