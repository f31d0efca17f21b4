"""Which kernel serves the products of a few rows with linear layers' weights, and on what grid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import wording
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.rows.arguments import has_clusters
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.thin_linear.arguments import (
    ACTIVATIONS,
    VECTOR,
    Activation,
    Norm,
    Tiling,
)
from dsl_kernels.policy.wording import Meaning, described

NAME = "thin_linear"
DTYPES = ("bfloat16", "float16")
MOST_ROWS = 64
MOST_SIZE = 2**28
"""Up to this n and k, a kernel's 32-bit counts and offsets within a row cannot overflow."""

# Each has the most splits that it may use. They were chosen by timing chains of layers on an H100.
TILINGS = (
    Tiling(8, 16, 512, stages=3, column_warps=1, depth_warps=4, residents=4, splits=2),
    Tiling(16, 32, 256, stages=3, column_warps=1, depth_warps=4, residents=3, splits=4),
    Tiling(32, 64, 128, stages=3, column_warps=2, depth_warps=2, residents=3, splits=8),
    Tiling(64, 64, 128, stages=3, column_warps=2, depth_warps=2, residents=2, splits=8),
)
_MOST_ROWS_WITH_NORM_INSIDE = 32
_MOST_ROWS_OF_A_BARE_PRODUCT = 32
_LONG_K = 4096


@dataclass(frozen=True)
class ThinCall:
    rows: int
    k: int
    widths: tuple[int, ...]
    """The n of each weight."""
    dtype: str = "bfloat16"
    activation: Activation = "none"
    norm: bool = False
    bias: bool = False
    residual: bool = False

    @property
    def is_gated(self) -> bool:
        return len(self.widths) == 2 and self.activation != "none"

    @property
    def result_widths(self) -> tuple[int, ...]:
        return self.widths[:1] if self.is_gated else self.widths

    @property
    def is_bare(self) -> bool:
        """Whether stock needs only one product, of a shape that cuBLAS's fast kernels take."""
        takes_in_more = self.norm or self.residual or self.activation != "none"
        return not takes_in_more and len(self.widths) == 1 and self.widths[0] % VECTOR == 0

    def tiles(self, tiling: Tiling) -> int:
        """A gated tile has half of its columns from each weight. Any other has one weight's."""
        width = tiling.columns // 2 if self.is_gated else tiling.columns
        return sum(ceil_div(n, width) for n in self.result_widths)


def decide(call: ThinCall, card: Card) -> Spec | Decline:
    if problem := malformed(call):
        return Decline(problem)
    if call.dtype not in DTYPES:
        return Decline(f"{NAME} serves {' and '.join(DTYPES)}, not {call.dtype}")
    if min(call.rows, call.k, *call.widths) < 1:
        return Decline("the tensors are empty")
    if call.rows > MOST_ROWS:
        return Decline(f"x must have at most {MOST_ROWS} rows")
    if call.k % VECTOR:
        return Decline(f"the last dimension of x must be a multiple of {VECTOR}")
    if max(call.k, *call.widths) > MOST_SIZE:
        return Decline(f"no dimension of a weight may exceed {MOST_SIZE}")
    if call.is_bare and call.rows > _MOST_ROWS_OF_A_BARE_PRODUCT:
        most = _MOST_ROWS_OF_A_BARE_PRODUCT
        return Decline(f"cuBLAS is faster for over {most} rows, where there is nothing to fuse")
    tiling = _fitted(next(each for each in TILINGS if call.rows <= each.rows), card)
    tiling = tiling._replace(splits=_splits(call, tiling, card))
    return spec_of(call.dtype, card, tiling, _norm(call.dtype, tiling) if call.norm else "none")


def malformed(call: ThinCall) -> str | None:
    """What is wrong with a call that has no meaning."""
    if call.activation not in ACTIVATIONS:
        return f"the activation must be one of {', '.join(ACTIVATIONS)}, not {call.activation!r}"
    if not 1 <= len(call.widths) <= (3 if call.activation == "none" else 2):
        return "a call takes one to three weights, and at most two with an activation"
    if call.is_gated and call.widths[0] != call.widths[1]:
        return "with an activation, the two weights must have one shape"
    if call.residual and len(call.result_widths) > 1:
        return "a residual needs a call with a single result"
    return None


@described(
    rows=wording.ROWS,
    weights="the number of elements in the weights",
    bare=Meaning("the call", true="one plain product"),
)
def features(call: ThinCall) -> Features:
    return {"rows": call.rows, "weights": sum(call.widths) * call.k, "bare": call.is_bare}


def grid(card: Card) -> Iterator[Spec]:
    for dtype, tiling in itertools.product(DTYPES, (_fitted(each, card) for each in TILINGS)):
        for splits in _possible_splits(tiling):
            yield spec_of(dtype, card, tiling._replace(splits=splits), "none")
            yield spec_of(dtype, card, tiling._replace(splits=splits), _norm(dtype, tiling))


def spec_of(dtype: str, arch: str, tiling: Tiling, norm: Norm) -> Spec:
    return Spec.of(NAME, dtype, arch, norm=norm, **tiling._asdict())


def shared_bytes(call: ThinCall, tiling: Tiling, norm: Norm) -> int:
    """The sums take the stages' place after the last step."""
    stages = min(tiling.stages, ceil_div(call.k, tiling.depth * tiling.splits))
    return max(stages * tiling.stage_bytes(call.rows, norm), tiling.sums_bytes)


def _fitted(tiling: Tiling, card: Card) -> Tiling:
    room = card.gpu.shared_bytes // tiling.stage_bytes(tiling.rows, "inside")
    splits = tiling.splits if has_clusters(card) else 1
    return tiling._replace(stages=min(tiling.stages, room), splits=splits)


def _norm(dtype: str, tiling: Tiling) -> Norm:
    """Inside, x is weighted before it is normalised, and float16 lacks the range for that.

    Every tile also repeats the work, which for many rows costs more than another kernel does.
    """
    is_inside = dtype == "bfloat16" and tiling.rows <= _MOST_ROWS_WITH_NORM_INSIDE
    return "inside" if is_inside else "before"


def _splits(call: ThinCall, tiling: Tiling, card: Card) -> int:
    """The most for which every block can fill its stages, and all can run at once.

    Where the tiles alone take several waves, two splits shorten the last one. That pays if it is
    the second and is under half full, or if the waves are few and their blocks long.
    """
    tiles, room = call.tiles(tiling), card.gpu.multiprocessors * tiling.residents
    has_long_tail = room < tiles < (8 * room if call.k > _LONG_K else room * 3 // 2)
    for splits in reversed(_possible_splits(tiling)[1:]):
        if call.k < splits * tiling.stages * tiling.depth:
            continue
        # A cluster lies within one group of multiprocessors, so large ones waste a tenth of them.
        fits = tiles * splits <= (room if splits == 2 else room * 9 // 10)
        if fits or (splits == 2 and has_long_tail):
            return splits
    return 1


def _possible_splits(tiling: Tiling) -> list[int]:
    return [1 << bits for bits in range(tiling.splits.bit_length())]
