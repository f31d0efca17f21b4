"""Which kernel serves a call to `torch.topk`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import wording
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.sizes import ceil_div, next_power_of_two
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import dense_strides, malformed
from dsl_kernels.policy.strided_rows import MOST_ROWS, MOST_STEP, Layout, layout_of
from dsl_kernels.policy.wording import Meaning, described

ITEM_SIZES = FLOAT_SIZES
MOST_K = 4096
"""The most results that a block can rank in shared memory. A larger k uses the "large" family."""
MOST_N = 1 << 27

# For each number of lanes in a team, the longest row that the team serves.
_TEAM_REACH = {8: 128, 16: 256, 32: 2048}


@dataclass(frozen=True)
class TopKCall:
    shape: tuple[int, ...]
    k: int
    dtype: str = "float32"
    dim: int = -1
    largest: bool = True
    sorted: bool = True
    strides: tuple[int, ...] | None = None
    """None for a contiguous tensor."""
    deterministic: bool = False

    def layout(self) -> Layout | None:
        strides = self.strides or dense_strides(self.shape)
        return layout_of(self.shape, strides, self.dim % len(self.shape), self.k)


def decide(call: TopKCall, arch: str) -> Spec | Decline:
    if problem := _outside_contract(call):
        return Decline(problem)
    layout = call.layout()
    if layout is None:
        return Decline("the input's other dimensions do not merge into four; make it contiguous")
    if layout.n > MOST_N or layout.rows > MOST_ROWS:
        return Decline(f"top-k serves up to {MOST_ROWS:,} rows of up to {MOST_N:,} elements")
    if layout.k > MOST_K:
        if layout.step > MOST_STEP or layout.inner > MOST_STEP:
            return Decline(f"for this k, a row's elements may be up to {MOST_STEP:,} apart")
        return _large(call.dtype, arch, call.largest)
    # A team filters a row by the k-th best of its lanes' best elements. As k nears the number of
    # lanes, more elements pass that filter, and a long row then needs many merges.
    if layout.k <= 32 and layout.n <= (_TEAM_REACH[32] if layout.k <= 24 else 512):
        return _team(call.dtype, arch, call.largest, layout.n, layout.k)
    return _block(call.dtype, arch, call.largest, strided=layout.step != 1)


@described(
    k="k",
    n=wording.ROW_LENGTH,
    rows=wording.ROWS,
    elements=wording.ELEMENTS,
    n_over_k="a row's length divided by k",
    item_size=wording.ITEM_SIZE,
    sorted=Meaning("the result", true="sorted", false="unsorted"),
    strided=wording.STRIDED,
)
def features(call: TopKCall) -> dict[str, int | bool]:
    """Our time grows with k. Stock's grows with the row, and includes a sort only if `sorted`."""
    layout = call.layout()
    assert layout is not None
    return {
        "k": layout.k,
        "n": layout.n,
        "rows": layout.rows,
        "elements": layout.rows * layout.n,
        "n_over_k": layout.n // layout.k,
        "item_size": ITEM_SIZES[call.dtype],
        "sorted": bool(call.sorted),
        "strided": layout.step != 1,
    }


def grid(arch: str) -> Iterator[Spec]:
    for dtype, largest in itertools.product(ITEM_SIZES, (True, False)):
        yield _block(dtype, arch, largest, strided=False)
        yield _block(dtype, arch, largest, strided=True)
        yield _large(dtype, arch, largest)
        sizes = [1 << bits for bits in range(_TEAM_REACH[32].bit_length())]
        pairs = ((n, k) for n in sizes for k in sizes if k <= min(n, 32))
        yield from dict.fromkeys(_team(dtype, arch, largest, n, k) for n, k in pairs)


def common(spec: Spec) -> bool:
    """Whether `aot build` includes this spec by default.

    Most jobs want the largest elements. Nearest-neighbour searches want the smallest of long rows.
    """
    rung = dict(spec.rung)
    if rung.get("strided") or rung["family"] == "large":
        return False
    return bool(rung["largest"] or rung["family"] == "block")


def _outside_contract(call: TopKCall) -> str | None:
    rank = len(call.shape)
    if call.dtype not in ITEM_SIZES:
        return f"top-k serves float32, bfloat16 and float16, not {call.dtype}"
    if rank == 0 or min(call.shape) <= 0 or call.k == 0:
        return "the input is empty or a scalar, or k is 0"
    if not -rank <= call.dim < rank:
        return "dim is out of range"
    if problem := malformed(call.shape, [call.strides]):
        return problem
    if not 0 < call.k <= call.shape[call.dim]:
        return "k is negative, or larger than the dimension"
    if call.deterministic and call.k > 1 and (call.k <= 32 or not call.sorted):
        return (
            "deterministic mode promises stock's exact order, which for k from 2 to 32 and for "
            "sorted=False only stock gives"
        )
    return None


def _team(dtype: str, arch: str, largest: bool, n: int, k: int) -> Spec:
    """The spec of the narrowest team with one lane per element, or two lanes per result."""
    fits = (lanes for lanes, reach in _TEAM_REACH.items() if min(n, 2 * k) <= lanes and n <= reach)
    lanes = next(fits, 32)
    per_lane = next_power_of_two(ceil_div(n, lanes))
    return Spec.of(
        "topk", dtype, arch, family="team", largest=largest, lanes=lanes, per_lane=per_lane
    )


def _block(dtype: str, arch: str, largest: bool, *, strided: bool) -> Spec:
    return Spec.of("topk", dtype, arch, family="block", largest=largest, strided=strided)


def _large(dtype: str, arch: str, largest: bool) -> Spec:
    return Spec.of("topk", dtype, arch, family="large", largest=largest)
