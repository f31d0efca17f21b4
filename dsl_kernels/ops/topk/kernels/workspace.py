"""The shared memory of top-k's block kernel."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.device.histogram import Histogram
from dsl_kernels.policy.histogram import BINS_PER_THREAD


@dataclass(frozen=True)
class Workspace(Histogram):
    """After the histogram come the chosen groups, and then two lists of survivors.

    Arrays that are live at different times share memory: `survivors` reuses `group_bests`, and
    `sample` reuses `chosen_groups`.
    """

    group_room: Int32
    room: Int32

    @property
    def group_count(self) -> cute.Pointer:
        return self.counter(0)

    @property
    def survivor_count(self) -> cute.Pointer:
        return self.counter(1)

    @property
    def crowded(self) -> cute.Pointer:
        return self.counter(2)

    @property
    def chosen_groups(self) -> cute.Pointer:
        return self.bins + self.threads * BINS_PER_THREAD

    @property
    def sample(self) -> cute.Pointer:
        return _recast(self.chosen_groups, Uint64)

    @property
    def group_bests(self) -> cute.Pointer:
        return _recast(self.chosen_groups + self.group_room, Uint32)

    @property
    def survivors(self) -> cute.Pointer:
        return _recast(self.group_bests, Uint64)

    @property
    def binned(self) -> cute.Pointer:
        return self.survivors + self.room


def _recast(pointer: cute.Pointer, dtype: type[cutlass.Numeric]) -> cute.Pointer:
    return cute.make_ptr(dtype, pointer.toint(), cute.AddressSpace.smem, assumed_align=8)
