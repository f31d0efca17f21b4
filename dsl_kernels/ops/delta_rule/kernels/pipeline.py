"""A scan's shared memory: the stages that its chunks arrive in, and those that results leave by."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32, Int32, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.delta_rule.kernels.tiles import SHARED_BYTES, Variant, part_of
from dsl_kernels.ops.device.tensor_cores.ring import Ring, barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import array_field, shared_struct
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.delta_rule.arguments import FACTORS, MOST_STRIPS

_MOST_STAGES = 4


@dataclass(frozen=True)
class Layout:
    variant: Variant
    has_queries: bool
    """Whether the scan reads Q and P."""
    has_snapshots: bool
    """Whether it writes the state that each chunk is given."""

    def _tiles(self, stages: int) -> dict[str, Tiles]:
        keys, strips = self.variant.keys, self.variant.strips
        tiles = {"keys": keys(stages), "t": strips(stages), "values": strips(MOST_STRIPS * stages)}
        tiles |= {"queries": keys(stages), "p": strips(stages)} if self.has_queries else {}
        tiles |= {"snapshots": keys(MOST_STRIPS)} if self.has_snapshots else {}
        return tiles | {"results": strips(MOST_STRIPS)}

    def _storage(self, stages: int) -> Any:
        return shared_struct(
            **{name: each.field for name, each in self._tiles(stages).items()},
            factors=array_field(Float32, FACTORS * stages),
            barriers=barrier_field(stages),
            results_barriers=barrier_field(MOST_STRIPS),
            snapshots_barriers=barrier_field(MOST_STRIPS),
        )

    @property
    def stages(self) -> int:
        counts = range(1, _MOST_STAGES + 1)
        return max(n for n in counts if self._storage(n).size_in_bytes() <= SHARED_BYTES)

    @property
    def size(self) -> int:
        return self._storage(self.stages).size_in_bytes()

    def allocate(self) -> "Pipeline":
        stages = self.stages
        shared, rings = SmemAllocator().allocate(self._storage(stages)), {}
        for name, each in self._tiles(stages).items():
            view = each.view(getattr(shared, name))
            if name in ("results", "snapshots"):
                rings[name] = Ring(view, getattr(shared, f"{name}_barriers").data_ptr(), 1)
            else:
                rings[name] = Ring(view, shared.barriers.data_ptr(), stages, read_by_lanes=True)
        return Pipeline(shared.factors.data_ptr(), **rings)


@dataclass(frozen=True)
class Pipeline:
    """The rings of inputs share their barriers. Each strip has its own values and outputs."""

    factors: cute.Pointer
    keys: Ring
    t: Ring
    values: Ring
    results: Ring
    queries: Any = None
    p: Any = None
    snapshots: Any = None

    def initialise(self, strips: Int32, other_readers: Int32) -> None:
        loads = strips + (4 if self.queries else 2)
        self.keys.initialise(strips * (WARPGROUP // WARP) + other_readers, writers=loads)
        for own in map(self.of_strip, range(MOST_STRIPS)):
            for ring in filter(None, (own.results, own.snapshots)):
                ring.initialise(1, writers=WARPGROUP)
        cute.arch.mbarrier_init_fence()

    def of_strip(self, strip: Int32 | int) -> "Pipeline":
        def output(ring: Ring) -> Ring:
            return replace(part_of(ring, strip), barriers=ring.barriers + 2 * strip)

        values, snapshots = part_of(self.values, strip), self.snapshots and output(self.snapshots)
        return replace(self, values=values, results=output(self.results), snapshots=snapshots)

    def factors_at(self, count: Uint32) -> cute.Pointer:
        return self.factors + self.keys.stage(count) * FACTORS
