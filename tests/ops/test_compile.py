"""Each family of kernels compiles for the cards that we cannot run, and fits them."""

import collections
import re
import subprocess

import pytest
from triton import knobs

import dsl_kernels
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.resolving.prewarm import prewarm

TARGETS = "sm_80", "sm_86", "sm_89", "sm_120a"
MOST_SPILLED_BYTES = 32


def one_of_each_family(target):
    """Each target takes another part of a family's grid, so that more of it is compiled."""
    grids = collections.defaultdict(list)
    for op in dsl_kernels.registered_ops().values():
        if (op.builder or "").startswith("dsl_kernels."):
            grids[op.builder] += op.specs(target)
    share = (2 * TARGETS.index(target) + 1) / (2 * len(TARGETS))
    return [grid[int(share * len(grid))] for grid in grids.values() if grid]


def usage(library, path):
    """The bytes of stack and of static shared memory that each kernel in the library takes."""
    path.write_bytes(library[library.index(b"\x7fELF", 1) :])
    listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return [[*map(int, each)] for each in re.findall(r"STACK:(\d+) SHARED:(\d+)", listing)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_of_each_family_fits_and_hardly_spills(target, tmp_path):
    outcomes = list(prewarm(one_of_each_family(target), jobs=1))
    assert len(outcomes) > 15 and {each.error for each in outcomes} == {None}
    for outcome in outcomes:
        stacks, shared = zip(*usage(outcome.entry.payload, tmp_path / "cubin"), strict=True)
        assert max(stacks) <= MOST_SPILLED_BYTES, outcome.spec
        assert max(shared) <= Card(target).gpu.shared_bytes, outcome.spec
