"""Every top-k family compiles for every arch, which needs no GPU."""

import pytest

import dsl_kernels
from dsl_kernels.policy import topk
from dsl_kernels.policy.arch import TARGETS
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.parametrize("arch", TARGETS)
def test_each_family_compiles(arch):
    dsl_kernels.registered_ops()
    dtypes = list(topk.ITEM_SIZES)
    turn = TARGETS.index(arch)
    calls = [
        topk.TopKCall(shape, k, dtypes[(turn + i) % 3], dim, largest=(turn + i) % 2 == 0)
        for i, (shape, k, dim) in enumerate(
            [((4, 8), 2, 1), ((4, 256), 8, 1), ((4096, 999), 64, turn % 2)]
        )
    ]
    outcomes = list(prewarm(topk.decide(call, arch) for call in calls))
    assert [outcome.error for outcome in outcomes] == [None] * 3
    assert all(b"dsl_kernels_TopK" in outcome.entry.payload for outcome in outcomes)
