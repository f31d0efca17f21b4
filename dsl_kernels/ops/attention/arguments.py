"""The arguments of attention's two ops."""

from __future__ import annotations

from typing import Any, NamedTuple


class InGraph(NamedTuple):
    """Marks a call from a traced program, whose results have the layouts of `shapes.new_result`."""

    gives_statistics: bool = False
    """Whether the program calls the backward op itself, and so needs what that op reads."""
    seed: Any = None


class Arguments(NamedTuple):
    """Those of `scaled_dot_product_attention`, and two of ours. A tensor may be a stand-in."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    out: Any = None
    in_graph: InGraph | None = None

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        return self[:3]


class BackwardArguments(NamedTuple):
    """The op returns a gradient or None for each of q, k, v and the mask."""

    query: Any
    key: Any
    value: Any
    out: Any
    grad_out: Any
    statistics: Any
    """For each row, the maximum score and the LSE minus that maximum."""
    attn_mask: Any
    seed: Any
    dropout_p: float
    is_causal: bool
    scale: float | None
    wanted: str
    """The letters of the gradients to compute, out of "qkvm"."""
    tiles: Any = None
    """The forward's scratch, with its mask's tile states. With no `attn_mask`, it is the mask."""
    tile_planes: Any = ()
    """The batches, heads and queries that those tiles cover. A size is 1 where it is broadcast."""
    is_last: bool = False
    """Whether stock's backend would refuse a second derivative."""

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        return self[:3]


SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, Tensor? out) -> Tensor"
)
BACKWARD_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor out, Tensor grad_out, Tensor statistics, "
    "Tensor? attn_mask, Tensor? seed, float dropout_p, bool is_causal, float? scale, str wanted, "
    "Tensor? tiles, int[] tile_planes, bool is_last) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
