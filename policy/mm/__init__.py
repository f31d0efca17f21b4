"""Which matrix products are padded before cuBLAS runs them, and how.

cuBLAS's Hopper kernels need every matrix's rows to lie a multiple of 16 bytes apart. Any other
product, such as that with a vocabulary of 50,257 words, gets an older and much slower kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dsl_kernels.policy.dtypes import ANY
from dsl_kernels.policy.mm.arguments import VECTOR
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.spec import Decline, Moot, Spec
from dsl_kernels.policy.wording import Meaning, described

NAME = "mm"
DTYPES = "bfloat16", "float16"

BAND_ELEMENTS = 1 << 28
"""The most that the copies of one band of `a` and of the result hold together."""
MOST_PADDED_B = 1 << 29
_BAND_STEP = 256
"""A band's rows are a multiple of this, so that cuBLAS's tiles are full."""
_MOST_WIDTH = BAND_ELEMENTS // (2 * _BAND_STEP)


@dataclass(frozen=True, kw_only=True)
class ProductCall:
    """`a @ b + bias`, where `a` is m x k and `b` is k x n. The defaults are a linear layer's."""

    m: int
    k: int
    n: int
    dtype: str = "bfloat16"
    a_transposed: bool = False
    """Whether the columns of `a` are contiguous, and not its rows."""
    b_transposed: bool = True
    bias: bool = False


class Padding(NamedTuple):
    """The sizes that cuBLAS is given. A size is rounded up if a matrix is contiguous along it."""

    m: int
    k: int
    n: int
    copies_a: bool
    copies_b: bool
    copies_result: bool


def padding(call: ProductCall) -> Padding:
    m = round_up(call.m, VECTOR) if call.a_transposed else call.m
    k = call.k if call.a_transposed and not call.b_transposed else round_up(call.k, VECTOR)
    n = round_up(call.n, VECTOR)
    pads_m, pads_k, pads_n = m != call.m, k != call.k, n != call.n
    return Padding(m, k, n, pads_m or pads_k, pads_k or pads_n, pads_n)


def band_rows(call: ProductCall) -> int:
    """The result is computed in equal bands of this many rows, which bounds the copies' memory."""
    padded = padding(call)
    most = BAND_ELEMENTS // (padded.k * padded.copies_a + padded.n) // _BAND_STEP * _BAND_STEP
    return round_up(ceil_div(call.m, ceil_div(call.m, most)), _BAND_STEP)


def needs_no_padding(call: ProductCall) -> Decline | None:
    """Why the call is no concern of this op's. That holds for nearly all of a job's products."""
    if call.dtype not in DTYPES:
        return Decline(Moot(f"mm pads only products in {' and '.join(DTYPES)}"))
    padded = padding(call)
    if not (padded.copies_a or padded.copies_b):
        why = Moot("the rows are aligned to 16 bytes, so cuBLAS already uses its best kernels")
        return Decline(why)
    return None


def decide(call: ProductCall, arch: str) -> Spec | Decline:
    if reason := needs_no_padding(call):
        return reason
    if call.m < VECTOR or call.k < VECTOR or call.n < VECTOR:
        return Decline(f"a size is under {VECTOR}")
    padded = padding(call)
    if padded.k + padded.n > _MOST_WIDTH:
        return Decline(f"k and n add up to over {_MOST_WIDTH:,}")
    if padded.copies_b and padded.k * padded.n > MOST_PADDED_B:
        return Decline("a padded copy of the second matrix would take over 1 GiB")
    return Spec.of(NAME, ANY, arch)


def grid(arch: str) -> Iterator[Spec]:
    yield Spec.of(NAME, ANY, arch)


@described(
    multiplies=Meaning("the product", "multiply-add"),
    multiplies_per_copied="the number of multiply-adds per element that padding copies",
    odd=Meaning("an unaligned size", true="odd", false="even"),
    pads_inputs=Meaning("the first matrix", true="in need of padding"),
    pads_result=Meaning("the result", true="in need of padding"),
)
def features(call: ProductCall) -> Features:
    m, k, n, copies_a, copies_b, copies_result = padding(call)
    copied = m * k * copies_a + k * n * copies_b + m * n * copies_result
    return {
        "multiplies": m * k * n,
        "multiplies_per_copied": m * k * n // copied,
        "odd": (call.m * (m != call.m) | call.k * (k != call.k) | call.n) % 2 == 1,
        "pads_inputs": copies_a,
        "pads_result": copies_result,
    }
