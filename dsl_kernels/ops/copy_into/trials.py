"""The copies that `dsl-kernels tune` measures."""

from __future__ import annotations

import math
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.ops.copy_into.function import copy_into
from dsl_kernels.policy.copy_into import CopyCall, item_size_of
from dsl_kernels.policy.strided import Strides, dense_strides, span

_DTYPES = ("uint8", "bfloat16", "bfloat16", "float32", "float32", "float64")


def draw(rng: Random) -> CopyCall:
    dtype = rng.choice(_DTYPES)
    elements = log_uniform(rng, rng.choice([1 << 12, 1 << 22]), 1 << 27) // item_size_of(dtype)
    shares = [rng.random() + 0.1 for _ in range(rng.randint(2, 4))]
    sizes = (max(round(elements ** (share / sum(shares))), 2) for share in shares)
    rounds = rng.random() < 0.6
    shape = tuple(size // 16 * 16 if rounds and size > 16 else size for size in sizes)
    alignment = 16 if rng.random() < 0.85 else item_size_of(dtype)
    return CopyCall(shape, dtype, _strides(rng, shape), _strides(rng, shape), alignment)


def _strides(rng: Random, shape: tuple[int, ...]) -> Strides:
    """Draws the strides of a permuted tensor, which is sometimes a slice of a larger one."""
    order = rng.sample(range(len(shape)), len(shape))
    step, spare = rng.choice([(1, 0), (1, 0), (1, 0), (1, 3), (1, 16), (2, 0), (3, 0)])
    whole = [size + spare * (dim == order[0]) for dim, size in enumerate(shape)]
    return tuple(step * stride for stride in dense_strides(whole, order))


def case(call: CopyCall, rng: Random) -> Case:
    """With routing off, `copy_into` acts as on a declined call, so it is its own baseline."""
    dtype = getattr(torch, call.dtype)
    offset = call.alignment % 16 // dtype.itemsize

    def tensor(strides: Strides | None) -> Tensor:
        strides = strides or dense_strides(call.shape)
        elements = span(call.shape, strides)
        words = torch.empty(
            (offset + elements) * dtype.itemsize // 16 + 1, 2, dtype=torch.int64, device="cuda"
        )
        # Keep only the lowest bit of each byte. The values are then valid, and not NaN, in any
        # dtype.
        memory = words.random_().bitwise_and_(0x0101010101010101).view(dtype)
        return memory.as_strided(call.shape, strides, offset)

    return Case(
        name="copy",
        dtype=call.dtype,
        shape=str(call.shape),
        inputs=lambda: (tensor(call.dst_strides), tensor(call.src_strides)),
        run=copy_into,
        check=lambda result, dst, src: torch.equal(result, src),
        bytes=2 * math.prod(call.shape) * dtype.itemsize,
    )


TRIALS = Trials(draw=draw, case=case, calls=500)
