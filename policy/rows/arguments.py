"""The arguments that row-wise kernels take. Kernels import this, so it holds no tuning."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

from dsl_kernels.policy.sizes import Wide
from dsl_kernels.policy.strided import Divisor

MOST_THREADS = 1024
MOST_CLUSTER_BLOCKS = 16
LINE_BYTES = 128
"""The size of a cache line, and also the width of shared memory's 32 banks."""

PERSISTENT_THREADS = 512
"""The most threads per block in a norm's backward, where each thread needs 128 registers."""
PERSISTENT_DEPTH = 4
"""How many vectors of the parameters' gradients such a thread can accumulate in registers."""

SCALED_VECTORS = 4
"""The vectors that a thread loads at once, to scale a kept gradient."""

IN_FLIGHT = 8
"""The pixels that a thread loads at once, to find the moments of channels-last images."""

Reduction = Literal["none", "mean", "sum"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
"""The reductions, each at the index that is PyTorch's enum value for it."""


class Rows(NamedTuple):
    """Where a tensor's rows start. Strides count elements, and dimension 0 varies fastest."""

    size0: int
    size1: int
    stride0: Wide
    stride1: Wide
    stride2: Wide


class RowPlan(NamedTuple):
    """How a launch divides `rows` rows of `n` elements among teams of threads, one team per row."""

    rows: int
    n: int
    lane_bits: int
    """A team has `1 << lane_bits` threads in each of its blocks."""
    block_bits: int
    """A team spans `1 << block_bits` blocks. A team of several blocks has all of their threads."""
    depth: int
    """Vectors that a thread stages at once. A power of two, unless that is its whole share."""
    alignment: int
    """In elements. `Row.aligned` starts a row's vectors at a multiple of this in memory."""
    threads: int
    grid: int
    shared_bytes: int


class Loss(NamedTuple):
    """The options of cross-entropy."""

    ignore_index: Wide
    smoothing: float
    reduction: int
    """An index into `REDUCTIONS`."""
    is_float32: int
    """Whether the loss and its gradient are float32, whatever the logits' dtype."""


def keeps_gradient(is_mean: Any, dtype: str) -> Any:
    """Whether cross-entropy's forward keeps the logits' gradient, and not a copy of the logits.

    A mean is most often the loss itself, whose gradient of 1 leaves its backward nothing to do. A
    sum is scaled first. So is any float16 loss, whose gradient would underflow before that.
    """
    return False if dtype == "float16" else is_mean


class Affine(NamedTuple):
    """How a norm's weight applies."""

    offset: float
    """Added to the weight."""
    rounds_first: int
    """Whether the normalised value is rounded to the input's dtype before the weight applies."""


class Channels(NamedTuple):
    """How a row of group norm, which is one group of one image, divides into channels."""

    groups: int
    per_group: int
    pixels: Divisor


class Images(NamedTuple):
    """A channels-last batch, and how blocks divide it to find the moments of its groups."""

    size: int
    channels: int
    pixels: int
    groups: int
    chunks: int
    """How many blocks each image is split among."""
    threads: int


def has_clusters(arch: str) -> bool:
    return not arch.startswith("sm_8")
