"""What the kernel that pads and crops matrices takes."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

VECTOR = 8
"""The 16-bit elements in 16 bytes."""


class Resizing(NamedTuple):
    """A source with contiguous rows, and a dense target whose rows have at least one vector."""

    source_rows: int
    source_columns: int
    source_pitch: Wide
    target_rows: int
    target_columns: int
