"""What the experts' kernels take. Every tensor is contiguous, and an absent one's address is 0.

An *entry* is one token's choice of one expert. Sorted by expert, each entry has a *slot*. An
expert's slots are padded to whole tiles, so no tile has two experts.
"""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

MOST_EXPERTS = 1024
MOST_CHUNKS = 128
"""The entries are counted in at most this many chunks, each by one warp."""


class Problem(NamedTuple):
    tokens: int
    chosen: int
    experts: int
    width: int
    inner: int
    slots: int
    """How many the buffers have room for."""
    blocks: int
    alpha: float
    limit: float


class Tables(NamedTuple):
    """Where the entries are. The forward makes these, and the backward reads them."""

    slot_of: Wide
    """For each entry, or -1 if its id is out of range."""
    token_of: Wide
    """For each slot, or -1 if it is padding."""
    weight_of: Wide
    """For each slot: the router's weight in float32, or 0."""
    tiles: Wide
    """For each tile of slots: its expert, and that expert's entries from the tile's start on."""
    spans: Wide
    """Each expert's first slot and its count of entries. One more pair gives the slots in use."""


class Parameters(NamedTuple):
    up: Wide
    down: Wide
    up_bias: Wide
    down_bias: Wide


class Call(NamedTuple):
    problem: Problem
    tables: Tables
    parameters: Parameters
    x: Wide
    before: Wide
    """For each slot, what the activation is given. Only a backward needs it."""
    hidden: Wide
    """For each slot, the activation's result. The backward's is times the router's weight."""
    rows: Wide
    """For each slot, its expert's result. The backward's is its share of x's gradient."""
    out: Wide
    """For each token, the sum of its rows."""


class Choices(NamedTuple):
    ids: Wide
    weights: Wide
    counts: Wide
    """Scratch memory, for each chunk and expert."""
    chunk: int
    """The entries in a chunk."""


class Gradients(NamedTuple):
    of_out: Wide
    of_before: Wide
    of_parameters: Parameters
    of_weights: Wide
    parts: Wide
    """For each slot and tile of `hidden`, a part of the gradient of the router's weight."""
