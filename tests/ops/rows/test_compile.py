"""Every row-wise kernel compiles with clusters and without, which needs no GPU."""

import pytest

import dsl_kernels
from dsl_kernels.policy.arch import TARGETS
from dsl_kernels.runtime.resolving.prewarm import prewarm

KERNELS = [
    *("softmax", "log_softmax_backward", "logsumexp", "logsumexp_backward"),
    *("cross_entropy", "cross_entropy_backward", "layer_norm", "general_rms_norm_backward"),
    *("group_norm", "group_norm_backward", "group_norm_channels_last"),
]


@pytest.mark.parametrize("family", ["sm_8", ("sm_9", "sm_1")], ids=["alone", "clusters"])
def test_each_kernel_compiles(family):
    ops, archs = dsl_kernels.registered_ops(), [a for a in TARGETS if a.startswith(family)]
    grids = [ops[name].specs(archs[i % len(archs)]) for i, name in enumerate(KERNELS)]
    outcomes = list(prewarm(grid[(i + len(archs)) % len(grid)] for i, grid in enumerate(grids)))
    assert [outcome.error for outcome in outcomes] == [None] * len(KERNELS)
    assert all(f"dsl_kernels_{each.spec.op}".encode() in each.entry.payload for each in outcomes)
