"""`dsl_kernels.flex_attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.flex_attention.binding import OP, Mods

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_run = direct(OP)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Any:
    """The forward pass of PyTorch's `flex_attention`, with no need for `torch.compile`.

    `score_mod` and the block mask's `mask_mod` are compiled into the kernel. One that cannot be
    raises `UnsupportedMod`. Where no kernel applies, as with gradients, on the CPU or in float32,
    this is PyTorch's function.
    """
    return _run(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, Mods())
