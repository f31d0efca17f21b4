"""What top-k's kernels for a large k take."""

from typing import NamedTuple

from dsl_kernels.policy.selection.arguments import Plan as SelectionPlan
from dsl_kernels.policy.sizes import Wide
from dsl_kernels.policy.sort.arguments import Chunks, PassesPlan
from dsl_kernels.policy.strided_rows import Layout


class LargePlan(NamedTuple):
    selection: SelectionPlan
    partition: Chunks
    chosen: Layout
    """That of the k chosen elements of each row, as the input of their sort."""
    sort: PassesPlan
    indices_offset: Wide
    windows_offset: Wide
    counts_offset: Wide
    shared_offset: Wide
    """In bytes. The chosen values come first, and the selection and the sort share the end."""
