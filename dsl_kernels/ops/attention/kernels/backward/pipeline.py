"""The shared memory through which the backward kernel's warps hand work to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.attention.kernels.backward.tiling import Tiling
from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.operands import CONSUMER_WARPS, head_tiles
from dsl_kernels.ops.device.tensor_cores.ring import Notes, Ring, barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import array_field, shared_struct
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.policy.attention.backward_arguments import ROW_TERM_FLOATS

# Flags of a step, above the two bits of its tile's state.
FIRST, LAST, CUT = 4, 8, 16
FLAG_BITS = 5

END = -1
"""Stands in for a key tile's index to signal that the block has no more work."""


class Item(NamedTuple):
    """One key tile, and where its dK and dV go."""

    key_tile: Int32
    batch: Int32
    gradient_head: Int32
    has_steps: Int32
    """0 for keys that no query sees."""


class QueryStep(NamedTuple):
    """One query tile of an item.

    A `CUT` step crosses the causal diagonal, or the end of the queries or keys.
    """

    word: Int32
    """The query tile's index, shifted above the flag bits."""
    head: Int32

    @property
    def query_tile(self) -> Int32:
        return self.word >> FLAG_BITS

    def has(self, flags: int) -> Boolean:
        return (self.word & flags) != 0


class QuerySteps(NamedTuple):
    """A step and the item's next step, whose mask the consumers read ahead.

    After an item's last step, the fields of the next step are 0.
    """

    word: Int32
    head: Int32
    next_word: Int32
    next_head: Int32

    @property
    def now(self) -> QueryStep:
        return QueryStep(self.word, self.head)

    @property
    def next(self) -> QueryStep:
        return QueryStep(self.next_word, self.next_head)


class Term(NamedTuple):
    """What one key tile adds to a tile of dQ."""

    key_tile: Int32
    batch: Int32
    head: Int32
    query_tile: Int32


class Counts(NamedTuple):
    """How often the rings have been used. An item with no steps still takes a K and a V stage."""

    items: Uint32
    steps: Uint32


class Stages(NamedTuple):
    keys: int
    values: int
    queries: int
    grad_out: int


# By head size, as many stages as fit in 227 KiB of shared memory.
_STAGES = {
    64: Stages(keys=2, values=2, queries=4, grad_out=4),
    96: Stages(keys=2, values=1, queries=3, grad_out=3),
    128: Stages(keys=2, values=1, queries=2, grad_out=2),
    192: Stages(keys=1, values=1, queries=2, grad_out=2),
    256: Stages(keys=1, values=1, queries=2, grad_out=1),
}


@dataclass(frozen=True)
class Pipeline:
    keys: Ring
    values: Ring
    queries: Ring
    grad_out: Ring
    dq: Ring
    """Each warpgroup owns one of this ring's two stages, so its use count advances by two."""
    items: Notes
    steps: Notes
    terms: Notes
    row_terms: cute.Pointer
    """The per-row terms from `prepare`, for each stage of `queries`."""
    p: cute.Tensor
    ds: cute.Tensor
    """Two stages each of P and dS, with a row per key. Only wide heads use `p`."""

    @classmethod
    def allocate(cls, variant: Variant) -> "Pipeline":
        tiles, shared = _tiles(variant), SmemAllocator().allocate(storage(variant))
        keys = tiles["keys"].ring(shared.keys, shared.keys_barriers, read_by_lanes=True)
        queries = tiles["queries"].ring(shared.queries, shared.queries_barriers, read_by_lanes=True)
        chunks = shared.dq.get_tensor(cute.make_layout((_chunk_floats(variant), 1, 2)))
        dq = Ring(chunks, shared.dq_barriers.data_ptr(), stages=2, read_by_lanes=True)
        ds = tiles["ds"].view(shared.ds)
        return cls(
            keys=keys,
            values=tiles["values"].ring(shared.values, shared.values_barriers),
            queries=queries,
            grad_out=tiles["grad_out"].ring(shared.grad_out, shared.grad_out_barriers),
            dq=dq,
            items=Notes(Item, keys, shared.items.data_ptr()),
            steps=Notes(QuerySteps, queries, shared.steps.data_ptr()),
            terms=Notes(Term, dq, shared.terms.data_ptr()),
            row_terms=shared.row_terms.data_ptr(),
            p=tiles["p"].view(shared.p) if "p" in tiles else ds,
            ds=ds,
        )

    def initialise(self) -> None:
        for ring in (self.keys, self.values, self.queries, self.grad_out):
            ring.initialise(CONSUMER_WARPS)
        self.dq.initialise(reading_warps=1, writers=WARPGROUP)
        cute.arch.mbarrier_init_fence()

    def row_terms_of(self, count: Uint32) -> cute.Pointer:
        return self.row_terms + ROW_TERM_FLOATS * self.queries.stage(count)


def storage(variant: Variant) -> Any:
    tiles, stages = _tiles(variant), _STAGES[variant.width]
    return shared_struct(
        **{name: each.field for name, each in tiles.items()},
        dq=array_field(Float32, 2 * _chunk_floats(variant), alignment=1024),
        row_terms=array_field(Float32, ROW_TERM_FLOATS * stages.queries),
        items=array_field(Int32, len(Item._fields) * stages.keys),
        steps=array_field(Int32, len(QuerySteps._fields) * stages.queries),
        terms=array_field(Int32, len(Term._fields) * 2),
        **{f"{name}_barriers": barrier_field(count) for name, count in stages._asdict().items()},
        dq_barriers=barrier_field(2),
    )


def _tiles(variant: Variant) -> dict[str, Tiles]:
    stages = _STAGES[variant.width]
    scores = Tiles(variant.dtype, variant.key_tile, variant.query_tile, 2)
    return {
        "keys": head_tiles(variant, variant.key_tile, stages.keys),
        "values": head_tiles(variant, variant.key_tile, stages.values),
        "queries": head_tiles(variant, variant.query_tile, stages.queries),
        "grad_out": head_tiles(variant, variant.query_tile, stages.grad_out),
        "ds": scores,
        **({"p": scores} if Tiling(variant).is_wide else {}),
    }


def _chunk_floats(variant: Variant) -> int:
    return variant.query_tile * Tiling(variant).dq_columns
