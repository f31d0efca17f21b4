"""The backward kernels compile for every arch, which needs no GPU."""

import pytest

import dsl_kernels
from dsl_kernels.runtime.resolving.prewarm import prewarm

ARCHS = ("sm_80", "sm_90a", "sm_100f", "sm_120a")


@pytest.mark.parametrize("arch", ARCHS)
def test_kernels_compile(arch):
    ops, turn = dsl_kernels.registered_ops(), ARCHS.index(arch)
    specs = [
        ops["minimum_backward"].specs(arch)[turn],
        ops["maximum_backward"].specs(arch)[turn - 1],
    ]
    outcomes = list(prewarm(specs))
    assert [outcome.error for outcome in outcomes] == [None, None]
    for outcome in outcomes:
        extremum = outcome.spec.op.partition("_")[0].title()
        name = f"dsl_kernels_{extremum}Backward_{outcome.spec.dtype}"
        assert f"{name}_vectors".encode() in outcome.entry.payload
        assert f"{name}_elements".encode() in outcome.entry.payload
