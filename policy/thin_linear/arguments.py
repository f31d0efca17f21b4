"""What the kernels of a thin product take: constants in a `Tiling`, and the rest in a `Problem`."""

from typing import Any, Literal, NamedTuple, get_args

from dsl_kernels.policy.sizes import Wide
from dsl_kernels.policy.spec import Spec

ITEM_SIZE = 2
VECTOR = 8
"""The elements in 16 bytes."""
GROUP = 8
"""The rows of x in one `mma.sync`."""
SUM_SIZE = 4
"""The bytes of a partial sum."""

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
Norm = Literal["none", "inside", "before"]
"""Whether the product's own kernel applies the norm, or a kernel before it does."""


class Tiling(NamedTuple):
    """A block makes `rows` x `columns` sums, and adds `depth` terms to each in a step."""

    rows: int
    columns: int
    depth: int
    stages: int
    column_warps: int
    depth_warps: int
    residents: int
    """The blocks that a multiprocessor should have room for."""
    splits: int = 1
    """The blocks of a cluster, which share their columns and divide the steps."""

    @property
    def threads(self) -> int:
        return 32 * self.column_warps * self.depth_warps

    @property
    def row_bytes(self) -> int:
        return self.depth * ITEM_SIZE

    def stage_bytes(self, rows: int, norm: Norm) -> int:
        """A stage has a row for each column, for each row of x, and for the norm's weight.

        Only a tiling of one group leaves out the rows that x does not have.
        """
        rows = rows if self.rows == GROUP else self.rows
        return (self.columns + (norm == "inside") + rows) * self.row_bytes

    @property
    def sums_bytes(self) -> int:
        """The partial sums of every warp, and each row's sum of squares."""
        return (self.depth_warps * self.columns + 1) * self.rows * SUM_SIZE


def read_rung(spec: Spec) -> tuple[Tiling, Norm]:
    rung: dict[str, Any] = dict(spec.rung)
    norm = rung.pop("norm")
    return Tiling(**rung), norm


class Layer(NamedTuple):
    """The addresses of a linear layer's parameters and result. One that is absent is 0."""

    weight: Wide
    bias: Wide
    out: Wide
    n: int


class Problem(NamedTuple):
    x: Wide
    rows: int
    k: int
    first: Layer
    second: Layer
    third: Layer
    norm_weight: Wide
    eps: float
    weight_offset: float
    normalized: Wide
    """Scratch memory of the size of x, for a norm that runs before the product."""
    activation: int
    """An index into `ACTIVATIONS`."""
    is_gated: int
    residual: Wide
    are_weights_constant: int
    blocks: int
    shared_bytes: int
