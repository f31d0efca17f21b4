"""Which kernel serves the fused attention layer that `nn.MultiheadAttention` runs in eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import attention, wording
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.wording import described

NAME = "multi_head_attention"


@dataclass(frozen=True, kw_only=True)
class MultiHeadCall:
    """A call with a mask. Without a mask, stock itself calls `scaled_dot_product_attention`."""

    batch: int = 1
    heads: int
    length: int
    head_dim: int
    dtype: str = "bfloat16"


def decide(call: MultiHeadCall, card: Card) -> Spec | Decline:
    inner = AttentionCall(
        batch=call.batch,
        heads=call.heads,
        q_len=call.length,
        kv_len=call.length,
        head_dim=call.head_dim,
        dtype=call.dtype,
        mask_dtype="bool",
    )
    spec = attention.decide(inner, card)
    return spec if isinstance(spec, Decline) else _renamed(spec)


@described(
    length=wording.LENGTH,
    head_dim=wording.HEAD_SIZE,
    elements=wording.ELEMENTS,
    scores=wording.SCORES,
)
def features(call: MultiHeadCall) -> Features:
    tokens = call.batch * call.length
    return {
        "length": call.length,
        "head_dim": call.head_dim,
        "elements": tokens * call.heads * call.head_dim,
        "scores": tokens * call.heads * call.length,
    }


def grid(arch: str) -> Iterator[Spec]:
    for spec in attention.grid(arch):
        if (rung := Rung.of(spec)).mask == "bool" and not rung.dropout:
            yield _renamed(spec)


def common(spec: Spec) -> bool:
    return Rung.of(spec).width == 64


def _renamed(spec: Spec) -> Spec:
    return Spec.of(NAME, spec.dtype, spec.arch, **dict(spec.rung))
