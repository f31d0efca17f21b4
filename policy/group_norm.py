"""Which kernel serves group norm, or its backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import wording
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.rows import layouts
from dsl_kernels.policy.rows.arguments import IN_FLIGHT, MOST_THREADS, Images
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, MOST_N, MOST_ROWS
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import VECTOR_BYTES
from dsl_kernels.policy.wording import Meaning, described

CHANNELS_LAST = "group_norm_channels_last"


@dataclass(frozen=True)
class GroupNormCall:
    shape: tuple[int, ...]
    """(N, C, *spatial dimensions)."""
    groups: int
    dtype: str = "float32"
    affine: bool = True
    eps: float = 1e-5
    gradients: str = ""
    """The gradients that are needed: `x` for the input, `w` for the weight, `b` for the bias."""
    copies_grad: bool = False
    """Whether a backward must make the gradient contiguous first."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="xwb")

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def per_group(self) -> int:
        return self.shape[1] // self.groups

    @property
    def vectors(self) -> int:
        """How many 16-byte vectors one pixel's channels fill."""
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


@described(
    bytes=wording.BYTES,
    rows="the number of groups in the batch",
    n=Meaning("a group", "element"),
    pixels=Meaning("a channel", "pixel"),
    item_size=wording.ITEM_SIZE,
    aligned=Meaning("a channel", true="aligned to 16 bytes"),
)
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
    """Plans the channels-last launch: about one wave of blocks.

    An image is split no further than gives each block one full round of loads.
    """
    threads = max(round_up(call.vectors, 32), 256)
    wave = gpu.multiprocessors * (MOST_THREADS // 2 // threads)
    batches = ceil_div(call.pixels, IN_FLIGHT * (threads // call.vectors))
    chunks = min(max(wave // call.shape[0], 1), batches)
    return Images(call.shape[0], call.shape[1], call.pixels, call.groups, chunks, threads)
