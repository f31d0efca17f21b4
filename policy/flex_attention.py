"""Which kernel serves a call to `dsl_kernels.flex_attention`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import attention
from dsl_kernels.policy.expression_gradient import simplified
from dsl_kernels.policy.expression_text import parse, write
from dsl_kernels.policy.spec import Decline, Spec


@dataclass(frozen=True, kw_only=True)
class FlexCall(attention.Shape):
    score_mod: str | None = None
    mask_mod: str | None = None
    """Expressions, as text. There is a `mask_mod` exactly where there is a block mask."""


def decide(call: FlexCall, arch: str) -> Spec | Decline:
    score_mod = _canonical(call.score_mod, is_mask=False)
    mask_mod = _canonical(call.mask_mod, is_mask=True)
    rung = attention.rung_of(call, arch)
    if isinstance(rung, Decline):
        return rung
    rung["mask"] = "blocks" if mask_mod else "none"
    rung |= {
        name: text for name, text in (("score_mod", score_mod), ("mask_mod", mask_mod)) if text
    }
    return Spec.of("flex_attention", call.dtype, arch, **rung)


def grid(arch: str) -> Iterator[Spec]:
    """Only kernels with no function in them can be foreseen. A workload file lists the others."""
    for dtype, q_len, size in itertools.product(attention.DTYPES, (1, 1024), (64, 128)):
        call = FlexCall(heads=32, q_len=q_len, kv_len=1024, head_dim=size, dtype=dtype)
        if isinstance(spec := decide(call, arch), Spec):
            yield spec


@functools.lru_cache(maxsize=256)
def _canonical(text: str | None, *, is_mask: bool) -> str | None:
    """Raises ValueError for text that someone has miswritten."""
    if text is None:
        return None
    expression = parse(text)
    if expression.is_mask != is_mask:
        raise ValueError("a mask_mod must give a bool, and a score_mod a float32")
    return write(simplified(expression))
