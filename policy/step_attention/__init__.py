"""Which kernel serves a decoding step's attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import wording
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.rows.arguments import has_clusters
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.step_attention.arguments import KEYS, ROWS
from dsl_kernels.policy.wording import Meaning, described

OP = "step_attention"
DTYPES = ("bfloat16", "float16")
SIZES = (32, 64, 80, 96, 128, 256)
_COMMON_SIZES = (64, 128, 256)
_MOST_IN_GRID = 65_535
"""The limit of a grid's second and third dimensions."""
_MOST_CAPACITY = 1 << 30


@dataclass(frozen=True)
class StepCall:
    batch: int
    heads: int
    key_heads: int
    size: int
    capacity: int
    dtype: str = "bfloat16"
    weight_dtype: str | None = None
    """None if the norm has no weights, or there is no norm."""
    table_dtype: str | None = None
    """None if nothing is rotated."""

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def passes(self) -> int:
        """How many times a sequence's work reads a key head."""
        return self.key_heads * ceil_div(self.group, ROWS)


def decide(call: StepCall, arch: str) -> Spec | Decline:
    if not has_clusters(arch):
        return Decline(f"{OP} needs thread block clusters, which {arch} does not have")
    if call.dtype not in DTYPES:
        return Decline(f"{OP} serves {' and '.join(DTYPES)}, not {call.dtype}")
    if call.size not in SIZES:
        return Decline(f"the head size must be one of {', '.join(map(str, SIZES))}")
    if call.weight_dtype not in (None, call.dtype):
        return Decline("the norm's weights must have q's dtype")
    if call.table_dtype not in (None, call.dtype, "float32"):
        return Decline("cos and sin must have q's dtype, or be float32")
    if min(call.batch, call.heads, call.key_heads, call.capacity) < 1:
        return Decline("the tensors are empty")
    if call.heads % call.key_heads:
        return Decline("the query heads must be a multiple of the key heads")
    if call.capacity % KEYS or call.capacity > _MOST_CAPACITY:
        return Decline(f"the cache's capacity must be a multiple of {KEYS}, and at most 2^30")
    if max(call.batch, call.heads) > _MOST_IN_GRID:
        return Decline(f"there are over {_MOST_IN_GRID:,} sequences or heads")
    return Spec.of(OP, call.dtype, arch, size=call.size, table=call.table_dtype or call.dtype)


@described(
    slots=Meaning("the cache, over all heads,", "slot"),
    size=wording.HEAD_SIZE,
    group=wording.GROUP,
)
def features(call: StepCall) -> Features:
    slots = call.batch * call.key_heads * call.capacity
    return {"slots": slots, "size": call.size, "group": call.group}


def grid(arch: str) -> Iterator[Spec]:
    for dtype in DTYPES if has_clusters(arch) else ():
        for table in dtype, "float32":
            yield from (Spec.of(OP, dtype, arch, size=size, table=table) for size in SIZES)


def is_common(spec: Spec) -> bool:
    return dict(spec.rung)["size"] in _COMMON_SIZES
