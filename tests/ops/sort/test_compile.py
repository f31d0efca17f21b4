"""The kernels of sort, and of the ops that share them, compile. That needs no GPU."""

import pytest

import dsl_kernels
from dsl_kernels.policy.arch import TARGETS
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.parametrize("name", ["sort", "median", "cumsum", "index_add", "topk"])
def test_a_different_kernel_compiles_for_each_arch(name):
    op, chosen = dsl_kernels.registered_ops()[name], []
    for turn, arch in enumerate(TARGETS):
        specs = [each for each in op.specs(arch) if name != "topk" or "large" in str(each)]
        chosen.append(specs[7 * turn % len(specs)])
    outcomes = list(prewarm(chosen))
    assert [outcome.error for outcome in outcomes] == [None] * len(TARGETS)
    assert all(b"dsl_kernels_" in outcome.entry.payload for outcome in outcomes)
