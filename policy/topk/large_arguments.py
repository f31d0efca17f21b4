"""What top-k's kernels for a large k take."""

from typing import NamedTuple

from dsl_kernels.policy.selection.arguments import SelectionPlan
from dsl_kernels.policy.sizes import Wide
from dsl_kernels.policy.sort.arguments import Chunks, PassesPlan
from dsl_kernels.policy.strided_rows import Layout


class LargePlan(NamedTuple):
    selection: SelectionPlan
    partition: Chunks
    chosen: Layout
    """The layout of each row's k chosen elements, which are the input of the sort."""
    sort: PassesPlan
    indices_offset: Wide
    windows_offset: Wide
    counts_offset: Wide
    shared_offset: Wide
    """The offsets are in bytes into scratch memory, which starts with the chosen values.

    The selection and then the sort use the same region at `shared_offset`.
    """
