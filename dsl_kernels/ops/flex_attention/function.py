"""`dsl_kernels.flex_attention`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.flex_attention.binding import OP, autocast
from dsl_kernels.ops.flex_attention.mods import Mods

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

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
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's `flex_attention` on our kernels, with no need for `torch.compile`.

    `score_mod` and the block mask's `mask_mod` are compiled into the kernel. A function that cannot
    be compiled raises `UnsupportedMod`, unless the call needs gradients. In that case, and where no
    kernel applies, as on the CPU or in float32, this calls PyTorch's function.
    """
    options = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux
    return _run(*autocast(query, key, value), *options, Mods(raises=True))
