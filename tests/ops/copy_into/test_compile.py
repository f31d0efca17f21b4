"""Both copy families compile for every arch, which needs no GPU."""

import pytest

import dsl_kernels
from dsl_kernels.runtime.resolving.prewarm import prewarm

ARCHS = ("sm_80", "sm_90a", "sm_100f", "sm_120a")


@pytest.mark.parametrize("arch", ARCHS)
def test_each_family_compiles(arch):
    """The archs share out the grid, so that each kernel is compiled once."""
    grid = dsl_kernels.registered_ops()["copy_into"].specs(arch)
    for family in ("rows", "tiles"):
        specs = [spec for spec in grid if dict(spec.rung)["family"] == family]
        outcomes = list(prewarm(specs[ARCHS.index(arch) :: len(ARCHS)]))
        assert {outcome.error for outcome in outcomes} == {None}
        for outcome in outcomes:
            assert f"dsl_kernels_Copy_{family}".encode() in outcome.entry.payload
