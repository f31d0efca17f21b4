"""`dsl_kernels.rotary_embedding`."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.rotary.binding import OP
from dsl_kernels.ops.rotary.formula import Form

Pair = tuple[Tensor, Tensor | None]

_run = direct(OP)


def rotary_embedding(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    per_pair: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Pair:
    """Rotates the first elements of each head of q and k, and returns both. `k` may be None.

    `cos` and `sin` broadcast over all but the last dimension. There they hold a value for each
    rotated element, or for each pair if `per_pair`. A pair is two neighbours if `interleaved`, and
    otherwise an element from each half of the rotated part.
    """
    heads = (q,) if k is None else (q, k)
    if not all(isinstance(each, Tensor) and each.ndim for each in (*heads, cos, sin)):
        raise TypeError("q, k, cos and sin must be tensors of at least one dimension")
    rotated = cos.shape[-1] * (2 if per_pair else 1)
    if sin.shape[-1] != cos.shape[-1] or rotated % 2 or any(rotated > x.shape[-1] for x in heads):
        raise ValueError(
            "cos and sin must cover the same even number of a head's elements, but their shapes "
            f"are {tuple(cos.shape)} and {tuple(sin.shape)}, and q's is {tuple(q.shape)}"
        )
    results: Pair = _run(q, k, cos, sin, *Form(interleaved, per_pair, out_dtype))
    return results
