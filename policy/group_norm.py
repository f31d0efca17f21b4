"""Which kernel serves group norm, or its backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows import layouts
from dsl_kernels.policy.rows.arguments import MOST_THREADS, Images
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, MOST_N, MOST_ROWS
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import VECTOR_BYTES

CHANNELS_LAST = "group_norm_channels_last"


@dataclass(frozen=True)
class GroupNormCall:
    shape: tuple[int, ...]
    """Images, channels, and then any dimensions of pixels."""
    groups: int
    dtype: str = "float32"
    affine: bool = True
    eps: float = 1e-5
    gradients: str = ""
    """Which are needed: `x` for the input's, `w` for the weight's, `b` for the bias's."""
    copies_grad: bool = False
    """Whether a backward must make the gradient contiguous first."""

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def per_group(self) -> int:
        return self.shape[1] // self.groups

    @property
    def vectors(self) -> int:
        """In one pixel's channels."""
        return self.shape[1] * ITEM_SIZES[self.dtype] // VECTOR_BYTES


def decide(op: str, call: GroupNormCall, arch: str) -> Spec | Decline:
    if problem := layouts.outside_contract(call.shape, [], call.dtype):
        return Decline(problem)
    if len(call.shape) < 2 or call.groups <= 0 or call.shape[1] % call.groups:
        return Decline("the channels do not divide into that many groups")
    if call.per_group * call.pixels > MOST_N or call.shape[0] * call.shape[1] > MOST_ROWS:
        return Decline(
            f"kernels serve up to {MOST_ROWS:,} channels, and groups of {MOST_N:,} elements"
        )
    is_ragged = call.shape[1] * ITEM_SIZES[call.dtype] % VECTOR_BYTES
    if op == CHANNELS_LAST and (is_ragged or call.vectors > MOST_THREADS // 2):
        return Decline("a pixel's channels must fill a multiple of 16 bytes, and at most 8 KiB")
    return Spec.of(op, call.dtype, arch)


def grid(op: str, arch: str) -> Iterator[Spec]:
    return (Spec.of(op, dtype, arch) for dtype in ITEM_SIZES)


def features(call: GroupNormCall) -> dict[str, int | bool | str]:
    item_size = ITEM_SIZES[call.dtype]
    return {
        "bytes": math.prod(call.shape) * item_size,
        "rows": call.shape[0] * call.groups,
        "n": call.per_group * call.pixels,
        "pixels": call.pixels,
        "item_size": item_size,
        "aligned": call.pixels * item_size % VECTOR_BYTES == 0,
    }


def images(call: GroupNormCall, gpu: Gpu) -> Images:
    """For channels-last: one wave of blocks, each with at least eight pixels for each thread."""
    threads = max(round_up(call.vectors, 32), 256)
    wave = gpu.multiprocessors * (MOST_THREADS // 2 // threads)
    chunks = max(wave // call.shape[0], 1)
    chunk_pixels = round_up(ceil_div(call.pixels, chunks), 8 * (threads // call.vectors))
    chunks = ceil_div(call.pixels, chunk_pixels)
    return Images(*call.shape[:2], call.pixels, call.groups, chunks, chunk_pixels, threads)
